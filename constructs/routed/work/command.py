"""The worker's command line. It uses argparse, because a function's built assets have no other parser."""

import argparse
import fcntl
import os
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import count
from pathlib import Path
from types import ModuleType

from routed.registry.errors import RegistryError
from routed.runtime.errors import log_thread_failure
from routed.runtime.invocation import is_host_thread
from routed.runtime.logs import log_as_json
from routed.sources.defaults import registries_of
from routed.work.broker import Settings, WorkError, broker_class, check_target
from routed.work.host import Host

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
FindCode = Callable[[str, str], Sequence[Path]]
"""It returns the import path of a deployed function, given its stack and its name."""


def main(arguments: Sequence[str], find_code: FindCode = lambda stack, function: (), name: str | None = None) -> int:
    parser = _parser(name or "python -m routed.work")
    given, unknown = parser.parse_known_args(arguments)
    if unknown:  # Only its start is shown, since it may hold a password.
        parser.error(f"unrecognized argument: {re.split('[=:@]', unknown[0])[0]}")
    entry = given.entry.resolve() if given.entry else None
    function = given.function or (entry.name if entry else None)
    if not function:
        parser.error("give a function's folder, or --stack and --function")
    if given.entry and not (given.entry / "registry.py").is_file():
        parser.error(f"{str(given.entry).rpartition('@')[2]} has no registry.py")
    if entry:
        sys.path[:] = [str(entry), *sys.path, str(entry.parent)]
    else:
        sys.path[:0] = map(str, find_code(given.stack, function))
    log_as_json(sys.stdout)
    is_host_thread.set(True)
    threading.excepthook = log_thread_failure
    try:
        check_target(given.provider, given.stack)
        settings = Settings(given.provider, function, given.stack, given.lease, given.sweep_every, given.stage)
        broker = broker_class(settings.url)(settings)
        os.environ.update({name: value for name, value in broker.environment.items() if name not in os.environ})
        registries = registries_of(_registry())
        options = {"only": given.source, "concurrency": given.concurrency, "notes_folder": _notes_folder(settings)}
        host = Host(registries, broker, settings, **options)
    except (WorkError, RegistryError) as error:
        print(f"routed: {error}", file=sys.stderr)
        return 2

    def stop(number: int, frame: object) -> None:
        """A second signal ends the process at once. Its messages are delivered again when their leases end."""
        for stop_signal in _STOP_SIGNALS:
            signal.signal(stop_signal, lambda number, frame: os._exit(128 + number))
        threading.Thread(target=host.stop).start()  # This thread may hold the lock that stopping takes.

    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, stop)
    return 0 if host.run() else 1


def _parser(name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        name,
        description="Run a function's handlers in this process, until SIGTERM or Ctrl-C.",
        epilog="Example: routed work functions/orders --provider nats://127.0.0.1:4222",
    )
    add = parser.add_argument
    add(
        "entry",
        nargs="?",
        type=Path,
        help="The function's folder. A deployed one's is found in the app or on the path.",
    )
    add(
        "--provider", default=os.environ.get("ROUTED_PROVIDER") or "sqs", help="sqs, or a URL such as nats://HOST:PORT."
    )
    add("--stack", "-s", default=os.environ.get("ROUTED_STACK"), help="For sqs: the deployed stack.")
    add("--function", help="For sqs: its construct id. Otherwise its name, which is its folder's by default.")
    add("--source", action="append", default=[], help="Only this source. Repeatable.")
    add("--concurrency", type=_whole_number(1, 1000), default=1, help="Batches at once, each on a thread. Default: 1.")
    add(
        "--lease",
        type=_whole_number(2, 3600),
        default=30,
        help="Seconds until a dead worker's messages return. Default: 30.",
    )
    add("--sweep-every", type=_whole_number(1, 600), default=60, help="Seconds between outbox sweeps. Default: 60.")
    add("--stage", default=os.environ.get("ROUTED_STAGE"), help="For an outbox on NATS: a name such as prod.")
    return parser


def _whole_number(low: int, high: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise argparse.ArgumentTypeError(f"must be a whole number from {low} to {high}")
        return int(text)

    return convert


def _registry() -> ModuleType:
    try:
        return import_module("registry")
    except ModuleNotFoundError as error:
        if error.name != "registry":
            raise
        raise WorkError("there is no registry.py on the import path. Give the function's folder.") from None


def _notes_folder(settings: Settings) -> Path:
    """Return a folder for notes that outlast a crash. This process locks it, and the next one takes it over."""
    name = f"{settings.stack or settings.url.rpartition('@')[2]}/{settings.function}".encode().hex()[:200]
    for number in count():
        folder = Path(tempfile.gettempdir(), f"routed-work-{os.getuid()}", f"{name}-{number}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            continue
        except OSError:  # A read-only disk. The notes then stay in memory.
            pass
        break
    return folder
