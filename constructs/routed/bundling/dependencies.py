"""Installs a function's dependencies for a target, once."""

import json
import re
import shutil
import sys
import tempfile
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from routed.bundling.cache import built, digest, location
from routed.bundling.files import content_digest, everything_in, shown, walk
from routed.bundling.requirements import Requirements
from routed.bundling.target import Target, uv
from routed.plan.errors import SynthError

_SHARED_WITH_THE_APP = (
    *("pydantic", "pydantic-core", "annotated-types", "typing-extensions", "typing-inspection"),
    *("aws-lambda-powertools", "jmespath"),
)
_WHEELS_ONLY = ("--only-binary", ":all:")


def installed(requirements: Requirements, target: Target) -> Path:
    """A folder of packages. Its name changes whenever its content could, and finding it again takes no network."""
    asked = digest(
        requirements.declared, requirements.located, requirements.ours, _app_versions(), target, sys.platform
    )
    record = location("local-paths", asked)
    if record.exists() and (folder := location("packages", _key(asked, json.loads(record.read_text())))).exists():
        return folder

    print(f"routed: installing dependencies for {target}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        installer = _Installer(requirements, target, Path(scratch))
        paths = [str(path) for line in installer.lock if (path := _local_path(line, installer.cwd))]
        folder = built("packages", _key(asked, paths), installer.install)
    record.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=record.parent, delete=False) as draft:
        json.dump(paths, draft)
    Path(draft.name).replace(record)
    return folder


class _Installer:
    def __init__(self, requirements: Requirements, target: Target, scratch: Path) -> None:
        self._requirements, self._target, self._scratch = requirements, target, scratch
        self.cwd = requirements.file.parent if requirements.file else Path.cwd()
        self.lock = self._resolve()

    def install(self, folder: Path) -> None:
        options = [line for line in self.lock if line.startswith("--")]
        wheels = [line for line in self.lock if re.match(r"[\w.\[\],-]+==", line)]
        sources = [line for line in self.lock if line not in options and line not in wheels]
        # Copies, because uv's default of hard links would let an edit of the bundle reach uv's cache.
        common = ("pip", "install", "--no-deps", "--no-editable", "--link-mode", "copy", "--target", str(folder), "-r")
        self._uv(*common, self._write("wheels.txt", options + wheels), *_WHEELS_ONLY)
        if sources:  # The user's own code, by path or URL, is built here. uv refuses the result if it is not portable.
            self._uv(*common, self._write("sources.txt", options + sources), "--reinstall")
        _strip_traces(folder)

    def _resolve(self) -> list[str]:
        # uv keeps the versions in its output file where it can: so the app's hold unless the function pins others.
        lock = self._write("lock.txt", _app_versions())
        inputs: list[Path] = [
            self._write("ours.txt", self._requirements.ours),
            *filter(None, [self._requirements.file]),
        ]
        command: tuple[str | Path, ...] = (
            *("pip", "compile", "--no-header", "--no-annotate", "--emit-index-url", "--emit-find-links"),
            *("--output-file", lock, "--excludes", self._write("not.txt", ["routed-function"])),
            *inputs,
        )
        try:
            self._uv(*command, *_WHEELS_ONLY)
        except SynthError as error:
            if "Building source distributions" not in str(error):
                raise
            self._uv(*command)  # A local project whose metadata takes a build. The install still wants wheels.
        return [line.strip() for line in lock.read_text().splitlines() if line.strip()]

    def _write(self, name: str, lines: list[str] | tuple[str, ...]) -> Path:
        (self._scratch / name).write_text("\n".join(lines))
        return self._scratch / name

    def _uv(self, *arguments: str | Path) -> None:
        result = uv(*arguments, "--quiet", *self._target.uv_options(), cwd=self.cwd)
        if result.returncode:
            subject = shown(self._requirements.file) if self._requirements.file else "routed"
            raise SynthError(
                f"{subject}: the dependencies cannot be installed for {self._target}. They must agree with each other "
                "and with pydantic 2, and each needs a wheel for that target: choose another version, runtime or "
                "architecture, or bring it in a layer. uv says:\n" + result.stderr.strip()
            )


@cache
def _app_versions() -> tuple[str, ...]:
    pins = []
    for name in _SHARED_WITH_THE_APP:
        try:
            pins.append(f"{name}=={version(name)}")
        except PackageNotFoundError:
            continue
    return tuple(pins)


def _local_path(line: str, cwd: Path) -> Path | None:
    place = line.removeprefix("-e ").rpartition(" @ ")[2].partition(" ;")[0].strip()
    if place.startswith("file:"):
        place = url2pathname(urlsplit(place).path)
    is_path = not line.startswith("--") and "==" not in place and "://" not in place
    return (cwd / place).resolve() if is_path else None


def _key(asked: str, local_paths: list[str]) -> str:
    def content(path: Path) -> str | None:
        if not path.is_dir():
            return content_digest({"": path}) if path.exists() else None
        metadata = {file.name: file for file in (*path.glob("pyproject.toml"), *path.glob("requirements*"))}
        return content_digest(
            dict(walk(path, skip=("build", "dist"))) | {n: f for n, f in metadata.items() if f.is_file()}
        )

    return digest(asked, [content(Path(path)) for path in local_paths])


def _strip_traces(folder: Path) -> None:
    """Remove what names this machine: launcher scripts and the installer's notes."""
    (folder / ".lock").unlink(missing_ok=True)
    for note in ("direct_url.json", "uv_cache.json", "uv_build.json"):
        for file in folder.glob(f"*.dist-info/{note}"):
            file.unlink()
    for script in folder.glob("bin/*"):
        if script.is_file() and Path(sys.executable).parent.as_posix().encode() in script.read_bytes()[:1024]:
            script.unlink()
    for caches in list(folder.rglob("__pycache__")):
        shutil.rmtree(caches)
    present = everything_in(folder)
    for record in folder.glob("*.dist-info/RECORD"):
        rows = record.read_text(encoding="utf-8").splitlines(keepends=True)
        record.write_text("".join(row for row in rows if row.rsplit(",", 2)[0].strip('"') in present), encoding="utf-8")
