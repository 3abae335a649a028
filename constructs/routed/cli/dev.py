"""`routed dev`."""

import queue
import threading
from contextlib import suppress
from pathlib import Path

from routed.cli.emulator import LIMITS, Emulator, running_emulator
from routed.cli.imports import missing
from routed.cli.logs import LogFollower
from routed.cli.output import CommandError, note, say
from routed.cli.project import Project
from routed.cli.swap import Swapper
from routed.plan.description import Described


def run_locally(project: Project, port: int) -> None:
    say(LIMITS, "yellow")
    changes: queue.SimpleQueue[list[Path]] = queue.SimpleQueue()
    stop = threading.Event()
    watcher = threading.Thread(target=_watch, args=(project.root, changes, stop))
    try:
        with suppress(KeyboardInterrupt), running_emulator(port) as emulator:
            watcher.start()
            _Session(project, emulator).serve(changes)
    finally:
        stop.set()
        if watcher.is_alive():
            watcher.join()
    say("Stopped.")


class _Session:
    def __init__(self, project: Project, emulator: Emulator) -> None:
        self._project, self._emulator, self._swapper = project, emulator, Swapper(emulator)
        self._logs: LogFollower | None = None
        self._awaiting: list[Described] = []
        """The app's functions, while the emulator lacks something that they import."""
        self._told: object = None

    def serve(self, changes: "queue.SimpleQueue[list[Path]]") -> None:
        self._deploy()
        while True:
            try:
                changed = changes.get(timeout=0.3)
            except queue.Empty:
                if self._logs:
                    self._logs.print_new()
                if self._awaiting and not missing(self._emulator, self._awaiting):
                    self._deploy()
                continue
            while not changes.empty():
                changed += changes.get()
            say(
                f"{max(changed, key=Path.is_file).relative_to(self._project.root)} changed."
            )  # Not an editor's temporary file.
            if (swapped := self._swapper.swap(changed)) is None:
                self._deploy()
            else:
                say(f"Updated the code of {', '.join(swapped)}." if swapped else "No function's code differs.", "green")

    def _deploy(self) -> None:
        emulator, self._awaiting = self._emulator, []
        try:
            reading = emulator.synth(self._project)
            self._tell_settings()
            if lacking := missing(emulator, reading.functions):
                self._awaiting = reading.functions
                note(
                    "\n".join([*lacking, "Create each, with the settings above. The deploy goes on once they exist."]),
                    "yellow",
                )
                return
            self._swapper.deployed(None)
            emulator.apply(self._project)
        except CommandError as error:
            note(f"routed: {error}\nWaiting for a change.", "red")
            return
        self._swapper.deployed(reading)
        self._logs = self._logs or LogFollower(emulator)
        self._logs.find_functions()
        for name, url in emulator.urls().items():
            signing = f"--aws-sigv4 aws:amz:{emulator.region}:execute-api --user {emulator.account}:test"
            say(f'The API "{name}" is at {url}\n  For a route under IAM: curl {signing} {url}/PATH')
        say("Deployed. Following the logs and watching for changes; Ctrl-C stops.", "green")

    def _tell_settings(self) -> None:
        settings = " ".join(f"{name}={value}" for name, value in self._emulator.settings.items())
        if settings != self._told:
            self._told = settings
            say(f"For `routed send`, `status` and `dlq` in another shell:\n  unset AWS_PROFILE; export {settings}")


def _watch(root: Path, changes: "queue.SimpleQueue[list[Path]]", stop: threading.Event) -> None:
    from watchfiles import Change, DefaultFilter, watch

    ignored = DefaultFilter(
        ignore_dirs=(*DefaultFilter.ignore_dirs, "cdk.out", ".ruff_cache", "tests", "venv"),
        ignore_entity_patterns=(*DefaultFilter.ignore_entity_patterns, r"\.log$", r"\.out$"),
    )

    def matters(change: Change, path: str) -> bool:
        relative = Path(path).relative_to(root)
        if len(relative.parts) == 1:  # At the top, a sample message or a redirected log is no part of the app.
            return relative.suffix in (".py", ".toml") or relative.name in ("cdk.json", "cdk.context.json")
        return ignored(change, str(relative)) and not relative.parts[0].startswith((".", "pytest-cache-files-"))

    for batch in watch(root, watch_filter=matters, stop_event=stop):
        changes.put([Path(path) for _, path in batch])
