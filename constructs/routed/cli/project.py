"""The CDK app in the user's folder."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from routed.cli.output import MISUSED, CommandError, pairs, step
from routed.offline import ACCOUNT, REGION, offline_environment
from routed.plan.description import DESCRIBE_CONTEXT, Described

CDK_VERSION = "2.1149.0"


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
        """The app's functions, from a synth that installs nothing."""
        with tempfile.TemporaryDirectory() as scratch, step("Reading the app"):
            file = Path(scratch, "functions.json")
            self.synth(Path(scratch, "out"), {DESCRIBE_CONTEXT: str(file), "aws:cdk:bundling-stacks": []})
            if not file.exists():
                raise CommandError("the app has no RoutedFunction.", MISUSED)
            return [Described.load(each) for each in json.loads(file.read_text())]

    def synth(self, folder: Path, context: dict[str, Any]) -> None:
        """Run the app as the CDK CLI does, but offline."""
        settings = self._json("cdk.json")
        if not isinstance(settings.get("app"), str):
            raise CommandError('cdk.json has no "app" command.', MISUSED)
        everything = self._json("cdk.context.json") | settings.get("context", {}) | self.context | context
        environment = self.with_tools(offline_environment()) | {
            "CDK_OUTDIR": str(folder),
            "CDK_CONTEXT_JSON": json.dumps(everything),
            "CDK_DEFAULT_ACCOUNT": ACCOUNT,
            "CDK_DEFAULT_REGION": REGION,
        }
        self.run(settings["app"], environment, "the app does not synthesize")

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
