"""The Python and platform that assets are built for, and uv, which builds for them."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from uv import find_uv_bin

from routed.offline import bare_environment

HOST_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class Target:
    python: str = HOST_PYTHON
    machine: str | None = None
    """"aarch64" or "x86_64" for Lambda; None for this computer."""

    def __str__(self) -> str:
        return f"Python {self.python} on {self.machine or 'this computer'}"

    def runnable_here(self) -> "Target":
        """Return this target if its wheels load on this computer, and otherwise the same Python for this computer."""
        library, version = platform.libc_ver()
        if platform.machine() == self.machine and library == "glibc" and list(map(int, version.split("."))) >= [2, 34]:
            return self  # One installation then serves both Lambda and this computer.
        return Target(self.python)

    def executable(self) -> str:
        """Return the target's Python if it is installed, and otherwise the running one."""
        return interpreter(self.python) or sys.executable

    def matches(self, marker: Marker | None, *, extra: str = "", groups: Iterable[str] = ()) -> bool:
        """Return whether a requirement with this marker applies here, given an extra or a lock's dependency groups."""
        values: dict[str, Any] = {"extra": extra, "extras": frozenset(), "dependency_groups": frozenset(groups)}
        values |= {"python_version": self.python, "python_full_version": f"{self.python}.0"}
        if self.machine:
            values |= {"os_name": "posix", "sys_platform": "linux", "platform_system": "Linux"}
            values["platform_machine"] = self.machine
        return marker is None or marker.evaluate(values)

    def uv_options(self) -> list[str]:
        options = ["--python", self.executable(), "--python-version", self.python]
        glibc = "2_17" if self.python == "3.11" else "2_34"
        return [*options, "--python-platform", f"{self.machine}-manylinux_{glibc}"] if self.machine else options


def uv(*arguments: str | Path, cwd: Path | None = None, **variables: str) -> subprocess.CompletedProcess[str]:
    """uv looks for a Python on the path. The running one may not be there, so its folder is added."""
    command = [find_uv_bin(), "--color", "never", *arguments]
    path = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).resolve().parent)])
    environment = os.environ | {"PATH": path} | variables
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)


@cache
def interpreter(python: str) -> str | None:
    """Return the path of an installed interpreter of that version, or None. Nothing is downloaded."""
    if python == HOST_PYTHON:
        return sys.executable
    found = uv("python", "find", "--no-project", "--no-python-downloads", f"cpython@{python}")
    return found.stdout.strip() if found.returncode == 0 else None


def compile_bytecode(folder: Path, deployed_at: str, python: str) -> None:
    """Write unchecked-hash .pyc files, since CDK dates every file 1980 and Lambda cannot write new ones."""
    if executable := interpreter(python):
        options = ["-qq", "-f", "--invalidation-mode", "unchecked-hash", "-s", str(folder), "-p", deployed_at]
        # A file that does not compile, such as a template in some dependency, ships as it is.
        subprocess.run(
            [executable, "-S", "-P", "-B", "-m", "compileall", *options, folder],
            env=bare_environment(folder, {"PYTHONHASHSEED": "0"}),
            capture_output=True,
            check=False,
        )
