"""Runs polled records inside the `wrap` decorators, so that no decorator can lose one.

The decorators get a Lambda event with copies of the records. They may change a record, but the order, the results and
the dead letters all go by the records as they were delivered. Their call is a gate of every record in it. If they
raise, or do not pass a record on, that is a failure of the batch, like an error in a `Batch` handler.
"""

import pickle
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

from routed.registry.errors import DispatchError
from routed.runtime.decorators import Decorators
from routed.runtime.errors import FATAL
from routed.runtime.failures import Redactor, own_failure, shared_failures
from routed.runtime.grouping import grouped
from routed.runtime.invocation import Invocation
from routed.runtime.ledger import HANDLED, WAITING, Entry, Ledger, in_batches
from routed.runtime.route.router import Router
from routed.runtime.settle.attempt import prepare_for_suspect

RunOnLanes = Callable[[Router, Invocation, Sequence[Entry]], None]


def run_wrapped(
    decorators: Decorators, router: Router, invocation: Invocation, entries: Sequence[Entry], run: RunOnLanes
) -> None:
    """Call the decorators once for each batch. Records on their first delivery make one batch."""
    lane = invocation.lanes[0]
    for planned in _batches(router, invocation.ledger, entries):
        batch = [entry for entry in planned if entry.is_undecided]
        if not batch:
            continue
        if invocation.ledger.is_stopped or not lane.try_to_start():
            return
        lane.start_as_first()  # The first record inside the decorators needs no second check.
        if len(batch) == 1 and batch[0].is_suspect:
            prepare_for_suspect(lane, batch[0])
        if batch[0].is_undecided:
            _WrappedBatch(router, invocation, batch, run).call_through(decorators)
        if any(entry.state == WAITING and not entry.is_held for entry in batch):
            return  # Time is out, and later batches must not overtake the records that did not run.


def _batches(router: Router, ledger: Ledger, entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    """An idempotent record must be final before the next of its group runs, so those two cannot share a call."""
    is_idempotent = any(route.registered.idempotent for route in router.routes)
    for batch in in_batches(entries):
        if ledger.is_ordered and is_idempotent:
            for one_of_each_group in zip_longest(*grouped(batch, ledger.group_of).values()):
                yield [entry for entry in one_of_each_group if entry is not None]
        else:
            yield batch


class _WrappedBatch:
    """One call of the decorators."""

    def __init__(self, router: Router, invocation: Invocation, batch: list[Entry], run: RunOnLanes) -> None:
        self._router = router
        self._invocation = invocation
        self._ledger = invocation.ledger
        self._lane = invocation.lanes[0]
        self._batch = batch
        self._run = run
        self._passed_on: set[Entry] = set()

    def call_through(self, decorators: Decorators) -> None:
        ledger, context = self._ledger, self._invocation.context
        # A pickle is the quickest deep copy that the standard library has.
        event = {"Records": pickle.loads(pickle.dumps([entry.record.lambda_form() for entry in self._batch]))}
        call = decorators.new_call(self._inner_handler, context)
        self._lane.entries = self._batch
        ledger.add_gate(self._batch, self)
        try:
            call.run(event)
        except FATAL:
            raise
        except BaseException as error:
            if call.is_running:  # They have left a handler running on a thread, so no other may start.
                ledger.is_stopped = True
            ledger.release_claims(*self._batch)
            self._fail(self._batch, error)
        else:
            ledger.pass_gate(self._batch, self)
            if skipped := [entry for entry in self._batch if entry not in self._passed_on]:
                self._fail(skipped, DispatchError("a decorator given to wrap did not pass the message to the handler"))
        finally:
            self._lane.entries = ()
            self._invocation.context = context

    def _inner_handler(self, event: Any, context: Any) -> dict[str, Any]:
        """Run the records that the innermost decorator passes on, and return a report of the usual form."""
        passed_on = self._match_to_delivered(event["Records"])
        self._passed_on |= passed_on
        # A decorator that passes a handled record on again may have undone its work, so it runs again.
        again = [entry for entry in passed_on if entry.state == HANDLED]
        self._ledger.release_claims(*passed_on)
        self._ledger.run_again(again)
        self._ledger.add_gate(again, self)
        self._invocation.context = context
        self._lane.entries = ()
        self._run(self._router, self._invocation, self._runnable(passed_on))
        self._lane.entries = self._batch
        unfinished = [entry for entry in self._batch if entry in passed_on and entry.state != HANDLED]
        return {"batchItemFailures": [{"itemIdentifier": entry.record.id} for entry in unfinished]}

    def _match_to_delivered(self, raw_records: Sequence[Any]) -> set[Entry]:
        """Return the delivered records that are in a decorator's event, and give each its replacement."""
        unmatched: dict[Hashable, list[Entry]] = {}
        for entry in reversed(self._batch):  # A queue may deliver one message twice in a batch.
            unmatched.setdefault((entry.record.id, entry.record.part), []).append(entry)
        matched = set()
        for raw in raw_records:
            replacement = self._batch[0].record.from_lambda_form(raw)
            candidates = unmatched.get((replacement.id, replacement.part))
            if not candidates:
                raise DispatchError("a decorator given to wrap added a record to the event, or changed a record's id")
            entry = candidates.pop()
            entry.record.replacement = replacement
            matched.add(entry)
        return matched

    def _runnable(self, passed_on: set[Entry]) -> list[Entry]:
        """Return the records to run, in their delivered order. One whose predecessor is missing must wait for it."""
        runnable, waiting_groups = [], set()
        for entry in self._batch:
            if entry.state != WAITING:
                continue
            if entry not in passed_on:
                waiting_groups.add(self._ledger.group_of(entry))
            elif self._ledger.group_of(entry) not in waiting_groups:
                runnable.append(entry)
        return runnable

    def _fail(self, entries: list[Entry], error: BaseException) -> None:
        records = [entry.record for entry in self._batch]
        versions = [version for record in records for version in (record, record.replacement) if version]
        redactor = Redactor(map(self._router.read, versions), [version.lambda_form() for version in versions])
        # If all records have failed already, the error is still logged, for the first of them.
        affected = [entry for entry in entries if entry.is_undecided] or entries[:1]
        if len(self._batch) > 1:
            keys = dict.fromkeys(entry.record for entry in affected)
            failures = shared_failures(self._invocation, keys, error, redactor)
        else:
            failures = [own_failure(self._invocation, affected[0].record, None, error, redactor)]
        for entry, failure in zip(affected, failures, strict=True):
            self._ledger.fail(entry, failure)
