"""`routed dlq`: the same four verbs for queues, streams and schedules."""

from base64 import b64encode
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice, takewhile
from threading import Event
from typing import Any

from routed.cli.output import MISUSED, CommandError, counting, inert, note, print_json, print_table, say
from routed.cli.system import AT_ONCE, System
from routed.dead_letters.model import DeadLetter, Store
from routed.dead_letters.redrive import NOWHERE, Outcome, redrive
from routed.registry.errors import nearest, quoted
from routed.runtime.aws.outputs import DeployedSource

Stores = list[tuple[DeployedSource, Store]]
Progress = Callable[[int], None]


@dataclass
class Selection:
    key: str | None = None
    ids: tuple[str, ...] = ()
    _met_ids: set[str] = field(default_factory=set)
    _met_keys: set[str] = field(default_factory=set)

    def __call__(self, letter: DeadLetter) -> bool:
        self._met_keys.add(letter.key or "")
        if named := letter.id in self.ids:
            self._met_ids.add(letter.id)
        return self.key in (None, letter.key or "") and (named or not self.ids)

    @property
    def nothing(self) -> str:
        """After a pass that found none."""
        return "No dead letters match." if self._met_keys else "No dead letters."

    def check(self) -> None:
        """After a pass: say what was asked for and is not there."""
        if missing := [each for each in self.ids if each not in self._met_ids]:
            raise CommandError(f"no dead letter has the id {quoted(missing)}.")
        if self.key is not None and self._met_keys and self.key not in self._met_keys:
            note(f'No dead letter has the key "{self.key}".{nearest(self.key, self._met_keys - {""})}', "yellow")


def list_letters(deployment: System, name: str | None, selection: Selection, as_json: bool) -> None:
    groups: dict[tuple[str, str, str | None, str], list[str]] = {}
    for source, key, reason, identity in _headings(stores := _stores(deployment, name), selection):
        groups.setdefault((source.function, source.source, key, reason), []).append(identity)
    rows = sorted(groups.items(), key=lambda each: (each[0][:2], -len(each[1])))
    if as_json:
        names = ("function", "source", "key", "reason")
        print_json([dict(zip(names, about, strict=True)) | {"count": len(ids), "ids": ids} for about, ids in rows])
    elif rows:
        cells = ((function, source, key or "(none)", len(ids), reason) for (function, source, key, reason), ids in rows)
        print_table(("Function", "Source", "Key", "Count", "Reason"), cells)
    else:
        say(selection.nothing)
    _check(stores, selection)


def show_letters(deployment: System, name: str, selection: Selection, limit: int, as_json: bool) -> None:
    with closing(_letters(stores := _stores(deployment, name), selection)) as letters:
        shown = [_fields(source, letter) for source, letter in islice(letters, None if selection.ids else limit)]
    if as_json:
        print_json(shown)
    else:
        for letter in shown:
            body = letter.pop("body")
            say("\n".join(f"{name}: {inert(value)}" for name, value in letter.items() if value), "bold")
            say(f"{body}\n")
        if not shown:
            say(selection.nothing)
    _check(stores, selection)


def redrive_letters(deployment: System, name: str, selection: Selection, rate: float | None, dry_run: bool) -> None:
    stores = _stores(deployment, name)
    if dry_run:
        count = sum(1 for _ in _letters(stores, selection))
        say(f"Would redrive {_counted(count)}{_behind(stores)} of {name}.")
        return _check(stores, selection)

    def act(source: DeployedSource, store: Store, progress: Progress) -> Outcome:
        return redrive(store, deployment.way_back(source), selection, rate, progress)

    return _remove(stores, "Redriving", "Redrove", selection, act)


def purge_letters(deployment: System, name: str, selection: Selection, confirm: Callable[[str], bool]) -> None:
    stores = _stores(deployment, name)
    ids = {letter.id for _, letter in _letters(stores, selection)}
    selection.check()
    if not ids:
        return say(selection.nothing)
    behind = _behind(stores)
    if not confirm(f"Delete {_counted(len(ids))}{behind} of {name} in {deployment.name} for good?"):
        raise CommandError("nothing was deleted.")

    def wanted(letter: DeadLetter) -> bool:
        return selection(letter) and (bool(behind) or letter.id in ids)  # Not what arrived while the question stood.

    def act(source: DeployedSource, store: Store, progress: Progress) -> Outcome:
        return redrive(store, NOWHERE, wanted, None, progress)

    return _remove(stores, "Deleting", "Deleted", selection, act)


