"""Reads a function's manifest in a subprocess, which keeps its modules, prints and AWS clients away from the app."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import VERSION as PYDANTIC_VERSION

from routed.bundling.assets import own_digest
from routed.bundling.cache import built, digest
from routed.bundling.dependencies import installed
from routed.bundling.files import copy, shown
from routed.bundling.requirements import Requirements
from routed.bundling.selection import Code
from routed.bundling.target import HOST_PYTHON, Target, interpreter
from routed.offline import bare_environment
from routed.plan.errors import SynthError
from routed.plan.manifest import Manifest

PLACEHOLDER = "routed-placeholder"
"""Stands for an environment value that is known only on deployment."""
_IN_THE_LAYER = ("routed", "pydantic", "pydantic_core", "annotated_types", "typing_extensions", "typing_inspection")
_IN_LAMBDA = ("boto3", "botocore", "s3transfer", "jmespath", "dateutil", "six", "urllib3", "snapshot_restore_py")
_THIS_COMPUTER = Target()
_AT_IMPORT = """\
The synth imports the registry with no credentials, so it cannot call AWS there. Provide the value as a service,
which is made when a handler first needs it:

    event_registry.provide(Settings, lambda: Settings(password=get_secret("database")))

    def handle(order: Order, settings: Settings) -> None: ...
"""


class _MissingModule(SynthError):
    pass


@dataclass(frozen=True)
class ManifestReader:
    code: Code
    requirements: Requirements
    environment: Mapping[str, str]
    target: Target = _THIS_COMPUTER
    region: str = "us-east-1"
    has_layers: bool = False
    """Layers cannot be looked into, so the app's own packages stand in for theirs."""
    borrows: bool = True
    """Whether, with `install` off, they may stand in for its requirements too, which can be of other versions."""

    def manifest(self, *, install: bool = True) -> Manifest:
        """With `install` off, it installs only what it cannot do without."""
        manifest = Manifest.load(self._answer(install, None)["manifest"]).relocated(self.code.relocate)
        if not (manifest.routes or manifest.problems):
            manifest.problems.append(
                f"{self._registry}:1: the registry has no routes, so the function would deploy and never run. "
                "Register a handler."
            )
        for each in manifest.routes:
            if PLACEHOLDER in f"{each.key} {each.source!r}":
                manifest.problems.append(
                    f"{each.where}: a key or source is made from an environment value that is known only on "
                    "deployment. Use a fixed name, and pass the resource in the construct's sources=."
                )
        return manifest

    def sample_problems(self, samples: list[dict[str, Any]]) -> list[str | None]:
        """Why the function would reject each message, if it would."""
        return list(self._answer(False, samples)["samples"])

    @property
    def _registry(self) -> str:
        return shown(self.code.entry / "registry.py")

    def _answer(self, install: bool, sample: list[dict[str, Any]] | None) -> Any:
        # The function's own Python where there is one, since each version accepts code that another does not.
        own_python = self.target.python != HOST_PYTHON and not self.has_layers and interpreter(self.target.python)
        needs_packages = bool(own_python or self.requirements.file)
        if needs_packages and not install and (self.borrows or not self.requirements.file):
            with suppress(SynthError if own_python else _MissingModule):
                return self._cached(sys.executable, None, bool(self.requirements.file) or self.has_layers, sample)
        target = self.target.runnable_here() if own_python else Target()
        packages = installed(self.requirements, target) if needs_packages else None
        return self._cached(own_python or sys.executable, packages, self.has_layers, sample)

    def _cached(self, python: str, packages: Path | None, sees_app: bool, sample: list[dict[str, Any]] | None) -> Any:
        if sees_app or sample:  # What the app's packages hold has no cheap digest.
            return self._probe(python, packages, sees_app, sample)

        def build(folder: Path) -> None:
            (folder / "answer.json").write_text(json.dumps(self._probe(python, packages, False, None)))

        about = self.code.digest, packages and packages.name, dict(self.environment), self.region
        key = digest(*about, python, sys.version, PYDANTIC_VERSION, own_digest())
        return json.loads((built("manifests", key, build) / "answer.json").read_text())

    def _probe(self, python: str, packages: Path | None, sees_app: bool, sample: list[dict[str, Any]] | None) -> Any:
        seconds = float(os.environ.get("ROUTED_IMPORT_TIMEOUT", "30"))
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name).resolve()
            task, answer, request, output = (scratch / each for each in ("task", "answer", "request", "output"))
            copy(self.code.files, task)
            path = [str(each) for each in (task, packages) if each]
            asked = {"path": path, "lent": _lent(), "answer": str(answer), "seconds": seconds, "sample": sample}
            request.write_text(json.dumps(asked))
            options = ["-I", "-B"] if sees_app else ["-I", "-B", "-S"]
            command = [python, *options, str(Path(__file__).with_name("probe.py")), str(request)]
            with output.open("wb") as sink:
                status = subprocess.call(
                    command,
                    cwd=task,
                    env=self._environment(scratch),
                    stdin=subprocess.DEVNULL,
                    stdout=sink,
                    stderr=sink,
                )
            printed = output.read_text(errors="replace")[-4000:]
            text = answer.read_text() if answer.exists() else json.dumps({"crash": printed, "died": status})
            result = json.loads(text.replace(json.dumps(f"{task}{os.sep}")[1:-1], ""))
        for file in result.pop("imported", ()) if sees_app else ():
            os.path.exists(file)  # noqa: PTH110 - For whoever observes this process: the answer depends on it.
        if "crash" in result:
            raise self._failure(result, seconds)
        return result

    def _failure(self, result: dict[str, Any], seconds: float) -> SynthError:
        crash = self.code.relocate(result["crash"]).rstrip()
        earlier = map(self.code.relocate, result.get("problems", ()))
        if "died" in result and "Timeout (" in crash:
            frames = "\n".join(
                line for line in crash.splitlines() if not re.search(r"importlib|probe\.py|inspection\.py", line)
            )
            return SynthError(
                f"{self._registry} timed out: it was not imported within {seconds:g} s. It was at:\n{frames}"
            )
        if "died" in result:
            return SynthError(
                f"{self._registry} ended its process, with status {result['died']}, when imported.\n{crash}"
            )
        if self.target.python != HOST_PYTHON and not interpreter(self.target.python):
            version = self.target.python
            crash += f"\n(Read with Python {HOST_PYTHON}. If it needs {version}, run `uv python install {version}`.)"
        if result["called_aws"]:
            crash += f"\n{_AT_IMPORT}"
        if self.code.left_out:
            crash += f"\n{self.code.omissions()}. To ship one of those, name it in include=."
        if result["missing"]:
            needs = shown(self.requirements.file or self.code.entry / "requirements.txt")
            fix = f"Add the package to {needs}, or the folder that holds it to the construct's include=."
            return _MissingModule(*earlier, f"{self._registry} cannot be imported:\n{crash}\n{fix}")
        return SynthError(*earlier, f"{self._registry} cannot be imported:\n{crash}")

    def _environment(self, home: Path) -> dict[str, str]:
        region = dict.fromkeys(("AWS_REGION", "AWS_DEFAULT_REGION"), self.region)
        return bare_environment(home, {"AWS_LAMBDA_FUNCTION_NAME": PLACEHOLDER, **self.environment, **region})


@cache
def _lent() -> dict[str, str]:
    specs = filter(None, map(find_spec, (*_IN_THE_LAYER, *_IN_LAMBDA)))
    return {
        spec.name: str(Path(spec.origin).parents[1 if spec.origin.endswith("__init__.py") else 0])
        for spec in specs
        if spec.origin
    }
