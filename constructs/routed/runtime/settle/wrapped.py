"""Runs polled records inside the `wrap` decorators, so that no decorator can lose one.

The decorators get a Lambda event with copies of the records. They may change a record, but the order, the results and
the dead letters all go by the records as they were delivered. No record counts as finished until the decorators have
returned. If they raise, or do not pass a record on, that is a failure of the batch, like an error in a `Batch` handler.
"""

import pickle
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from routed.registry.errors import DispatchError
from routed.runtime.claims import OpenClaims
from routed.runtime.decorators import DecoratedCall, Decorators
from routed.runtime.errors import FATAL
from routed.runtime.failures import Redactor, own_failure, shared_failures
from routed.runtime.provider import Failure
from routed.runtime.record import Record
from routed.runtime.route.router import Router
from routed.runtime.settle.settlement import Settlement, Tracker, in_batches

RunOnLanes = Callable[[Sequence[Record], Tracker], None]


def run_wrapped(
    decorators: Decorators, router: Router, records: Sequence[Record], settlement: Settlement, run: RunOnLanes
) -> None:
    """Call the decorators once for each batch. Records on their first delivery make one batch."""
    lane = settlement.invocation.lanes[0]
    for planned in in_batches(records, settlement):
        batch = [record for record in planned if not settlement.is_held(record)]
        if not batch:
            continue
        if not lane.may_start():
            return
        lane.restart_timing()  # The first record inside the decorators needs no second check.
        if len(batch) == 1 and not settlement.start(batch[0]):
            continue
        wrapped = _WrappedBatch(router, batch, settlement, run)
        wrapped.call_through(decorators)
        if not wrapped.is_complete():  # Later batches must not overtake the records that did not run.
            return


class _WrappedBatch:
    """One call of the decorators. For the lanes inside it, it stands in for the settlement (see `Tracker`)."""

    def __init__(self, router: Router, batch: list[Record], settlement: Settlement, run: RunOnLanes) -> None:
        self._router = router
        self._batch = batch
        self._settlement = settlement
        self._invocation = settlement.invocation
        self._run = run
        self._passed_on: set[Record] = set()
        self._ended: set[Record] = set()
        """The records that have finished or failed."""
        self._claims = OpenClaims()
        self._call = DecoratedCall(self._inner_handler, self._invocation.context)
        self._is_abandoned = False
        """Whether the decorators have left a handler running on a thread. Nothing that it reports counts."""
        self.ordered = settlement.ordered

    def call_through(self, decorators: Decorators) -> None:
        lane, context = self._invocation.lanes[0], self._invocation.context
        # A pickle is the quickest deep copy that the standard library has.
        event = {"Records": pickle.loads(pickle.dumps([record.lambda_form() for record in self._batch]))}
        lane.records = self._batch
        self._invocation.open_claims = self._claims
        try:
            with self._claims.ended_with_block():
                decorators.run(self._call, event)
        except FATAL:
            raise
        except BaseException as error:
            self._is_abandoned = self._call.is_running
            self._fail([record for record in self._batch if record not in self._ended] + self._take_finished(), error)
        else:
            for record in self._take_finished():
                self._settlement.finished(record)
            if skipped := [record for record in self._batch if record not in self._passed_on]:
                self._fail(skipped, DispatchError("a decorator given to wrap did not pass the message to the handler"))
        finally:
            lane.records = ()
            self._invocation.context = context

    def is_complete(self) -> bool:
        if self._is_abandoned:
            return False
        return all(record in self._ended or self._settlement.is_held(record) for record in self._batch)

    def _inner_handler(self, event: Any, context: Any) -> dict[str, Any]:
        """Run the records that the innermost decorator passes on, and return a report of the usual form."""
        lane = self._invocation.lanes[0]
        passed_on = self._match_to_delivered(event["Records"])
        self._passed_on |= passed_on
        # A decorator that passes a finished record on again may have undone its work, so it runs again.
        earlier = self._settlement.unconfirmed
        self._ended -= passed_on.intersection(earlier)
        self._settlement.unconfirmed = [record for record in earlier if record not in passed_on]
        self._claims.release([record.id for record in passed_on])
        self._invocation.context = context
        lane.records = ()
        self._run(self._runnable(passed_on), self)
        lane.records = self._batch
        finished = set(self._settlement.unconfirmed)
        unfinished = [record for record in self._batch if record in passed_on and record not in finished]
        return {"batchItemFailures": [{"itemIdentifier": record.id} for record in unfinished]}

    def _match_to_delivered(self, raw_records: Sequence[Any]) -> set[Record]:
        """Return the delivered records that are in a decorator's event, and give each its replacement."""
        unmatched: dict[Hashable, list[Record]] = {}
        for record in reversed(self._batch):  # A queue may deliver one message twice in a batch.
            unmatched.setdefault((record.id, record.part), []).append(record)
        matched = set()
        for raw in raw_records:
            replacement = self._batch[0].from_lambda_form(raw)
            candidates = unmatched.get((replacement.id, replacement.part))
            if not candidates:
                raise DispatchError("a decorator given to wrap added a record to the event, or changed a record's id")
            record = candidates.pop()
            record.replacement = replacement
            matched.add(record)
        return matched

    def _runnable(self, passed_on: set[Record]) -> list[Record]:
        """Return the records to run, in their delivered order. One whose predecessor is missing must wait for it."""
        runnable, waiting_groups = [], set()
        for record in self._batch:
            if record in self._ended:
                continue
            if record not in passed_on:
                waiting_groups.add(self.group_of(record))
            elif not waiting_groups or self.group_of(record) not in waiting_groups:
                runnable.append(record)
        return runnable

    def _take_finished(self) -> list[Record]:
        finished, self._settlement.unconfirmed = self._settlement.unconfirmed, []
        return finished

    def _fail(self, records: list[Record], error: BaseException) -> None:
        """Log a decorator's error, and report it for the first of these records in each group. That holds the rest."""
        versions = [version for record in self._batch for version in (record, record.replacement) if version]
        redactor = Redactor(map(self._router.read, versions), [version.lambda_form() for version in versions])
        affected = set(records)
        # If all records have failed already, the error is still logged, for the first of them.
        in_order = [record for record in self._batch if record in affected] or self._batch[:1]
        if len(self._batch) > 1:
            failures = shared_failures(self._invocation, dict.fromkeys(in_order), error, redactor)
        else:
            failures = [own_failure(self._invocation, in_order[0], None, error, redactor)]
        failed_groups = set()
        for failure in failures:
            if failure.record in affected and self.group_of(failure.record) not in failed_groups:
                failed_groups.add(self.group_of(failure.record))
                self._ended.add(failure.record)
                self._settlement.failed(failure)

    def group_of(self, record: Record) -> Hashable:
        return self._settlement.group_of(record)

    def max_batch_size(self, record: Record) -> int:
        return self._settlement.max_batch_size(record)

    def is_held(self, record: Record) -> bool:
        return self._is_abandoned or self._settlement.is_held(record)

    def start(self, record: Record) -> bool:
        """A record that is alone was started before the decorators, since they too could end the process."""
        return not self.is_held(record)

    def finished(self, record: Record) -> None:
        if not self._is_abandoned:
            self._ended.add(record)
            self._settlement.unconfirmed.append(record)

    def failed(self, failure: Failure) -> None:
        if not self._is_abandoned:
            self._ended.add(failure.record)
            self._settlement.failed(failure)
