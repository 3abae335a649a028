"""`routed dev`."""

import queue
import threading
import time
from contextlib import suppress
from pathlib import Path

from routed.cli.emulator import LIMITS, Emulator, running_emulator
from routed.cli.logs import LogFollower
from routed.cli.output import CommandError, note, say
from routed.cli.project import Project


def run_locally(project: Project, port: int) -> None:
    say(LIMITS, "yellow")
    changes: queue.SimpleQueue[str] = queue.SimpleQueue()
    stop = threading.Event()
    watcher = threading.Thread(target=_watch, args=(project.root, changes, stop))
    try:
        with suppress(KeyboardInterrupt), running_emulator(port) as emulator:
            watcher.start()
            _serve(project, emulator, changes)
    finally:
        stop.set()
        if watcher.is_alive():
            watcher.join()
    say("Stopped.")


def _serve(project: Project, emulator: Emulator, changes: "queue.SimpleQueue[str]") -> None:
    logs = None
    while True:
        try:
            emulator.deploy(project)
        except CommandError as error:
            note(f"routed: {error}\nWaiting for a change.", "red")
        else:
            if logs is None:
                settings = " ".join(f"{name}={value}" for name, value in emulator.settings.items())
                say(f"For `routed send`, `status` and `dlq` in another shell:\n  unset AWS_PROFILE; export {settings}")
            logs = logs or LogFollower(emulator)
            logs.find_functions()
            for name, url in emulator.urls().items():
                say(f'The API "{name}" is at {url}')
                signing = f"--aws-sigv4 aws:amz:{emulator.region}:execute-api --user {emulator.account}:test"
                say(f"  For a route under IAM: curl {signing} {url}/PATH")
            say("Deployed. Following the logs and watching for changes; Ctrl-C stops.", "green")
        while changes.empty():
            if logs:
                logs.print_new()
            time.sleep(0.5)
        while not changes.empty():
            changed = changes.get()
        say(f"{changed} changed.")


def _watch(root: Path, changes: "queue.SimpleQueue[str]", stop: threading.Event) -> None:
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
        changed = max((Path(path) for _, path in batch), key=Path.is_file)  # Not an editor's temporary file.
        changes.put(str(changed.relative_to(root)))
