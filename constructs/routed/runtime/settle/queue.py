"""Settles the records of a queue, each of which can be acknowledged, retried or dead-lettered by itself."""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property

from routed.runtime.failures import Redactor, own_failure, shared_failures
from routed.runtime.invocation import Invocation, Lane
from routed.runtime.logs import log, log_shortened_wait
from routed.runtime.provider import Failure, QueueInbox, Redelivery
from routed.runtime.record import Record
from routed.runtime.settle.decisions import (
    HAND_BACK_SECONDS,
    KILLED,
    TIMED_OUT,
    UNLIMITED,
    Decision,
    Interrupted,
    as_final,
    decide_on_queue,
    is_last_delivery,
    max_batch_size_on_queue,
    requested_delay,
)
from routed.runtime.settle.history import QueueHistory
from routed.runtime.settle.settlement import Settlement


class QueueSettlement(Settlement):
    """A batch in which every record is on its first delivery and succeeds costs no call and no note."""

    def __init__(self, invocation: Invocation, records: Sequence[Record], inbox: QueueInbox) -> None:
        super().__init__(invocation, records)
        self._inbox = inbox
        self._redelivered = {record for record in records if record.deliveries > 1}
        self._must_run_alone: set[Record] = set()
        self._released: set[Record] = set()
        """The records that `release_early` has handed back."""
        self._closing = threading.Lock()
        """Only one thread may settle the remaining records: the invocation's, or the watchdog's. It keeps this lock."""

    def settle(self, run: Callable[[Sequence[Record]], None]) -> None:
        self.invocation.settlement = self
        records = self.records
        if self._redelivered:
            records = self._history.most_delivered_first()
            if not all(self._history.note(record).ran_alone for record in self._redelivered):
                self.max_lanes = 1  # Several were running when a process ended. One at a time shows which it was.
            self._history.prepare_for_a_crash()
        run(records)
        if self.failures and not self.ordered:
            self._retry_in_place_if_last_delivery(run)
        self.invocation.settlement = None
        if self.unsettled() and self._closing.acquire(blocking=False):
            self._settle_the_rest(must_acknowledge=False)
        if self._redelivered or self._stored or self.failures:
            for record in self._redelivered.union(self._stored).difference(self.unsettled()):
                self._inbox.notes.forget(record.id)
            self._history.share_notes()

    def max_batch_size(self, record: Record) -> int:
        if record in self._must_run_alone:
            return 1
        if record not in self._redelivered:
            return UNLIMITED
        was_interrupted = self._history.note(record).interrupted is not None
        return max_batch_size_on_queue(len(self.records), record.deliveries, was_interrupted, self._history.policy)

    def start(self, record: Record) -> bool:
        if self.is_held(record):
            return False
        if record not in self._redelivered:
            return True
        if self._history.begin_attempt(record, alone=self.max_lanes == 1 and self.invocation.is_alone):
            return True
        self.failed(own_failure(self.invocation, record, None, Interrupted(KILLED), Redactor([])))
        return False

    def finished(self, record: Record) -> None:
        self._finished.add(record)
        if record in self._redelivered:
            self._history.end_attempt(record, counts=False)

    def failed(self, failure: Failure) -> None:
        if not self._closing.locked():
            self._add_failure(failure)

    def time_out(self, lanes: Sequence[Lane]) -> None:
        """Fail the records that are running, and settle all the others before Lambda stops the function."""
        if not self._closing.acquire(blocking=False):
            return
        self._is_stopped = True
        for lane in lanes:
            for failure in self._timed_out(lane):
                self._add_failure(failure)
        self._settle_the_rest(must_acknowledge=True)
        self._history.share_notes(settled=set(self.records).difference(self.unsettled()))

    def release_early(self) -> None:
        """Acknowledge the finished records, and hand back those that have not started. Failed ones wait for the end."""
        # A record moves through these places in this order, so one that moves on meanwhile is still seen.
        started = {record for lane in self.invocation.lanes for record in lane.records}
        if courier := self.invocation.courier:
            started.update(list(courier.unconfirmed))
        started.update(list(self.unconfirmed), [failure.record for failure in list(self.invocation.failures)])
        unsettled = self.unsettled()
        self._acknowledge_all_except(unsettled)
        if not self.ordered and not self.runs_together:
            unstarted = [record for record in unsettled if record not in started and record not in self._released]
            self._released.update(unstarted)
            self._inbox.retry([Redelivery(record, 0, has_run=False) for record in unstarted])

    @cached_property
    def _history(self) -> QueueHistory:
        return QueueHistory(self.invocation, self._inbox, self.records, self.group_of, self.ordered)

    def _decide(self, failure: Failure) -> Decision:
        return decide_on_queue(failure, self._history.progress(failure.record), self._history.policy)

    def _delay_of(self, failure: Failure) -> float:
        delay, requested = self._decide(failure).delay, requested_delay(failure)
        if requested is not None and delay < requested:
            log_shortened_wait(failure.record, requested, delay, "it must not come near its expiry")
        return delay

    def _add_failure(self, failure: Failure) -> None:
        self._history.end_attempt(failure.record, counts=not failure.is_deferral)
        if not failure.is_deferral and not failure.permanent:
            self._history.note_failure(failure.record)
        # A FIFO group goes on once its failed record is a dead letter. Other dead letters are stored together, later.
        if self.ordered:
            self._dead_letter_if_final([failure])
        if failure.record not in self._stored:
            super().failed(failure)
        elif (
            failure.record in self._redelivered
        ):  # The next record may end the process. This one must not be stored twice.
            self._acknowledge_all_except(self.unsettled())

    def _timed_out(self, lane: Lane) -> list[Failure]:
        records, error = lane.records, Interrupted(TIMED_OUT)
        key = message.key if (message := lane.message) else None
        if len(records) > 1:
            return shared_failures(self.invocation, dict.fromkeys(records, key), error, Redactor([]))
        if records and lane.started_early():
            return [own_failure(self.invocation, records[0], key, error, Redactor([]))]
        for record in records:
            self._history.end_attempt(record, counts=False)
        return []

    def _retry_in_place_if_last_delivery(self, run: Callable[[Sequence[Record]], None]) -> None:
        """Records that failed together must get to run alone. If the queue will not deliver them again, that is now."""
        records = [
            record
            for record, failure in self.failures.items()
            if failure.shared and is_last_delivery(record.deliveries, self._history.policy)
        ]
        if records and not self._closing.locked():
            for record in records:
                del self.failures[record]
            self._must_run_alone.update(records)
            run(records)

    def _settle_the_rest(self, *, must_acknowledge: bool) -> None:
        """Store the dead letters, and set the time of each retry."""
        failures = dict(self.failures)
        if not self.ordered:
            self._dead_letter_if_final(failures.values())
        self._make_delivery_free(
            [
                record
                for record in self.unsettled()
                if record not in self._released and (record not in failures or failures[record].is_deferral)
            ]
        )
        unsettled = self.unsettled()
        if must_acknowledge:
            self._acknowledge_all_except(unsettled)
        # All records of a FIFO group get the delay of its first failure. Until each is back, it blocks the group.
        delays: dict[Hashable, float] = {}
        for record in unsettled:
            if record in failures and self.group_of(record) not in delays:
                delays[self.group_of(record)] = self._delay_of(failures[record])
        self._inbox.retry(
            [
                Redelivery(record, delays.get(self.group_of(record), HAND_BACK_SECONDS), has_run=record in failures)
                for record in unsettled
            ]
        )

    def _make_delivery_free(self, records: list[Record]) -> None:
        """See that this delivery costs no attempt for records that have not failed."""
        if not records:
            return
        log.warning(
            "%d messages will be delivered again: they were not reached, or wait behind a failed one of their group.",
            len(records),
        )
        for record in records:
            self._history.note_free_delivery(record)
        if not self.ordered:  # On a FIFO queue, a copy would lose its place in its group.
            policy = self._history.policy
            on_last_delivery = [record for record in records if is_last_delivery(record.deliveries, policy)]
            flows = {record: self.invocation.flow_of(record) for record in on_last_delivery}
            self._stored.update(self._inbox.send_copies(flows))

    def _dead_letter_if_final(self, failures: Iterable[Failure]) -> None:
        final = [
            as_final(failure, self._history.progress(failure.record).attempts, self._inbox.now())
            for failure in failures
            if self._decide(failure).dead_letter
        ]
        if final:
            stored = self._inbox.dead_letter(final)
            self._stored.update(failure.record for failure in stored)
            self.invocation.dead_letter_count += len(stored)
            for failure in stored:
                if not failure.permanent:
                    self._history.note_exhausted(failure.record)

    def _acknowledge_all_except(self, unsettled: list[Record]) -> None:
        excepted = set(unsettled)
        self._inbox.acknowledge([record for record in self.records if record not in excepted])
