"""Finds the folders of a project's functions."""

import os
import re
from pathlib import Path

_NOT_THE_APP = ("node_modules", "cdk.out", "site-packages", "tests", "test", "build", "dist", "__pycache__")


def is_function(folder: Path) -> bool:
    """A shared package may have a `registry.py` too, for the class of its own registries."""
    file = folder / "registry.py"
    return file.is_file() and bool(re.search(rb"\b(event|scheduled)_registry\b|import \*", file.read_bytes()))


def functions_in(root: Path) -> list[Path]:
    """Those in `functions`, if there are any; else wherever they are."""
    found = [file.parent for file in root.glob("functions/*/registry.py") if is_function(file.parent)]
    for name, folders, files in () if found else os.walk(root):
        if "pyvenv.cfg" in files:
            folders.clear()
        elif is_function(Path(name)):
            found.append(Path(name))
            folders.clear()
        folders[:] = [each for each in folders if each not in _NOT_THE_APP and not each.startswith(".")]
    return sorted(found)
