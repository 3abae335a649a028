"""Sends the parcels of an invocation together, and holds each record's outcome back until its parcels have left."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from operator import itemgetter
from typing import Any, Protocol

from routed.registry.errors import PublishError
from routed.registry.publisher import SendOptions
from routed.registry.source import Source
from routed.runtime.aws.sending import NOT_TRIED
from routed.runtime.aws.wiring import address_of
from routed.runtime.claims import OpenClaims
from routed.runtime.failures import Redactor, own_failure, shared_failures
from routed.runtime.grouping import grouped
from routed.runtime.invocation import Invocation, Lane
from routed.runtime.logs import log
from routed.runtime.provider import Failure, Outgoing
from routed.runtime.record import Record
from routed.runtime.route.services import Service
from routed.runtime.scope import SharedScope
from routed.runtime.sends.parcel import Parcel
from routed.runtime.settle.decisions import UNLIMITED
from routed.runtime.settle.settlement import Tracker

MAX_WAITING_MESSAGES, MAX_WAITING_SECONDS = 500, 1
"""Parcels leave at the end of the invocation, or sooner at one of these limits. That keeps the last send short."""


class NotSent(PublishError):
    """Why a parcel has not left. Its text holds no payload value."""

    safe = True

    def __init__(self, text: str, *, is_shared: bool = False) -> None:
        super().__init__(text)
        self.is_shared = is_shared
        """Whether another parcel may be the cause."""


class OutboxHooks(Protocol):
    """What the runtime needs of an outbox. The package `routed.outbox` has the rest."""

    def joining(self, services: list[Service]) -> list[Service]: ...

    def rows_for(self, invocation: Invocation, messages: Sequence[Outgoing], options: SendOptions) -> list[Any]: ...

    def cancellation(self, destination: Source, name: str) -> Any: ...

    def deliver(self, invocation: Invocation, parcels: Sequence[Parcel]) -> dict[Parcel, NotSent]:
        """See that the parcels' rows are committed, and try to send them. Return the parcels that are not committed."""

    def answer(self, request: dict[str, Any], invocation: Invocation) -> Any:
        """Run the sweep, or a request of `routed outbox`."""


