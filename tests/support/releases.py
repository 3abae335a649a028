"""The code of earlier releases, taken from git."""

import shutil
import subprocess

import pytest

from tests.support.projects import ROOT

FORMATS = {1: "967e7c7", 2: "ae7274e", 3: "17e363f"}
"""The commit of each format in which a release has stored things. The archive and NATS came with format 2,
and the outbox with format 3."""


def released(commit, folder, app):
    """Unpack a release's package and one of its test apps into `folder`, and return the app's folder."""
    command = ["git", "archive", "-o", folder / "released.zip", commit, "constructs", f"tests/support/{app}"]
    if not shutil.which("git") or subprocess.run(command, cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"needs git, and a clone that has {commit}")
    shutil.unpack_archive(folder / "released.zip", folder)
    return folder / "tests/support" / app
