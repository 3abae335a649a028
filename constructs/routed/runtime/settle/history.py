"""Works out from a queue's delivery counts and the notes what has happened to each record so far.

A queue counts every delivery, also those on which a record was throttled, held behind another, handed back for lack of
time, or lost with the process. The notes count these "free" deliveries. A record's attempts are the other deliveries.

On a FIFO queue, each group's notes are shared between sandboxes. A group is read when one of its records fails or is
redelivered, so a healthy queue makes no call for that.
"""

from collections.abc import Callable, Container, Hashable, Sequence
from functools import cached_property
from hashlib import sha256
from math import inf
from typing import Any, cast

from routed.registry.source import Batched
from routed.runtime.grouping import grouped
from routed.runtime.invocation import Invocation
from routed.runtime.notes import Note
from routed.runtime.provider import QueueInbox, Redelivery
from routed.runtime.record import Record
from routed.runtime.settle.decisions import (
    HAND_BACK_SECONDS,
    KILLED,
    Policy,
    Progress,
    back_off,
    is_last_delivery,
    jitter,
)
from routed.runtime.settle.shared_notes import SharedNotes


class QueueHistory:
    def __init__(
        self,
        invocation: Invocation,
        inbox: QueueInbox,
        records: Sequence[Record],
        group_of: Callable[[Record], Hashable],
        ordered: bool,
    ) -> None:
        self._source = cast(Batched, invocation.source)
        self._deadline = invocation.deadline
        self._inbox = inbox
        self._records = records
        self._group_of = group_of
        self._groups = grouped(records, group_of)
        self._ordered = ordered
        self._shared = SharedNotes(inbox)

    @cached_property
    def policy(self) -> Policy:
        """Reading the queue's limit may cost a call, so it waits until it is needed."""
        retry_for = self._source.retry_seconds(self._ordered)
        limits = self._inbox.max_deliveries(), self._inbox.retention_seconds()
        return Policy(self._source.attempts, retry_for, self._ordered, *limits)

    def note(self, record: Record) -> Note:
        return self._inbox.notes.get(record.id)

    def progress(self, record: Record) -> Progress:
        waited = self._seconds_waited(record)
        was_past_retry_for = self.policy.is_past_retry_for(waited - self._deadline.seconds_spent())
        is_last_of_group = self._groups[self._group_of(record)][-1] is record
        to_half_retention = self.policy.seconds_to_half_retention(record.sent_at, self._inbox.now())
        return Progress(self._count_attempts(record), waited, was_past_retry_for, is_last_of_group, to_half_retention)

    def most_delivered_first(self) -> list[Record]:
        """Return the records in the order in which to run them, so that none is handed back again and again."""
        groups = sorted(self._groups.values(), key=lambda group: -group[0].deliveries)
        return [record for group in groups for record in group]

    def prepare_for_a_crash(self) -> None:
        """Do now, for a batch with redelivered records, what cannot be done if the process ends.

        Each redelivery is noted as free, and `end_attempt` takes that back for a record that fails. From the third
        delivery on, each group also gets a delay of its own, so that after a crash they return in different batches.
        """
        for group in self._groups.values():
            if any(record.deliveries > 1 for record in group):
                self._load_group_of(group[0])
        for record in self._records:
            if record.deliveries > 1:
                self._update(record, durable=True, free_deliveries=self._earlier_free_deliveries(record) + 1)
        if len(self._records) == 1 or all(group[0].deliveries < 3 for group in self._groups.values()):
            return
        after_this_invocation = self._deadline.milliseconds_left() / 1000 + HAND_BACK_SECONDS
        widest_spread = 60 + 3 * cast(float, self._source.batch_window)
        redeliveries = []
        for group in self._groups.values():
            first = group[0]
            delay = after_this_invocation + back_off(first.id, self._count_attempts(first) + 1)
            # A negative attempt number makes this jitter independent of the back-off's.
            delay += widest_spread * jitter(first.id, -first.deliveries)
            redeliveries += [Redelivery(record, delay, has_run=True) for record in group]
        self._inbox.retry_if_process_ends(redeliveries)

    def begin_attempt(self, record: Record, *, alone: bool) -> bool:
        """Note that a redelivered record is running, and return True.

        Return False instead if its previous attempt ended the process, or if it leads a FIFO group that has reached the
        backstop. The caller then reports a crash as its failure.
        """
        note, policy = self.note(record), self.policy
        is_past_retry_for = policy.is_past_retry_for(self._seconds_waited(record))
        has_crashed = note.interrupted is not None and note.ran_alone
        free_deliveries = note.free_deliveries - 1 if has_crashed else note.free_deliveries
        # If `retry_for` has ended since the crash, reporting the crash now would dead-letter the record. But the cause
        # may have been an outage that is over, so the record runs once more.
        crash_counts = has_crashed and note.was_past_retry_for == is_past_retry_for
        # If the notes are out of reach, the first record of a FIFO group is the one that has used up its deliveries.
        has_reached_backstop = policy.has_backstop and record.deliveries >= cast(int, policy.max_deliveries)
        if crash_counts or (self._ordered and self._is_first_of_group(record) and has_reached_backstop):
            self._update(record, free_deliveries=free_deliveries)
            return False
        self._update(
            record,
            durable=True,
            free_deliveries=free_deliveries,
            interrupted=KILLED,
            ran_alone=alone,
            was_past_retry_for=is_past_retry_for,
        )
        self.share_notes()
        return True

    def end_attempt(self, record: Record, *, counts: bool) -> None:
        """Note that a record has stopped running. If this delivery `counts` as an attempt, it is no longer free."""
        if record.deliveries > 1:
            free_deliveries = self.note(record).free_deliveries
            if counts:
                free_deliveries = max(free_deliveries - 1, 0)
            self._update(record, interrupted=None, ran_alone=True, free_deliveries=free_deliveries)

    def note_failure(self, record: Record) -> None:
        """Start the wait of a FIFO record, if this is its first failure."""
        if not self._ordered:
            return
        has_read_notes = self._load_group_of(record)
        if self.note(record).first_failed_at is not None:
            return
        self._update(record, durable=True, first_failed_at=self._inbox.now())
        # No earlier delivery has left a note, so all were throttled or handed back. If the store is out of reach, that
        # is unknown. It is assumed if attempts alone decide. Otherwise `retry_for` protects the record.
        is_assumed = self._inbox.note_store is not None and not self.policy.retry_for
        if has_read_notes or (is_assumed and not is_last_delivery(record.deliveries, self.policy)):
            self._update(record, free_deliveries=record.deliveries - 1)

    def note_exhausted(self, record: Record) -> None:
        if self._ordered:
            self._inbox.notes.update(_page_of(record), self._inbox.now(), exhausted_at=self._inbox.now())

    def share_notes(self, settled: Container[Record] = ()) -> None:
        """Store the notes of each FIFO group that has been read, if they have changed."""
        if self._ordered:
            for group in self._groups.values():
                page = _page_of(group[0])
                self._shared.save(page, [page, *(record.id for record in group if record not in settled)])

    def note_free_delivery(self, record: Record) -> None:
        """Note that a record has not failed on this delivery. `prepare_for_a_crash` has done that for a redelivery."""
        if record.deliveries == 1:
            self._update(record, durable=True, free_deliveries=1)

    def _load_group_of(self, record: Record) -> bool:
        return self._ordered and self._shared.load(_page_of(record))

    def _seconds_waited(self, record: Record) -> float:
        """A record that does not tell when it was delivered counts as having waited long enough."""
        now = self._inbox.now()
        if self._inbox.note_store is not None:
            trouble_began_at = self.note(record).first_failed_at or now
        elif record.first_delivered_at is not None:
            trouble_began_at = record.first_delivered_at
        else:
            return inf
        exhausted_at = self._inbox.notes.get(_page_of(record)).exhausted_at if self._ordered else None
        return now - self.policy.wait_began_at(record.sent_at, trouble_began_at, exhausted_at)

    def _count_attempts(self, record: Record) -> int:
        return max(record.deliveries - self.note(record).free_deliveries, 1)

    def _earlier_free_deliveries(self, record: Record) -> int:
        """A record that is behind another of its FIFO group has only waited so far, so all its deliveries were free."""
        return self.note(record).free_deliveries if self._is_first_of_group(record) else record.deliveries - 1

    def _is_first_of_group(self, record: Record) -> bool:
        return self._groups[self._group_of(record)][0] is record

    def _update(self, record: Record, **changes: Any) -> None:
        self._inbox.notes.update(record.id, self._inbox.now(), **changes)


def _page_of(record: Record) -> str:
    """Return the name of a FIFO group's page and of its own note. It is a hash, since a group id may be private."""
    return sha256(str(record.group).encode()).hexdigest()[:32]
