"""Puts a function's new code into the emulator, without the CDK."""

import io
from pathlib import Path
from zipfile import ZipFile

from routed.cli.emulator import Emulator
from routed.cli.reading import Reading, reader_of
from routed.plan.description import Described


class Swapper:
    def __init__(self, emulator: Emulator) -> None:
        self._emulator = emulator
        self._reading: Reading | None = None
        self._running: dict[tuple[str, str], str] = {}
        """The digest of the code, for each function that has been swapped."""
        self._names: dict[tuple[str, str], str] = {}

    def deployed(self, reading: Reading | None) -> None:
        """After a deploy, or None before one. CloudFormation knows of no swap, and may have left its code."""
        self._reading = reading
        if reading:
            self._names = self._emulator.function_names()
            for each in reading.functions:
                if (each.stack, each.plan.name) in self._running:
                    self._put(each)

    def swap(self, changed: list[Path]) -> list[str] | None:
        """The functions that got new code; or None, if it takes a deploy."""
        reading = self._reading
        if not reading or not all(reading.owners([path]) and not self._is_in_another_asset(path) for path in changed):
            return None
        if (functions := reading.now(install=True)) is None:
            return None
        stale = [
            now
            for then, now in zip(reading.functions, functions, strict=True)
            if now.code != self._running.get((now.stack, now.plan.name), then.code)
        ]
        if not all((each.stack, each.plan.name) in self._names for each in stale):
            return None
        for each in stale:
            self._put(each)
        return [each.plan.name for each in stale]

    def _put(self, function: Described) -> None:
        code, archive = reader_of(function).code, io.BytesIO()
        with ZipFile(archive, "w", strict_timestamps=False) as files:
            for path, file in code.files.items():
                files.write(file, path)
        client, place = self._emulator.client("lambda"), (function.stack, function.plan.name)
        if (name := self._names.get(place)) is None:
            return
        made = client.update_function_code(FunctionName=name, ZipFile=archive.getvalue(), Publish=bool(function.alias))
        for alias in client.list_aliases(FunctionName=name)["Aliases"] if function.alias else ():
            client.update_alias(FunctionName=name, Name=alias["Name"], FunctionVersion=made["Version"])
        self._running[place] = code.digest

    def _is_in_another_asset(self, path: Path) -> bool:
        """Node copies those of the app's own constructs, and so unobserved."""
        assets = (each for each in self._emulator.assembly.glob("asset.*") if each.is_dir())
        others = (each for each in assets if not ((each / "registry.py").exists() or (each / "python/routed").exists()))
        return any(each.name == path.name for asset in others for each in asset.rglob(f"*{path.suffix}"))