def _check(stores: Stores, selection: Selection) -> None:
    """After a look that removed nothing."""
    if missed := sum(store.unseen for _, store in stores if store.missed):
        raise CommandError(f"SQS did not hand over about {_counted(missed)}. Run it again.")
    selection.check()


def _stores(deployment: System, name: str | None) -> Stores:
    with ThreadPoolExecutor(AT_ONCE) as pool:
        found = zip(sources := deployment.sources(name), pool.map(deployment.store, sources), strict=True)
        stores = [(source, store) for source, store in found if store]
    if name and not stores:
        raise CommandError(f'"{name}" keeps no dead letters.', MISUSED)
    return stores


def _letters(stores: Stores, selection: Selection) -> Generator[tuple[DeployedSource, DeadLetter], None, None]:
    for source, store in stores:
        with counting(f"Reading {source.label}", store.count()) as advance, closing(store.read(10)) as batches:
            for batch in batches:
                advance(len(batch))
                yield from ((source, letter) for letter in batch if selection(letter))
        if store.unseen:
            note(_unseen(source, store), "yellow")


def _headings(stores: Stores, selection: Selection) -> list[tuple[DeployedSource, str | None, str, str]]:
    """The source, key, reason and id of each dead letter, from all stores at once."""
    interrupted = Event()

    def read(source: DeployedSource, store: Store) -> list[tuple[DeployedSource, str | None, str, str]]:
        found = []
        with closing(store.read(10)) as batches:
            for batch in takewhile(lambda _: not interrupted.is_set(), batches):
                advance(len(batch))
                found += [(source, each.key, each.reason, each.id) for each in batch if selection(each)]
        if store.unseen:
            note(_unseen(source, store), "yellow")
        return found

    with ThreadPoolExecutor(AT_ONCE) as pool:
        try:
            with counting("Reading", sum(pool.map(lambda each: each[1].count(), stores))) as advance:
                return [heading for each in pool.map(lambda each: read(*each), stores) for heading in each]
        finally:
            interrupted.set()  # So that each shows again what it has hidden, and ends.


def _remove(
    stores: Stores,
    doing: str,
    did: str,
    selection: Selection,
    act: Callable[[DeployedSource, Store, Progress], Outcome],
) -> None:
    left = 0
    for source, store in stores:
        with counting(f"{doing} {source.label}", store.count()) as advance:
            try:
                outcome = act(source, store, advance)
            except KeyboardInterrupt:
                note("Interrupted. Nothing is lost: run it again to finish.", "yellow")
                raise
        say(f"{did} {_counted(outcome.removed)} of {source.label}.")
        for cause, count in outcome.kept.most_common():
            say(f"Kept {count}: {inert(cause)}", "yellow")
        if store.unseen:
            note(_unseen(source, store), "yellow")
        left += outcome.kept.total() + (0 if selection.ids else store.unseen)
    selection.check()
    if left:
        raise CommandError(f"{_counted(left)} {'is' if left == 1 else 'are'} still there.")


def _counted(count: int) -> str:
    return f"{count} dead letter{'s' * (count != 1)}"


def _behind(stores: Stores) -> str:
    return ", and any that match behind them in their FIFO groups," if any(each.unseen for _, each in stores) else ""


def _unseen(source: DeployedSource, store: Store) -> str:
    return f"About {store.unseen} more of {source.label} are out of reach: " + (
        "in another reader's hands, or not handed over by SQS."
        if store.missed
        else "behind others in their FIFO group."
    )


def _fields(source: DeployedSource, letter: DeadLetter) -> dict[str, Any]:
    def text(value: str | bytes) -> str:
        return value if isinstance(value, str) else f"base64:{b64encode(value).decode()}"

    about = {"id": letter.id, "function": source.function, "key": letter.key, "reason": letter.reason}
    attributes = {name: text(value) for name, value in letter.attributes.items()}
    return about | {"group": letter.group, "attributes": attributes, "body": text(letter.body)}
