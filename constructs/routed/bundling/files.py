"""Which files of a function ship."""

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import translate
from functools import cached_property
from pathlib import Path

from routed.bundling.cache import digest
from routed.plan.errors import SynthError

_NEVER = (
    *(".env*", "*.pem", "requirements*.txt", "requirements*.in", "requirements*.lock", "uv.lock", "pyproject.toml"),
    *(".git", ".venv", "node_modules", "cdk.out", "*.egg-info"),
    *("__pycache__", "*.pyc", ".*_cache", ".hypothesis", ".tox", ".nox", ".coverage", ".DS_Store", "*.swp", "*~"),
)
_LEFT_OUT = re.compile("|".join(map(translate, _NEVER)), re.IGNORECASE)

Files = Mapping[str, Path]
"""By their path in the asset."""


@dataclass(frozen=True)
class Code:
    """A function's own files and those that it includes."""

    entry: Path
    files: Files

    @cached_property
    def digest(self) -> str:
        return content_digest(self.files)

    def relocate(self, text: str) -> str:
        """Rewrite the `path:line` of a file in the asset to where the user keeps that file."""

        def move(found: re.Match[str]) -> str:
            return shown(self.files[found[0]]) if found[0] in self.files else found[0]

        return re.sub(r'(?<![^\s"(])[^\s":()]+\.py(?=:\d|", line)', move, text)


def collect(entry: Path, include: Iterable[Path], where: str) -> Code:
    if not (entry / "registry.py").is_file():
        problem = "has no registry.py" if entry.is_dir() else "is no folder"
        raise SynthError(
            f'{where}: entry="{shown(entry)}" {problem}. Give the folder that holds the function\'s registry.py.'
        )
    files = dict(walk(entry, skip=("tests",)))
    taken = {name.partition("/")[0].removesuffix(".py") for name in files} | {"routed"}
    for path in dict.fromkeys(include):
        name = path.name.removesuffix(".py")
        if not path.exists():
            raise SynthError(f'{where}: include= names "{shown(path)}", which does not exist.')
        if name in taken:
            raise SynthError(f'{where}: include= names "{shown(path)}", but the function has a "{name}". Rename one.')
        if path.is_file() and _LEFT_OUT.match(path.name):
            raise SynthError(f'{where}: include= names "{shown(path)}", a kind of file that never ships. Remove it.')
        taken.add(name)
        inside = walk(path, skip=("tests",)) if path.is_dir() else [("", path)]
        files |= {f"{path.name}/{relative}".rstrip("/"): file for relative, file in inside}
    for name, file in files.items():
        module = name.removesuffix("/__init__.py").removesuffix(".py")
        if module != name and (module in sys.stdlib_module_names or module == "routed"):
            raise SynthError(
                f'{shown(file)} would hide the module "{module}" from all code in the function. Rename it.'
            )
    return Code(entry, files)


def walk(folder: Path, skip: tuple[str, ...] = (), _above: tuple[Path, ...] = ()) -> Iterator[tuple[str, Path]]:
    """The files worth shipping, through links. `skip` names folders at the top."""
    real = folder.resolve()
    if real in _above:
        raise SynthError(f"{shown(folder)} links to a folder above it, so the asset would never end. Remove the link.")
    for path in sorted(folder.iterdir()):
        if _LEFT_OUT.match(path.name) or path.name.startswith(".#"):
            continue
        if path.is_file():
            yield path.name, path
        elif path.is_dir():
            if path.name not in skip and not (path / "pyvenv.cfg").exists() and not (path / "CACHEDIR.TAG").exists():
                yield from ((f"{path.name}/{name}", file) for name, file in walk(path, (), (*_above, real)))
        elif path.is_symlink():
            raise SynthError(f"{shown(path)} links to nothing. Mend or remove the link.")


def everything_in(folder: Path) -> Files:
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}


def content_digest(files: Files) -> str:
    return digest(
        [(name, _mode(file), hashlib.sha256(file.read_bytes()).hexdigest()) for name, file in sorted(files.items())]
    )


def copy(files: Files, folder: Path) -> None:
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / name)
        (folder / name).chmod(_mode(file))


def make_readable(folder: Path) -> None:
    """Lambda runs as another user, whatever the umask was."""
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() else _mode(path))


def absolute(path: str | os.PathLike[str]) -> Path:
    """Without following links, so that an included folder keeps the name that it was given."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _mode(file: Path) -> int:
    return 0o755 if file.stat().st_mode & 0o100 else 0o644
