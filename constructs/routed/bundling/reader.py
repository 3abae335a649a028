"""Reads a function's manifest in a subprocess, which keeps its modules, prints and AWS clients away from the app."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import VERSION as PYDANTIC_VERSION

from routed.bundling.assets import own_digest
from routed.bundling.cache import built, digest
from routed.bundling.dependencies import installed
from routed.bundling.files import Code, copy, shown
from routed.bundling.requirements import Requirements
from routed.bundling.target import Target
from routed.plan.errors import SynthError
from routed.registry.manifest import Manifest

PLACEHOLDER = "routed-placeholder"
"""Stands for an environment value that is known only on deployment."""
_IN_THE_LAYER = ("routed", "pydantic", "pydantic_core", "annotated_types", "typing_extensions", "typing_inspection")
_IN_LAMBDA = ("boto3", "botocore", "s3transfer", "jmespath", "dateutil", "six", "urllib3", "snapshot_restore_py")
_PASSED_ON = ("SYSTEMROOT", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")


class _MissingModule(SynthError):
    pass


@dataclass(frozen=True)
class Reader:
    code: Code
    requirements: Requirements
    environment: Mapping[str, str]
    region: str = "us-east-1"
    has_layers: bool = False
    """Layers cannot be looked into, so the app's own packages stand in for theirs."""

    def manifest(self, *, install: bool = True) -> Manifest:
        """With `install` off, the app's own packages stand in for the function's, as far as they go."""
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

    def sample_problem(self, **sample: Any) -> str | None:
        """Why the function would reject a message, if it would."""
        problem: str | None = self._answer(False, sample)["sample"]
        return problem

    @property
    def _registry(self) -> str:
        return shown(self.code.entry / "registry.py")

    def _answer(self, install: bool, sample: dict[str, Any] | None) -> Any:
        if not install and self.requirements.file:
            try:
                return self._probe(None, True, sample)
            except _MissingModule:
                pass
        packages = installed(self.requirements, Target()) if self.requirements.file else None
        if self.has_layers or sample:  # What the app's packages hold has no cheap digest, so this is not cached.
            return self._probe(packages, self.has_layers, sample)

        def build(folder: Path) -> None:
            (folder / "answer.json").write_text(json.dumps(self._probe(packages, False, None)))

        about = self.code.digest, packages and packages.name, dict(self.environment), self.region
        key = digest(*about, sys.version, PYDANTIC_VERSION, own_digest())
        return json.loads((built("manifests", key, build) / "answer.json").read_text())

    def _probe(self, packages: Path | None, sees_app: bool, sample: dict[str, Any] | None) -> Any:
        seconds = float(os.environ.get("ROUTED_IMPORT_TIMEOUT", "30"))
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name).resolve()
            task, answer, request, output = (scratch / each for each in ("task", "answer", "request", "output"))
            copy(self.code.files, task)
            path = [str(each) for each in (task, packages) if each]
            asked = {"path": path, "lent": _lent(), "answer": str(answer), "seconds": seconds, "sample": sample}
            request.write_text(json.dumps(asked))
            command: list[str | Path] = [
                sys.executable,
                "-I",
                "-B",
                *([] if sees_app else ["-S"]),
                Path(__file__).with_name("probe.py"),
                request,
            ]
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
        if "crash" in result:
            raise self._failure(result, seconds)
        return result

    def _failure(self, result: dict[str, Any], seconds: float) -> SynthError:
        crash = self.code.relocate(result["crash"]).rstrip()
        earlier = map(self.code.relocate, result.get("problems", ()))
        if "died" in result and "Timeout (" in crash:
            frames = "\n".join(
                line for line in crash.splitlines() if "importlib" not in line and "probe.py" not in line
            )
            return SynthError(
                f"{self._registry} timed out: it was not imported within {seconds:g} s. It was at:\n{frames}"
            )
        if "died" in result:
            return SynthError(
                f"{self._registry} ended its process, with status {result['died']}, when imported.\n{crash}"
            )
        if result["missing"]:
            needs = shown(self.requirements.file or self.code.entry / "requirements.txt")
            fix = f"Add the package to {needs}, or the folder that holds it to the construct's include=."
            return _MissingModule(*earlier, f"{self._registry} cannot be imported:\n{crash}\n{fix}")
        return SynthError(*earlier, f"{self._registry} cannot be imported:\n{crash}")

    def _environment(self, home: Path) -> dict[str, str]:
        """The function's own and a region. Every place where boto3 would find credentials is closed."""
        credentials = (
            "AWS_ACCESS_KEY",
            "AWS_SECRET",
            "AWS_SESSION",
            "AWS_CONTAINER",
            "AWS_WEB_IDENTITY",
            "AWS_PROFILE",
        )
        return {
            **{name: os.environ[name] for name in _PASSED_ON if name in os.environ},
            "PATH": os.defpath,
            "AWS_LAMBDA_FUNCTION_NAME": PLACEHOLDER,
            **{name: value for name, value in self.environment.items() if not name.startswith(credentials)},
            **dict.fromkeys(("AWS_REGION", "AWS_DEFAULT_REGION"), self.region),
            **dict.fromkeys(("HOME", "USERPROFILE"), str(home)),
            **dict.fromkeys(("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "BOTO_CONFIG"), str(home / "none")),
            "AWS_EC2_METADATA_DISABLED": "true",
        }


@cache
def _lent() -> dict[str, str]:
    specs = filter(None, map(find_spec, (*_IN_THE_LAYER, *_IN_LAMBDA)))
    return {
        spec.name: str(Path(spec.origin).parents[1 if spec.origin.endswith("__init__.py") else 0])
        for spec in specs
        if spec.origin
    }
