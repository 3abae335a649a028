"""What a function says that it depends on. uv interprets the files; this only tells one set from another."""

import json
import os
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from routed.bundling.cache import digest
from routed.bundling.files import shown
from routed.plan.errors import SynthError

_INCLUDE = re.compile(r"(-r|-c|--requirement|--constraint)[\s=]*(?!\w+://)(.+)")
_FIND_LINKS = re.compile(r"(?:-f|--find-links)[\s=]*(?:file://)?(.+)")
_RELATIVE = re.compile(r'(?:^|[\s@=:"])(\.\.?(?:[/\\][^\s";\[]*)?)(?=$|[\s";\[])')
_CHOOSING = re.compile(
    r"UV_(\w*INDEX(_URL|_STRATEGY)?|FIND_LINKS|CONSTRAINT|OVERRIDE|EXCLUDE\w*|RESOLUTION|PRERELEASE)"
)
_FOREIGN = {
    "pdm.lock": "pdm export -f pylock -o pylock.toml",
    "Pipfile": "pipenv requirements --hash > requirements.txt",
}


@dataclass(frozen=True)
class Requirements:
    file: Path | None = None
    declared: tuple[str, ...] = ()
    """The same on any machine and in any folder."""
    located: tuple[str, ...] = ()
    """What `declared` means here: its relative paths, and a digest of the lock and of uv's settings."""
    ours: tuple[str, ...] = ("pydantic>=2.11,<3",)
    entry: Path | None = None
    lock: Path | None = None
    """A uv.lock, a pylock.toml or a poetry.lock, which Poetry's project need not have yet."""
    wheel_folders: tuple[str, ...] = ()

    @property
    def digest(self) -> str:
        return digest(self.declared, self.located, self.file)

    def with_idempotency(self) -> "Requirements":
        return replace(self, ours=(*self.ours, "aws-lambda-powertools>=3.20,<4"))


def requirements_of(entry: Path) -> Requirements:
    listed, project, standard = entry / "requirements.txt", entry / "pyproject.toml", entry / "pylock.toml"
    file: Path | None
    if listed.is_file() and (lines := {*_lines(listed)}):
        file, lock = listed, standard if standard.is_file() else None
    else:
        lines = {*_dependencies(project)}
        file = project if lines else standard if standard.is_file() else None
        lock = _lock_of(entry, lines)
    declared = tuple(sorted(lines))
    settings = {folder: found for folder in (entry, *entry.parents) if (found := _uv_settings(folder))}
    links = [entry / link[1] for line in declared if (link := _FIND_LINKS.fullmatch(line))]
    links += [folder / path for folder, each in settings.items() for path in each.get("find-links", ())]
    folders = tuple(str(each.resolve()) for each in links if each.is_dir())
    located = [*(path for line in declared for path in _paths(line, entry)), *folders]
    about: list[object] = [
        *settings.values(),
        *sorted(each for each in os.environ.items() if _CHOOSING.fullmatch(each[0])),
    ]
    if lock:
        about += [str(lock), *(each.read_bytes() for each in (lock, lock.with_name(project.name)) if each.is_file())]
    return Requirements(
        file, declared, (*located, *([digest(about)] if about else ())), entry=entry, lock=lock, wheel_folders=folders
    )


def toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_text(file)) if file.is_file() else {}
    except tomllib.TOMLDecodeError as error:
        raise SynthError(f"{shown(file)} cannot be read: {error}.") from None


def tool(file: Path, name: str) -> dict[str, Any]:
    return dict(toml(file).get("tool", {}).get(name, {}))


def _lock_of(entry: Path, dependencies: set[str]) -> Path | None:
    """Where a function declares nothing, the uv.lock above it still decides what we add."""
    if (own := entry / "uv.lock").is_file() or (own := entry / "pylock.toml").is_file():
        return own
    poetry = tool(entry / "pyproject.toml", "poetry")
    if dependencies and ((entry / "poetry.lock").is_file() or poetry.keys() & {"dependencies", "source"}):
        return entry / "poetry.lock"
    for name, command in _FOREIGN.items():
        if (entry / name).is_file():
            raise SynthError(f"{shown(entry / name)} cannot be followed. Run `{command}` beside it.")
    root = next((folder for folder in entry.parents if (folder / "pyproject.toml").is_file()), None)
    if root is None or not (root / "uv.lock").is_file():
        return None
    workspace = tool(root / "pyproject.toml", "uv").get("workspace", {})
    members, excluded = (
        {path for pattern in workspace.get(name, ()) if Path(pattern).parts for path in root.glob(pattern)}
        for name in ("members", "exclude")
    )
    return root / "uv.lock" if not dependencies or entry in members - excluded else None


def _uv_settings(folder: Path) -> dict[str, Any]:
    return toml(folder / "uv.toml") or tool(folder / "pyproject.toml", "uv")


def _text(file: Path) -> str:
    try:
        data = file.read_bytes()
        return data.decode(json.detect_encoding(data))
    except (OSError, UnicodeError) as error:
        raise SynthError(f"{shown(file)} cannot be read: {error}. It must be saved as UTF-8 or UTF-16.") from None


def _lines(file: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    if file.resolve() in above:
        return
    for raw in _text(file).splitlines():
        line = " ".join(re.sub(r"(^|\s)#.*", "", raw).split())
        if nested := _INCLUDE.fullmatch(line):
            role = "-c " if "c" in nested[1][:3] else ""
            yield from (role + each for each in _lines(file.parent / nested[2], (*above, file.resolve())))
        elif line:
            yield line


def _dependencies(file: Path) -> Iterator[str]:
    project, poetry = toml(file).get("project", {}), tool(file, "poetry")
    if "dependencies" in project.get("dynamic", ()) and "dependencies" not in poetry:
        raise SynthError(f"{shown(file)}: list the dependencies under [project], or add a requirements.txt.")
    yield from project.get("dependencies", ())
    if project.get("dependencies") and (settings := tool(file, "uv")):
        yield json.dumps(settings, sort_keys=True)
    if table := {name: each for name, each in poetry.get("dependencies", {}).items() if name != "python"}:
        yield json.dumps(table, sort_keys=True)


def _paths(line: str, entry: Path) -> list[str]:
    if relative := _RELATIVE.findall(line):
        return [str((entry / path).resolve()) for path in relative]
    # A path with no leading dot, or a workspace: either depends on where the function is.
    unanchored = (
        '"path"' in line or '"workspace"' in line or (entry / line.removeprefix("-e ")).parts[-1].endswith(".whl")
    )
    return [str(entry)] if unanchored or line.startswith("-e ") or re.match(r"[\w.-]+/", line) else []
