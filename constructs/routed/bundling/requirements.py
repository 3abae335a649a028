"""What a function says that it depends on. uv interprets the files; this only tells one set from another."""

import json
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from routed.bundling.files import shown
from routed.plan.errors import SynthError

_INCLUDE = re.compile(r"(-r|-c|--requirement|--constraint)[\s=]*(?!\w+://)(.+)")
_RELATIVE = re.compile(r'(?:^|[\s@=:"])(\.\.?(?:[/\\][^\s";\[]*)?)(?=$|[\s";\[])')


@dataclass(frozen=True)
class Requirements:
    file: Path | None = None
    declared: tuple[str, ...] = ()
    """The same on any machine and in any folder."""
    located: tuple[str, ...] = ()
    """What the relative paths in `declared` stand for here."""
    ours: tuple[str, ...] = ("pydantic>=2.11,<3",)

    def with_idempotency(self) -> "Requirements":
        return replace(self, ours=(*self.ours, "aws-lambda-powertools>=3.20,<4"))


def requirements_of(entry: Path) -> Requirements:
    for file, read in ((entry / "requirements.txt", _lines), (entry / "pyproject.toml", _project)):
        if file.is_file():
            try:
                lines = sorted(set(read(file)))
            except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
                raise SynthError(
                    f"{shown(file)} cannot be read: {error}. It must be valid, and saved as UTF-8."
                ) from None
            if lines:
                return Requirements(file, tuple(lines), tuple(path for line in lines for path in _paths(line, entry)))
    return Requirements()


def _lines(file: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    if file.resolve() in above:
        return
    for raw in file.read_text(encoding="utf-8-sig").splitlines():
        line = " ".join(re.sub(r"(^|\s)#.*", "", raw).split())
        if nested := _INCLUDE.fullmatch(line):
            role = "-c " if "c" in nested[1][:3] else ""
            yield from (role + each for each in _lines(file.parent / nested[2], (*above, file.resolve())))
        elif line:
            yield line


def _project(file: Path) -> Iterator[str]:
    data = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    project = data.get("project", {})
    if "dependencies" in project.get("dynamic", ()) or "dependencies" in data.get("tool", {}).get("poetry", {}):
        raise SynthError(f"{shown(file)}: list the dependencies under [project], or add a requirements.txt.")
    yield from project.get("dependencies", ())
    if project.get("dependencies") and (settings := data.get("tool", {}).get("uv")):
        yield json.dumps(settings, sort_keys=True)


def _paths(line: str, entry: Path) -> list[str]:
    if relative := _RELATIVE.findall(line):
        return [str((entry / path).resolve()) for path in relative]
    # A path with no leading dot, or a workspace: either depends on where the function is.
    unanchored = (
        '"path"' in line or '"workspace"' in line or (entry / line.removeprefix("-e ")).parts[-1].endswith(".whl")
    )
    return [str(entry)] if unanchored or line.startswith("-e ") or re.match(r"[\w.-]+/", line) else []
