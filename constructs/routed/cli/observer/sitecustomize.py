"""Runs at the start of a CDK app's Python, and notes all that its answer can depend on. It imports nothing of ours."""

import atexit
import json
import os
import stat
import sys
import time
from collections.abc import Callable
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from types import FrameType
from typing import Any

REPORT, IGNORED = "ROUTED_OBSERVATIONS", "ROUTED_NOT_OBSERVED"
_UNKNOWABLE = (
    "subprocess.Popen",
    "os.system",
    "os.exec",
    "os.posix_spawn",
    "os.spawn",
    "os.fork",
    "socket.connect",
    "sqlite3.connect",
)
_EVENTS = {"open", "os.listdir", "os.scandir", "tempfile.mkdtemp", "tempfile.mkstemp", *_UNKNOWABLE}
_BYSTANDERS = {*sys.stdlib_module_names, "sitecustomize"}
_stat = os.stat


def stamp(way: str, path: str) -> Any:
    """What would differ if the path had changed, for one who has looked at it in this way."""
    try:
        if way in ("list", "import"):
            names = sorted(name for name in os.listdir(path) if name != "__pycache__")  # noqa: PTH208
            return [
                name for name in names if way == "list" or name.isidentifier() or name.endswith((".py", ".so", ".pyd"))
            ]
        about = _stat(path)
    except (OSError, ValueError):
        return None
    # uv links an installed file into each environment that has it, which changes its ctime.
    changed = about.st_mtime_ns if about.st_nlink > 1 else about.st_ctime_ns
    return "folder" if stat.S_ISDIR(about.st_mode) else [about.st_size, about.st_mtime_ns, changed, about.st_ino]


class _Observer:
    def __init__(self, report: str, ignored: list[str]) -> None:
        self._report, self._ignored, self._began = report, [*ignored, "/dev/", "/proc/", "/sys/"], time.time_ns()
        self._seen: dict[tuple[str, str, str], Any] = {}
        """By who looked ("app" or "bundling"), how, and where."""
        self._doubts: list[str] = []
        self._is_busy = False

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or self._is_busy:
            return
        if event in _UNKNOWABLE:
            self._doubts += [event] * (_who() == "app" or "ls-remote" in str(arguments))  # A git branch moves.
        elif event.startswith("tempfile"):
            self._ignored.append(os.fsdecode(arguments[0]))
        elif event != "open":
            caller = sys._getframe().f_back
            is_import = caller and "importlib._bootstrap" in caller.f_code.co_filename
            self._note("import" if is_import else "list", arguments[0] or ".")
        elif arguments[2] & os.O_ACCMODE != os.O_WRONLY:
            self._note("read", arguments[0])

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For `os.stat`, through which code asks whether a file exists, and of which Python tells nobody."""

        def noting(path: Any, *args: Any, **options: Any) -> Any:
            if not self._is_busy and options.get("dir_fd") is None:
                self._note("read", path)
            return function(path, *args, **options)

        for capable in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            capable |= {noting} if function in capable else set()
        return noting

    def finish(self) -> None:
        self._is_busy = True
        for file in filter(
            None, [vars(each).get("__file__") for each in list(sys.modules.values()) if hasattr(each, "__dict__")]
        ):
            found = self._seen.setdefault(("app", "read", os.path.abspath(file)), stamp("read", file))  # noqa: PTH100
            self._doubts += [f"{file} changed meanwhile"] * _is_fresh(found, self._began)
        self._doubts += ["Node reads a template"] * ("aws_cdk.cloudformation_include" in sys.modules)
        ignored = tuple(self._ignored)
        kept = [
            [*key, found]
            for key, found in self._seen.items()
            if not key[2].startswith(ignored) and "__pycache__" not in key[2]
        ]
        with open(self._report, "w") as report:  # noqa: PTH123
            json.dump({"seen": kept, "doubts": self._doubts}, report)

    def _note(self, way: str, given: Any) -> None:
        if isinstance(given, int):
            return
        self._is_busy = True
        try:
            path, who = os.path.abspath(os.fsdecode(given)), _who()  # noqa: PTH100
            if (key := ("app" if who == "jsii" else who, way, path)) not in self._seen:
                found = self._seen[key] = stamp(way, path)
                if way == "read" and _is_fresh(found, time.time_ns()) and not path.startswith(tuple(self._ignored)):
                    self._doubts += [f"{path} is being written"] * ("__pycache__" not in path)
        finally:
            self._is_busy = False


def _is_fresh(found: Any, since: int) -> bool:
    """Whether a file changed so near this time that another change could leave the same stamp."""
    return isinstance(found, list) and found[2] > since - (20_000_000 if found[2] % 1_000_000_000 else 2_000_000_000)


def _who() -> str:
    """The nearest that has a name for it. jsii calls back into the app, so it counts only where it is the caller."""
    is_near = True
    frame: FrameType | None = sys._getframe()
    while frame:
        name = str(frame.f_globals.get("__name__"))
        if name.startswith("routed.bundling."):
            return "bundling"
        if name.startswith("jsii.") and is_near:
            return "jsii"
        is_near, frame = is_near and name.partition(".")[0] in _BYSTANDERS, frame.f_back
    return "app"


def _start() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120
    sys.path.remove(here)
    os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].removeprefix(here).removeprefix(os.pathsep)
    observer = _Observer(os.environ.pop(REPORT), json.loads(os.environ.pop(IGNORED)))
    sys.addaudithook(observer.hear)
    os.stat, os.lstat = observer.around(os.stat), observer.around(os.lstat)
    atexit.register(observer.finish)
    if (hidden := PathFinder.find_spec("sitecustomize")) and hidden.loader:  # The one that this stands in front of.
        hidden.loader.exec_module(module_from_spec(hidden))


if __name__ == "sitecustomize":
    _start()
