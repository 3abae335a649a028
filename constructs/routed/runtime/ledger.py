"""The ledger of an invocation. It has one entry for each record, and it alone decides when a record is final.

    WAITING -> RUNNING -> HANDLED -- no gate is left, and the earlier records of its group are final --> DONE
                  |          |------ an earlier record of its group has failed ------------------------> WAITING
                  +----------+------ its handler or a gate fails --> FAILED -- a dead letter is made --> STORED

DONE and STORED are the final states, and only records in them are acknowledged. Every other record is delivered again,
so a new way to fail cannot lose one. A subclass may also run such records again at once, in another *round*. And a
queue stores a record that has no delivery left by sending a copy of it.

A *gate* is work that must succeed after a record's handler has returned. A shared transaction must commit, a parcel of
published messages must be sent, or the `wrap` decorators must return.

A *claim* holds an idempotency key while its handler runs. If the handler raises or a gate fails, the claim is released.
It is completed when its handler has returned, the record has no gate left, and the earlier records of its group are
final. If it were completed sooner, a redelivery could skip work that was undone, or skip this record and repeat an
earlier one. The one exception is a key that the outbox commits in the handler's own transaction. That always stays.

One thread runs all the records of a group, so there is no lock. The watchdog and the worker call in from other threads,
but only after they have stopped records from starting. They can cause a repeat, but never make a record DONE too soon.
"""

import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Final, Literal, NamedTuple

from routed.runtime.provider import Claim, Failure
from routed.runtime.record import Record

State = Literal["waiting", "running", "handled", "failed", "done", "stored"]
WAITING: Final = "waiting"
RUNNING: Final = "running"
HANDLED: Final = "handled"
FAILED: Final = "failed"
DONE: Final = "done"
STORED: Final = "stored"
"""A copy of the record is safe: as a dead letter, or as a new message on its own queue."""
FINAL = (DONE, STORED)
UNLIMITED = 1 << 30
GroupOf = Callable[[Record], Hashable]


class Entry:
    """All that an invocation knows about the fate of one record. Only the `Ledger` changes it."""

    def __init__(self, record: Record, place: int) -> None:
        self.record = record
        self.place = place
        """Its index among the invocation's records."""
        self.state: State = WAITING
        self.failure: Failure | None = None
        self.gates: set[object] = set()
        """A gate that has failed stays here, so the record cannot become DONE."""
        self.claims: tuple[Claim, ...] = ()
        """Those that are not ended yet. An array has one for each element."""
        self.next_in_group: Entry | None = None
        """The next record of its group."""
        self.earlier_are_final = True
        """Whether all earlier records of its group are final."""
        self.is_held = False
        """Whether it must wait for its next delivery, as it does behind a failed record of its group."""
        self.is_suspect = False
        """Whether an earlier run may have failed because of it. It may hang or end the process again."""
        self.max_batch_size = UNLIMITED
        """How many records may succeed or fail together with it, itself included."""

    @property
    def is_undecided(self) -> bool:
        """Whether it can still succeed or fail in this round."""
        return not self.is_held and self.state in (WAITING, RUNNING, HANDLED)


class Overrun(NamedTuple):
    """The work that a lane is still doing when the function's time is nearly up."""

    entries: Sequence[Entry]
    key: str | None
    had_most_of_the_timeout: bool
    """Only then is the time-out its own failure."""


