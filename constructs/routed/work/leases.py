"""Keeps a source's messages from other workers for as long as this one has them."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, TypeVar

from routed.runtime.aws.client import error_code
from routed.runtime.context import Invocation
from routed.runtime.notes import Notes
from routed.runtime.provider import Failure
from routed.runtime.report.logs import log
from routed.work.broker import Delays, Feed

T = TypeVar("T")
_receipt = itemgetter("receiptHandle")


class Leases:
    """A record is let go under the lock that renews leases, so that no renewal can follow its back-off.

    Records go by their receipts, since a decorator may hand the dispatcher copies.
    """

    def __init__(self, name: str, feed: Feed, notes: Notes) -> None:
        self.name, self.feed, self.notes = name, feed, notes
        self._held: dict[str, Any] = {}
        self._lock = threading.Lock()

    def hold(self, records: Sequence[Any]) -> None:
        self._held.update(zip(map(_receipt, records), records, strict=True))

    def extend(self) -> None:
        with self._lock:
            if records := list(self._held.values()):
                self.trying("renew leases", self.feed.extend, records)

    def let_go(self, records: Iterable[Any]) -> list[Any]:
        """Returns those that were still held."""
        with self._lock:
            return [held for each in records if (held := self._held.pop(each.get("receiptHandle"), None))]

    def acknowledge(self, records: Iterable[Any]) -> None:
        if held := self.let_go(records):
            self.trying("acknowledge", self.feed.acknowledge, held)

    def put_back(self, delays: Delays, *, have_run: bool) -> None:
        seconds = {record.get("receiptHandle"): each for record, each in delays}
        if delays := [(each, seconds[_receipt(each)]) for each in self.let_go(record for record, _ in delays)]:
            self.trying("put messages back", self.feed.retry_after if have_run else self.feed.give_back, delays)

    def trying(self, what: str, call: Callable[..., T], *arguments: Any) -> T | None:
        """Whatever fails here, its records come again when their leases end."""
        try:
            return call(*arguments)
        except Exception as error:
            log.warning("Could not %s: %s.", what, error_code(error), extra={"source": self.name})
            return None


class LeasedInbox:
    """What settling needs, for one batch."""

    def __init__(self, leases: Leases, invocation: Invocation, is_stopping: Callable[[], bool]) -> None:
        self._leases, self._feed, self._invocation, self._is_stopping = leases, leases.feed, invocation, is_stopping
        self.notes = leases.notes

    def now(self) -> float:
        return time.time()

    def pause(self, seconds: float) -> None:
        time.sleep(seconds)

    def attempts_allowed(self) -> int | None:
        return self._leases.trying("read the source's settings", self._feed.attempts_allowed)

    def acknowledge(self, records: Sequence[Any]) -> None:
        self._leases.acknowledge(records)

    def renew(self, records: Sequence[Any]) -> list[Any]:
        return (self._leases.trying("send copies", self._feed.renew, records) or []) if records else []

    def spread(self, delays: Iterable[tuple[Any, float]]) -> None:
        """Their leases must go on. The host parts the messages that may have ended a process."""

    def retry_after(self, delays: Iterable[tuple[Any, float]]) -> None:
        failed, every = {id(each.record) for each in self._invocation.failures}, list(delays)
        unrun = [(record, seconds) for record, seconds in every if id(record) not in failed]
        for record, _ in () if self._invocation.wire.source.ordered else unrun:
            if self._invocation.wire.attempt(record) == 1:  # Giving it back is free, so it needs no note of that.
                self.notes.forget(record["messageId"])
        self._leases.put_back([each for each in every if id(each[0]) in failed], have_run=True)
        self._leases.put_back([(record, 0) for record, _ in unrun] if self._is_stopping() else unrun, have_run=False)

    def dead_letter(self, failures: Sequence[Failure]) -> list[Failure]:
        originals = [each._replace(record=self._invocation.original(each.record)) for each in failures]
        stored = {
            each.id for each in self._leases.trying("store dead letters", self._feed.dead_letter, originals) or ()
        }
        return [each for each in failures if each.id in stored]