class Courier:
    """For the lanes, it stands in for the settlement (see `Tracker`)."""

    def __init__(self, invocation: Invocation, tracker: Tracker, outbox: OutboxHooks | None) -> None:
        self._invocation = invocation
        self._tracker = tracker
        self._outbox = outbox
        self.ordered = tracker.ordered
        self.open_parcels: list[Parcel] = []
        self.unconfirmed: list[Record] = []
        """The records whose handlers have finished, and whose outcome is not passed on yet."""
        self._parcels: list[Parcel] = []
        self._message_count = 0
        self._scopes: dict[Record, SharedScope] = {}
        self._ended_scopes: set[SharedScope | None] = {None}
        self._failed: set[Record] = set()
        self._retried: set[Record] = set()
        self._unsent: dict[Record, tuple[Parcel, NotSent] | None] = {}
        """The records with a parcel that has not left. The value is None if it was dropped, and not tried."""
        self._ended_since_flush: list[Record] = []
        self._flushed_at = 0.0
        self._has_ended = False
        self._owns_claims = invocation.open_claims is None  # Inside `wrap` decorators, they are completed later.
        self._claims = invocation.open_claims = invocation.open_claims or OpenClaims()
        self._adding = threading.Lock()
        self._flushing = threading.Lock()

    @contextmanager
    def delivering(self) -> Iterator[None]:
        """The lanes run inside this block. When it ends, all that is left is sent."""
        with self._claims.ended_with_block() if self._owns_claims else nullcontext():
            yield
            with self._flushing:
                self._has_ended = True
                self._ended_scopes.update(self._scopes.values())
                self._flush()
            self._claims.release([record.id for record in self._unsent])
        if self._owns_claims:
            self._invocation.open_claims = None

    def add(self, parcel: Parcel) -> None:
        with self._adding:
            if self._has_ended and (parcel.messages or parcel.changes):
                log.error("A handler returned after its middleware had stopped waiting. What it published is not sent.")
            self._parcels.append(parcel)
            self._message_count += parcel.size
            if parcel.shared_scope is not None:
                self._scopes.update(dict.fromkeys(parcel.records, parcel.shared_scope))

    def has_changes_of(self, lane: Lane) -> bool:
        """Return whether an earlier handler on this lane has changes to the outbox that could be committed now."""
        ready = (parcel for parcel in list(self._parcels) if parcel.shared_scope in self._ended_scopes)
        return any(parcel.changes and parcel.lane is lane for parcel in ready)

    def flush(self) -> None:
        with self._flushing:
            self._flush()

    def group_of(self, record: Record) -> Hashable:
        return self._tracker.group_of(record)

    def max_batch_size(self, record: Record) -> int:
        return self._tracker.max_batch_size(record)

    def is_held(self, record: Record) -> bool:
        return self._tracker.is_held(record)

    def start(self, record: Record) -> bool:
        """Flush before and after a record that is being retried, since it may hang or crash."""
        if self._tracker.max_batch_size(record) < UNLIMITED:
            self._retried.add(record)
            self.flush()
        return self._tracker.start(record)

    def finished(self, record: Record) -> None:
        with self._flushing:
            self._note_end(record)
            self.unconfirmed.append(record)
            seconds_waited = self._invocation.deadline.seconds_spent() - self._flushed_at
            is_full = self._message_count >= MAX_WAITING_MESSAGES or seconds_waited >= MAX_WAITING_SECONDS
            if is_full or not self._parcels or record in self._retried:
                self._flush()

    def failed(self, failure: Failure) -> None:
        with self._flushing:
            self._failed.add(failure.record)
            self._note_end(failure.record)
            if self.ordered:  # An earlier record may turn out to have failed, and then it holds this one back.
                self._flush()
            if not self.is_held(failure.record):
                self._tracker.failed(failure)

    def _note_end(self, record: Record) -> None:
        """Let the parcels of the record's shared scope leave. An outcome is reported only after that has ended."""
        self._ended_scopes.add(self._scopes.get(record))
        self._ended_since_flush.append(record)

    def _flush(self) -> None:
        """Send the parcels that may leave, and pass on the outcomes that waited for them."""
        if self._parcels:
            parcels = self._take_ready_parcels()
            errors = self._outbox.deliver(self._invocation, parcels) if self._outbox else {}
            errors |= self._send_messages([parcel for parcel in parcels if parcel not in errors])
            for parcel, error in errors.items():
                self._unsent.update(dict.fromkeys(parcel.records, (parcel, error)))
                if self._failed.issuperset(parcel.records):
                    log.error("What a failed message had published before its failure is not sent: %s", error)
        ended, self._ended_since_flush = self._ended_since_flush, []
        self._claims.release([record.id for record in ended if record in self._unsent])
        if self._owns_claims:
            self._claims.complete([record.id for record in ended])
        self._pass_on_outcomes()
        self._flushed_at = self._invocation.deadline.seconds_spent()

    def _take_ready_parcels(self) -> list[Parcel]:
        with self._adding:
            ready = [parcel for parcel in self._parcels if parcel.shared_scope in self._ended_scopes]
            self._parcels = [parcel for parcel in self._parcels if parcel.shared_scope not in self._ended_scopes]
            self._message_count = sum(parcel.size for parcel in self._parcels)
        for parcel in ready:
            was_rolled_back = parcel.shared_scope is not None and parcel.shared_scope.error is not None
            will_run_again = all(self.is_held(record) and record not in self._failed for record in parcel.records)
            if was_rolled_back or will_run_again:
                parcel.discard()
            if will_run_again:
                self._unsent.update(dict.fromkeys(parcel.records))
        return ready

    def _send_messages(self, parcels: list[Parcel]) -> dict[Parcel, NotSent]:
        provider, errors = self._invocation.provider, dict[Parcel, NotSent]()
        entries = [(entry.serial, entry.value, parcel) for parcel in parcels for entry in parcel.messages]
        entries.sort(key=itemgetter(0))
        for alike in grouped(entries, lambda entry: address_of(entry[1].destination)).values():
            assert provider is not None
            destination = alike[0][1].destination
            codes = provider.send_each(destination, [message for _, message, _ in alike])
            for (_, _, parcel), code in zip(alike, codes, strict=True):
                if code is not None and parcel not in errors:
                    text = f"{destination.label} did not accept what the handler published: {code}."
                    errors[parcel] = NotSent(text, is_shared=code in NOT_TRIED and len(parcels) > 1)
        return errors

    def _pass_on_outcomes(self) -> None:
        failures = self._failures()
        for record in self.unconfirmed:
            if self.is_held(record):
                continue
            if record in failures:
                self._failed.add(record)
                self._tracker.failed(failures[record])
            else:
                self._tracker.finished(record)
        self.unconfirmed = []

    def _failures(self) -> dict[Record, Failure]:
        """Log each parcel that has not left, and return the failures of the finished records that it is for."""
        unsent = [(record, cause) for record in self.unconfirmed if (cause := self._unsent.get(record))]
        failures = []
        for (parcel, error), affected in grouped(unsent, itemgetter(1)).items():
            records = [record for record, _ in affected]
            if error.is_shared or len(parcel.records) > 1:
                failures += shared_failures(self._invocation, dict.fromkeys(records, parcel.key), error, Redactor([]))
            else:
                failures.append(own_failure(self._invocation, records[0], parcel.key, error, Redactor([])))
        return {failure.record: failure for failure in failures}
