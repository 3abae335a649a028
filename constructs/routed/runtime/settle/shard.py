"""Settles the records of a shard: it runs them in order, up to the first that is neither finished nor stored.

Lambda retries a shard for ever and at its own pace, and does not say which attempt this is. So the runtime counts a
record's failures in its notes, waits between them, and dead-letters the record itself.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

from routed.registry.source import Batched
from routed.runtime.failures import Redactor, own_failure
from routed.runtime.invocation import Invocation, Lane
from routed.runtime.logs import log, log_shortened_wait
from routed.runtime.provider import Failure, ShardInbox
from routed.runtime.record import Record
from routed.runtime.settle.decisions import (
    KILLED,
    TIMED_OUT,
    UNLIMITED,
    Decision,
    Interrupted,
    as_final,
    decide_on_shard,
    narrowed,
    requested_delay,
)
from routed.runtime.settle.settlement import Settlement
from routed.runtime.settle.shard_history import ShardHistory


class ShardSettlement(Settlement):
    def __init__(self, invocation: Invocation, records: Sequence[Record], inbox: ShardInbox) -> None:
        super().__init__(invocation, records)
        self._inbox = inbox
        self._history = ShardHistory(cast(Batched, invocation.source), inbox, records)
        self._shared_failures = 0
        """The most that any record so far has had. The records after it get the same smaller batches."""
        self._round_began = 0.0
        self._checkpoint = 0
        """The index of the first record that is not known to be settled."""
        self._decisions: dict[Record, Decision] = {}

    def settle(self, run: Callable[[Sequence[Record]], None]) -> None:
        """Run the records in rounds. A round ends at a failure, and the next one starts with the failed record."""
        self.invocation.settlement = self
        self._finished.update(self._parts_done_before())
        waiting = self.unsettled() if self._finished else self.records
        while True:
            self._round_began = self._inbox.now()
            run(waiting)
            waiting = self.unsettled()
            if not waiting or waiting[0] not in self.failures or not self._wait_for_retry(waiting[0]):
                break
            self._finished.difference_update(waiting)
            self.failures.clear()
            self._held_groups.clear()
            self._is_stopped = False
        self.invocation.settlement = None
        if waiting and waiting[0].part:
            self._update(waiting[0])  # Every update notes how many parts of the aggregate are done.
        self._history.end(waiting)
        if waiting and waiting[0] not in self.failures:
            log.warning("Time is nearly out: %d records were not started, and will be delivered again.", len(waiting))

    def max_batch_size(self, record: Record) -> int:
        """Records are asked about in their order. The shared failures of one also narrow the batches after it."""
        if not self._history.has_notes:
            return UNLIMITED
        note = self._history.note(record)
        self._shared_failures = max(self._shared_failures, note.shared_failures)
        if self._history.may_have_crashed or note.failures or note.interrupted:
            return 1
        return narrowed(len(self.records), self._shared_failures)

    def start(self, record: Record) -> bool:
        if self.is_held(record):
            return False
        if not self._history.has_notes:
            return True
        note = self._history.note(record)
        if note.interrupted:  # Its previous attempt never returned. That failure is counted now.
            self.failed(own_failure(self.invocation, record, None, Interrupted(note.interrupted), Redactor([])))
            return False
        if self._history.may_have_crashed or note.failures:
            self._update(record, interrupted=KILLED, was_past_retry_for=self._was_past_retry_for(record))
            self._history.share_before_attempt(record)
        return True

    def finished(self, record: Record) -> None:
        self._finished.add(record)
        if self._history.has_notes and self._history.note(record).interrupted:
            self._update(record, interrupted=None)
            if record is not self.records[-1]:  # Otherwise the next record's crash would be taken for this one's.
                self._history.share()

    def failed(self, failure: Failure) -> None:
        record, note = failure.record, self._history.note(failure.record)
        is_attempt = not failure.shared and not failure.is_deferral
        attempts = note.failures + 1 if is_attempt else note.failures
        if note.first_failed_at is None and not failure.is_deferral and not failure.permanent:
            self._update(record, first_failed_at=self._inbox.now())
        if isinstance(failure.error, Interrupted):
            was_past_retry_for = note.was_past_retry_for
        else:
            was_past_retry_for = self._was_past_retry_for(record)
        progress = self._history.progress(record, attempts, was_past_retry_for)
        decision = self._decisions[record] = decide_on_shard(failure, progress, self._history.policy)

        if decision.dead_letter and self._inbox.dead_letter([as_final(failure, attempts, self._inbox.now())]):
            self._stored.add(record)
            self.invocation.dead_letter_count += 1
            self._round_began = self._inbox.now()
            if not failure.permanent:
                self._history.note_exhausted(record)
            if note.interrupted:
                self._update(record, interrupted=None)
                self._history.share()
            return
        if failure.shared:
            self._update(record, shared_failures=self._shared_failures + 1, interrupted=None)
        else:
            self._update(record, failures=attempts, interrupted=None)
        super().failed(failure)

    def time_out(self, lanes: Sequence[Lane]) -> None:
        """Only the function's response can move the checkpoint. So leave a note, which the next invocation counts."""
        [lane] = lanes
        records = lane.records
        if len(records) > 1:
            self._update(records[0], shared_failures=self._shared_failures + 1)
        elif records:
            interrupted = TIMED_OUT if lane.started_early() else None
            self._update(records[0], interrupted=interrupted, was_past_retry_for=self._was_past_retry_for(records[0]))
        self._history.share()

    def release_early(self) -> None:
        """A shard has only one reader, so there is nobody to release its records to."""

    def _wait_for_retry(self, record: Record) -> bool:
        """Wait as much of a failed record's delay as there is time for. Return whether to retry it here."""
        decision, deadline = self._decisions[record], self.invocation.deadline
        lane = self.invocation.lanes[0]
        lane.time_last_attempt()
        seconds_to_spare = deadline.seconds_to_spare()
        seconds = max(min(decision.delay, seconds_to_spare), 0)
        if seconds < (requested := requested_delay(self.failures[record]) or 0):
            log_shortened_wait(record, requested, seconds, "a shard waits only within the function's timeout")
        if decision.delay:
            self._inbox.pause(seconds)
        lane.restart_timing()
        return decision.retry_in_place and decision.delay < seconds_to_spare and deadline.seconds_to_spare() > 0

    def _parts_done_before(self) -> Sequence[Record]:
        """Lambda can only deliver a whole aggregate again. Return the first one's parts that are done."""
        first = self.records[0]
        parts_done = self._inbox.notes.get(first.id).parts_done
        if parts_done < len(self.records) and self.records[parts_done].id == first.id:
            return self.records[:parts_done]
        return ()

    def _was_past_retry_for(self, record: Record) -> bool:
        seconds_since_round_began = self._inbox.now() - self._round_began
        return self._history.policy.is_past_retry_for(self._history.seconds_waited(record) - seconds_since_round_began)

    def _update(self, record: Record, **changes: Any) -> None:
        self._history.update(record, **changes, parts_done=self._count_parts_done(record))

    def _count_parts_done(self, record: Record) -> int:
        """Parts before this one may have run and still not be settled, because their transaction is open."""
        while self._checkpoint < len(self.records) - 1 and self._is_done(self.records[self._checkpoint]):
            self._checkpoint += 1
        first_waiting = self.records[self._checkpoint]
        return (first_waiting.part or 0) if first_waiting.id == record.id else 0

    def _is_done(self, record: Record) -> bool:
        return record in self._finished or record in self._stored
