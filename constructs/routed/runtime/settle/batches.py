"""Gathers records into the calls of `Batch` handlers, and reads the marks that a handler leaves on its batch."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from routed.registry.batch import Batch
from routed.registry.delivery import Reject
from routed.runtime.grouping import grouped
from routed.runtime.invocation import Lane
from routed.runtime.logs import log
from routed.runtime.message import LazyDelivery, Message
from routed.runtime.route.compiled import CompiledRoute, Routed
from routed.runtime.settle.attempt import attempt
from routed.runtime.settle.pending import Pending
from routed.runtime.steps import run_here


class CallResult(NamedTuple):
    error: BaseException | None
    """What the call raised."""
    must_run_again: bool = False
    """Whether a failed item rolled the call back, so that the other records must run again without it."""


def plan_calls(members: list[Pending], ordered: bool, max_size: int) -> list[list[Pending]]:
    """Return the records for each call, in the order of the calls. A record that is not for a batch has its own."""
    if len(members) == 1:
        return [members]
    if ordered:
        calls = _consecutive_runs(members)
    else:
        by_route = grouped(members, _batch_route)
        calls = [[pending] for pending in by_route.pop(None, [])] + list(by_route.values())
    return [call[start : start + max_size] for call in calls for start in range(0, len(call), max_size)]


def _consecutive_runs(members: list[Pending]) -> list[list[Pending]]:
    """Where order matters, a batch is a run of consecutive records for one route.

    A record that was rejected or dropped holds back no other, so it does not end a run. It only keeps its place.
    """
    calls: list[list[Pending]] = []
    run_route = None
    for pending in members:
        route = _batch_route(pending)
        only_keeps_place = isinstance(pending.error, Reject) or (pending.error is None and not pending.messages)
        if run_route is not None and (route is run_route or only_keeps_place):
            calls[-1].append(pending)
        else:
            calls.append([pending])
            run_route = route
    return calls


def _batch_route(pending: Pending) -> CompiledRoute | None:
    """Return the `Batch` route that takes all the messages of a record, if there is one."""
    if not pending.can_run:
        return None
    route = pending.messages[0][0]
    for other_route, _ in pending.messages:
        if other_route is not route:
            return None
    return route if route.takes_batch else None


def run_call(lane: Lane, members: list[Pending]) -> CallResult:
    """Run one entry of `plan_calls`, and give each record that fails its error.

    Several records go to one `Batch` handler. A single record may be an array whose elements have several handlers.
    """
    if not members:
        return CallResult(None)
    if len(members) > 1:
        return _call_with_several(lane, members)
    error = run_here(attempt(lane, _calls_for_one_record(members[0])))
    if error is not None:
        members[0].fail(error, at=lane.message)
    return CallResult(error)


def _calls_for_one_record(pending: Pending) -> Iterator[Routed]:
    """Yield the messages of one record, with neighbours for a `Batch` route joined. Any item's failure is its own."""
    for route, neighbours in groupby(pending.messages, key=itemgetter(0)):
        if not route.takes_batch:
            yield from neighbours
            continue
        message = _batch_message([item for _, item in neighbours])
        yield route, message
        batch: Batch[Any] = message.payload
        if batch.first_error is not None:
            raise batch.first_error
        if batch.unmarked():  # A smaller batch cannot help, because a record is never split.
            raise RuntimeError("the Batch handler left this message, or an element of its array, unmarked")


def _call_with_several(lane: Lane, members: list[Pending]) -> CallResult:
    route = members[0].messages[0][0]
    items = [item for pending in members for _, item in pending.messages]
    owners = [pending for pending in members for _ in pending.messages]
    message = _batch_message(items)
    error = run_here(attempt(lane, [(route, message)]))
    batch: Batch[Any] = message.payload

    if message.is_rolled_back:
        # Only the first failure counts. After it, a database may have refused every later item of the transaction.
        for index, item_error in batch.failures.items():
            if item_error is batch.first_error:
                owners[index].fail(item_error, at=items[index])
                return CallResult(error, must_run_again=True)
    if error is None and not message.is_handled:
        error = TypeError(
            "middleware skipped a Batch handler or swallowed its error, but it sees only the first message"
        )
    if error is not None:
        for pending in members:
            pending.fail(error, is_shared=True)
        return CallResult(error)

    for index, item_error in batch.failures.items():
        owners[index].fail(item_error, at=items[index])
    unmarked = batch.unmarked()
    for index in unmarked:
        owners[index].defer()
    if unmarked and batch.failures and not batch.has_done_marks:
        log.warning(
            "%s failed an item and marked none as done, so the other %d will be delivered again. "
            "If they were handled, call batch.done() before returning.",
            route.handler_name,
            len(unmarked),
        )
    return CallResult(None)


def _batch_message(items: list[Message]) -> Message:
    batch = Batch([item.payload for item in items], [LazyDelivery.of(item) for item in items])
    return Message.for_batch(items, batch)
