"""The CDK app in the user's folder."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from routed.bundling.cache import digest, location
from routed.cli.observer import sitecustomize as observer
from routed.cli.output import MISUSED, CommandError, pairs, step
from routed.cli.reading import Reading
from routed.offline import ACCOUNT, REGION, offline_environment
from routed.plan.description import DESCRIBE_CONTEXT, Described

CDK_VERSION = "2.1149.0"
_OBSERVABLE = re.compile(r"(\S*/)?(python[\d.]*|uv run)( [\w./=-]+)+")
"""A command that does nothing but run Python."""
_OF_THE_SHELL = ("_", "PWD", "OLDPWD", "SHLVL", "COLUMNS", "LINES", "PYTEST_CURRENT_TEST", "ROUTED_STACK")
_BUNDLES_NOTHING: dict[str, Any] = {"aws:cdk:bundling-stacks": []}


@dataclass(frozen=True)
class Project:
    root: Path
    context: dict[str, str]

    @classmethod
    def here(cls, context: list[str] | None = None) -> "Project":
        root = next((folder for folder in (Path.cwd(), *Path.cwd().parents) if (folder / "cdk.json").is_file()), None)
        if root is None:
            raise CommandError(
                "there is no cdk.json here or above. Run this in a CDK app, or `routed init NAME`.", MISUSED
            )
        return cls(root, pairs("--context", context))

    def describe(self) -> list[Described]:
        """The app's functions, from a synth that bundles nothing, or from the last if it would say the same."""
        if functions := self.remembered():
            return functions
        memory = self._memory
        with tempfile.TemporaryDirectory() as scratch, step("Reading the app"):
            reading = self.synth(Path(scratch, "out"), _BUNDLES_NOTHING)
        if not reading.functions:
            raise CommandError("the app has no RoutedFunction.", MISUSED)
        reading.save(memory)
        return reading.functions

    def remembered(self) -> list[Described] | None:
        reading = Reading.load(self.root, self._memory)
        return reading.now() if reading else None

    def synth(self, folder: Path, context: dict[str, Any]) -> Reading:
        """Run the app as the CDK CLI does, but offline."""
        command, everything, environment = self._settings()
        with tempfile.TemporaryDirectory() as scratch:
            described, report = Path(scratch, "functions.json"), Path(scratch, "observations.json")
            environment |= {
                "CDK_OUTDIR": str(folder),
                "CDK_CONTEXT_JSON": json.dumps(everything | context | {DESCRIBE_CONTEXT: str(described)}),
            }
            if _OBSERVABLE.fullmatch(command.strip()):
                path = [str(Path(observer.__file__).parent), *filter(None, [environment.get("PYTHONPATH")])]
                ignored = json.dumps([scratch, str(folder), str(location("", ""))])
                environment |= {
                    "PYTHONPATH": os.pathsep.join(path),
                    observer.REPORT: str(report),
                    observer.IGNORED: ignored,
                }
            self.run(command, environment, "the app does not synthesize")
            observed = json.loads(report.read_bytes()) if report.exists() else None
            seen = observed["seen"] if observed and not observed["doubts"] else None
            return Reading(self.root, json.loads(described.read_bytes()) if described.exists() else [], seen)

    @property
    def _memory(self) -> Path:
        """The date stands for the clock, which the app may read and nothing can observe."""
        command, context, environment = self._settings()
        variables = {name: value for name, value in environment.items() if name not in _OF_THE_SHELL}
        return location("apps", digest(self.root, command, context, variables, sys.executable, date.today()))

    def _settings(self) -> tuple[str, dict[str, Any], dict[str, str]]:
        """The app's command, context and environment."""
        settings = self._json("cdk.json")
        if not isinstance(settings.get("app"), str):
            raise CommandError('cdk.json has no "app" command.', MISUSED)
        context = self._json("cdk.context.json") | settings.get("context", {}) | self.context
        account = {"CDK_DEFAULT_ACCOUNT": ACCOUNT, "CDK_DEFAULT_REGION": REGION}
        return settings["app"], context, self.with_tools(offline_environment()) | account

    def run(self, command: str | list[str], environment: dict[str, str], failure: str) -> None:
        result = subprocess.run(
            command,
            shell=isinstance(command, str),
            cwd=self.root,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
        if result.returncode:
            raise CommandError(f"{failure}:\n{result.stdout.strip()[-6000:]}")

    def with_tools(self, environment: dict[str, str]) -> dict[str, str]:
        """With this Python and the project's own CDK first on the path."""
        folders = (Path(sys.executable).parent, self.root / "node_modules" / ".bin", environment.get("PATH", ""))
        return environment | {"PATH": os.pathsep.join(map(str, folders))}

    def cdk(self) -> list[str]:
        path = self.with_tools(dict(os.environ))["PATH"]
        if found := shutil.which("cdk", path=path):
            return [found]
        if found := shutil.which("npx", path=path):
            return [found, "--yes", f"aws-cdk@{CDK_VERSION}"]
        raise CommandError("CDK needs Node.js, which is not installed.")

    def _json(self, name: str) -> Any:
        file = self.root / name
        try:
            return json.loads(file.read_text(encoding="utf-8-sig")) if file.exists() else {}
        except ValueError as error:
            raise CommandError(f"{name} is not JSON: {error}", MISUSED) from None
