"""Runs records whose outcomes depend on each other, because they share a `Batch` call or a shared service.

A shared service is a generator with the scope "invocation", such as one transaction for many messages. No record that
used it is reported as finished before it has ended.

If several records fail together, none is known to be the cause. Such a shared failure dead-letters none of them. They
are delivered again in smaller batches, until the bad one is alone.
"""

from collections.abc import Iterable

from routed.registry.delivery import Deferred
from routed.runtime.errors import FATAL
from routed.runtime.failures import Redactor, shared_failures
from routed.runtime.grouping import grouped
from routed.runtime.invocation import Lane
from routed.runtime.provider import Failure
from routed.runtime.record import Record
from routed.runtime.route.router import Router
from routed.runtime.settle.attempt import failure_of
from routed.runtime.settle.batches import plan_calls, run_call
from routed.runtime.settle.decisions import UNLIMITED, narrowed
from routed.runtime.settle.pending import Pending
from routed.runtime.settle.settlement import Tracker, in_batches
from routed.runtime.steps import run_here


def run_together(router: Router, lane: Lane, records: Iterable[Record], tracker: Tracker) -> None:
    try:
        for batch in in_batches(records, tracker):
            _BatchRun(router, lane, tracker, batch).run()
    except FATAL as ending:  # A process that ends loses its connections, so its transactions roll back too.
        for scope in lane.shared_scopes:
            run_here(scope.close(ending))
        raise


class _BatchRun:
    """Runs one batch: some records that are allowed to fail together."""

    def __init__(self, router: Router, lane: Lane, tracker: Tracker, batch: list[Record]) -> None:
        self._router = router
        self._lane = lane
        self._tracker = tracker
        self._batch = batch
        self._unreported: list[Pending] = []
        """The records whose turn is over, in their order. They wait here until the shared services have ended."""
        self._batch_redactor: Redactor | None = None
        """The error of a `Batch` handler can quote any item that it has seen, even in an earlier call."""

    def run(self) -> None:
        # A `Batch` handler needs all its payloads first. Otherwise each record is validated just before it runs.
        portions = [self._batch] if self._router.takes_batches else [[record] for record in self._batch]
        for portion in portions:
            records = [record for record in portion if not self._tracker.is_held(record)]
            if not records or not self._may_start(len(records)):
                continue
            self._lane.records = records
            if len(self._batch) == 1 and not self._tracker.start(records[0]):
                continue
            validated = [Pending(self._router, self._lane, record) for record in records]
            if self._router.takes_batches:
                self._batch_redactor = _redactor_for(validated)
            self._run_calls(validated, rollbacks=0)
        self._end_services_and_report()

    def _run_calls(self, validated: list[Pending], rollbacks: int) -> None:
        """Make the handler calls for some records. The caller has checked that there is time for the first call."""
        # After one rollback, the other items run again in one call. After more, they run in ever smaller calls.
        # Otherwise a batch with many bad items would be run once for each of them.
        max_size = narrowed(len(validated), rollbacks - 1) if rollbacks > 1 else UNLIMITED
        if pacer := self._lane.invocation.pacer:
            longest_array = max(len(pending.messages) or 1 for pending in validated)
            max_size = min(max_size, max(pacer.max_call_size // longest_array, 1))
        for index, planned in enumerate(plan_calls(validated, self._tracker.ordered, max_size)):
            if index > 0 and not self._may_start(len(planned)):
                return
            self._run_call([pending for pending in planned if not self._tracker.is_held(pending.record)], rollbacks)

    def _run_call(self, members: list[Pending], rollbacks: int) -> None:
        runnable = [pending for pending in members if pending.can_run]
        later_sends = self._lane.invocation.later_sends
        if later_sends and later_sends.outbox and runnable and not runnable[0].uses_shared_service:
            # What this call publishes gets a transaction of its own, which must come after the one that is open.
            self._end_services_and_report()
            runnable = [pending for pending in runnable if not self._tracker.is_held(pending.record)]
        self._lane.records = [pending.record for pending in runnable]
        result = run_call(self._lane, runnable)
        if result.must_run_again:
            self._end_services_and_report()
            if self._may_start(len(runnable)):
                self._run_calls(members, rollbacks + 1)
                return
            for pending in runnable:
                pending.defer()

        # Outcomes keep waiting only while a shared service is open and nothing has failed.
        self._unreported += members
        has_failed = any(pending.error is not None for pending in members)
        was_rolled_back = any(scope.error is not None for scope in self._lane.shared_scopes)
        if has_failed or was_rolled_back or not self._has_open_services():
            must_roll_back = any(pending.uses_shared_service for pending in runnable)
            self._end_services_and_report(result.error if must_roll_back else None)

    def _has_open_services(self) -> bool:
        return any(scope.finalizers for scope in self._lane.shared_scopes)

    def _may_start(self, messages: int) -> bool:
        """Open services need time to commit, so as much time as the margin is kept for that."""
        margin_ms = self._lane.invocation.deadline.margin_ms
        return self._lane.may_start(margin_ms if self._has_open_services() else 0, messages)

    def _end_services_and_report(self, error: BaseException | None = None) -> None:
        """End the shared services, with `error` thrown into them if there is one. After that the outcomes are final."""
        lane = self._lane
        ended, self._unreported = self._unreported, []
        scopes, lane.shared_scopes = lane.shared_scopes, []
        lane.records = [pending.record for pending in ended]
        for scope in scopes:
            run_here(scope.close(error))
            if scope.error is not None:  # The work of all its users is undone.
                for pending in ended:
                    if pending.record in scope.users:
                        pending.fail(scope.error, is_shared=len(self._batch) > 1)
        lane.records = ()
        self._report(ended)

    def _report(self, ended: list[Pending]) -> None:
        redactor = self._batch_redactor or _redactor_for(ended)
        shared = self._log_shared_failures(ended, redactor)
        for pending in ended:
            if self._tracker.is_held(pending.record):
                continue
            self._lane.message = pending.message
            if pending.error is None:
                self._tracker.finished(pending.record)
            elif pending.is_shared:
                self._tracker.failed(shared[pending.record])
            else:
                self._tracker.failed(failure_of(self._router, self._lane, pending.record, pending.error, redactor))

    def _log_shared_failures(self, ended: list[Pending], redactor: Redactor) -> dict[Record, Failure]:
        """Log each shared error once, and return the failure of each record that it affects."""
        failures = []
        sharing = [pending for pending in ended if pending.is_shared]
        for affected in grouped(sharing, lambda pending: id(pending.error)).values():
            error = affected[0].error
            assert error is not None
            if isinstance(error, Deferred):  # Nothing has gone wrong for these.
                failures += [Failure(pending.record, None, error, str(error), shared=True) for pending in affected]
            else:
                keys = {pending.record: pending.key for pending in affected}
                failures += shared_failures(self._lane.invocation, keys, error, redactor)
        return {failure.record: failure for failure in failures}


def _redactor_for(members: list[Pending]) -> Redactor:
    """An error can quote any of these records, as when one row conflicts with another."""
    return Redactor(message for pending in members for message in pending.all_messages())