class Ledger:
    """This class leaves all retries to the host. Its subclasses for a queue and for a shard plan them."""

    max_lanes = 1
    stops_at_first_failure = False
    """It is set if the host cannot retry single records. All will be delivered again, so no more need to run."""
    is_stopped = False
    """Whether no further record may start."""
    dead_letter_count = 0

    def __init__(self, records: Sequence[Record], group_of: GroupOf | None = None) -> None:
        """Records with the same `group_of` keep their order. Without it, no record waits for another."""
        self.entries = [Entry(record, place) for place, record in enumerate(records)]
        self.is_ordered = group_of is not None
        self._group_of = group_of
        self._claims: dict[str, Claim] = {}
        """The claims of all entries, by their keys."""
        self._duplicates: dict[Claim, list[Entry]] = {}
        if group_of is not None:
            last_of_group: dict[Hashable, Entry] = {}
            for entry in self.entries:
                group = group_of(entry.record)
                if group in last_of_group:
                    last_of_group[group].next_in_group = entry
                    entry.earlier_are_final = False
                last_of_group[group] = entry

    def group_of(self, entry: Entry) -> Hashable:
        return entry if self._group_of is None else self._group_of(entry.record)

    def unsettled(self) -> list[Entry]:
        """Return the entries whose records must be delivered again, in their order."""
        return [entry for entry in self.entries if entry.state not in FINAL]

    # The states

    def start(self, entry: Entry) -> bool:
        """Say that a record is about to run. Return False if it must not."""
        if self.is_stopped or entry.is_held or entry.state not in (WAITING, RUNNING):
            return False
        entry.state = RUNNING
        return True

    def mark_handled(self, entry: Entry) -> None:
        """Say that all handlers of a record have returned."""
        if entry.state == RUNNING:
            entry.state = HANDLED
            self._advance(entry)

    def fail(self, entry: Entry, failure: Failure) -> None:
        """Only a record's first failure counts. Unless the record is stored at once, it holds the rest of its group."""
        if not entry.is_undecided:
            return
        entry.state, entry.failure = FAILED, failure
        self._decide(entry, failure)
        if entry.state == FAILED:
            self.hold(entry.next_in_group)
            if self.stops_at_first_failure:
                self.is_stopped = True

    def store(self, entry: Entry) -> None:
        """Say that a copy of the record is safe. Its failure is dropped, since the traceback holds the payload."""
        entry.state, entry.failure = STORED, None
        self._advance(entry)

    def hold(self, entry: Entry | None) -> None:
        """Make a record and the later ones of its group wait for their next delivery. Their runs do not count."""
        while entry is not None and not entry.is_held:
            entry.is_held = entry.state not in FINAL
            if entry.state in (RUNNING, HANDLED):
                self._reset(entry)
            self.release_claims(entry)
            entry = entry.next_in_group

    def run_again(self, entries: Iterable[Entry]) -> None:
        """Let records that are not final start afresh in this invocation."""
        for entry in entries:
            self._reset(entry)
            self.release_claims(entry)
            entry.is_held = False

    def _reset(self, entry: Entry) -> None:
        """A parcel that is no longer the gate of any record is not sent."""
        entry.state, entry.failure = WAITING, None
        entry.gates.clear()

    def _advance(self, entry: Entry) -> None:
        """Make a record DONE if nothing blocks it, and then the records of its group that waited for it."""
        while entry.earlier_are_final:
            if not entry.gates:
                if entry.claims:
                    self._complete_claims(entry)
                if entry.state == HANDLED:
                    entry.state = DONE
                    if entry.is_suspect:
                        self._note_success(entry)
            later = entry.next_in_group
            if later is None or later.earlier_are_final or entry.state not in FINAL:
                return
            if entry.state == DONE and entry.claims:
                # Its key could not be completed. If both were delivered again, this one would run again, but the later
                # one would be skipped. So the later one runs only when this one has been acknowledged.
                self.hold(later)
            later.earlier_are_final = True
            entry = later

    # The gates

    def add_gate(self, entries: Iterable[Entry], gate: object) -> None:
        for entry in entries:
            if not entry.is_held:
                entry.gates.add(gate)

    def pass_gate(self, entries: Iterable[Entry], gate: object) -> None:
        """If a gate fails instead, its owner calls `release_claims` and `fail` for each of its records."""
        for entry in entries:
            entry.gates.discard(gate)
            self._advance(entry)

    # The idempotency claims

    def find_duplicate(self, entry: Entry, key: str) -> Claim | None:
        """Return the claim of a message of this invocation that has been handled with the same key.

        That message may still fail, so its claim becomes a gate of this record.
        """
        claim = self._claims.get(key)
        if claim is None or not claim.is_handled:
            return None
        if claim not in entry.claims:
            self.add_gate([entry], claim)
            self._duplicates.setdefault(claim, []).append(entry)
        return claim

    def add_claim(self, entry: Entry, claim: Claim) -> None:
        entry.claims += (claim,)
        self._claims[claim.key] = claim

    def mark_claim_handled(self, entry: Entry, claim: Claim) -> None:
        """Say that a claim's handler has returned. The claim is completed at once if nothing blocks it."""
        claim.is_handled = True
        if claim.is_committed:
            self._remove_claim(entry, claim)
        self._advance(entry)

    def release_claim(self, entry: Entry, claim: Claim) -> None:
        if claim in entry.claims:
            self._remove_claim(entry, claim)
            _try_to_update(claim.release)
            for duplicate in self._duplicates.pop(claim, ()):
                self.hold(duplicate.next_in_group)

    def release_claims(self, *entries: Entry) -> None:
        for entry in entries:
            for claim in entry.claims:
                self.release_claim(entry, claim)

    def renew_claims(self) -> None:
        """A worker calls this, since its claims last only as long as a lease."""
        for claim in list(self._claims.values()):
            _try_to_update(claim.renew)

    def _complete_claims(self, entry: Entry) -> None:
        """Complete them in their order, and stop at the first that cannot be completed."""
        for claim in entry.claims:
            if not (claim.is_handled and _try_to_update(claim.complete)):
                return
            self._remove_claim(entry, claim)
            self.pass_gate(self._duplicates.pop(claim, ()), claim)

    def _remove_claim(self, entry: Entry, claim: Claim) -> None:
        entry.claims = tuple(other for other in entry.claims if other is not claim)
        self._claims.pop(claim.key, None)

    # What a subclass adds: the retries. It changes states only through the methods above.

    def first_round(self) -> Sequence[Entry]:
        """Return the entries to run, in the order in which to run them."""
        for entry in self.entries:
            self._limit_batch(entry, batch_size_after(len(self.entries), entry.record.deliveries - 1))
        return self.entries

    def next_round(self) -> Sequence[Entry]:
        """Return the entries to run once more in this invocation. There are none if it is over."""
        return ()

    def close(self) -> None:
        """Arrange for the next delivery of the records that are not final."""

    def note_start(self, entry: Entry) -> None:
        """Note that a record is about to run alone. If its last attempt ended the process, fail it instead."""

    def time_out(self, overruns: Sequence[Overrun]) -> None:
        """The watchdog calls this from its own thread, just before Lambda stops the function."""

    def settle_early(self) -> None:
        """A worker calls this from its own thread, so that other records do not wait for a slow handler."""

    def _decide(self, entry: Entry, failure: Failure) -> None:
        """Count a failure. If the record is to be dead-lettered now, do that and call `store`."""

    def _note_success(self, entry: Entry) -> None:
        """Undo what `note_start` has noted."""

    def _limit_batch(self, entry: Entry, size: int) -> None:
        entry.max_batch_size, entry.is_suspect = size, size < UNLIMITED


def _try_to_update(update: Callable[[], None]) -> bool:
    """A claim that cannot be updated expires. That can repeat a message, but cannot lose one."""
    try:
        update()
    except Exception as error:
        log = logging.getLogger("routed")
        log.warning("An idempotency key could not be updated (%s), so a duplicate may run.", type(error).__name__)
        return False
    return True


def batch_size_after(count: int, shared_failures: int) -> int:
    """Return the batch size after `shared_failures`. It is a tenth each time, so the bad record is soon alone."""
    if shared_failures == 0:
        return UNLIMITED
    return max(int(count // 10 ** min(shared_failures, 9)), 1)


def in_batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    """Split entries, in their order, into batches that are no larger than any of their entries allows."""
    batch: list[Entry] = []
    limit = UNLIMITED
    for entry in entries:
        if entry.max_batch_size < limit:
            limit = entry.max_batch_size
        if len(batch) >= limit:
            yield batch
            batch, limit = [], entry.max_batch_size
        batch.append(entry)
    if batch:
        yield batch
