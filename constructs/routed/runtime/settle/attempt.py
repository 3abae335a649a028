"""Runs one attempt, and the plain loop in which each record has an attempt of its own."""

from collections.abc import Iterable, Iterator

from routed.registry.delivery import Deferred
from routed.runtime.body.keys import showable
from routed.runtime.errors import FATAL
from routed.runtime.failures import Redactor, own_failure, unwrap_group
from routed.runtime.invocation import Lane
from routed.runtime.message import Message
from routed.runtime.provider import Failure
from routed.runtime.record import Record
from routed.runtime.route.compiled import CompiledRoute, Routed
from routed.runtime.route.router import Router
from routed.runtime.settle.decisions import HAND_BACK_SECONDS
from routed.runtime.settle.settlement import Tracker
from routed.runtime.steps import Steps
from routed.runtime.timing import Pacer


class _NoTurnLeft(Deferred):
    """The record is handed back. Nothing has failed, so this is neither logged nor counted."""


def attempt(lane: Lane, messages: Iterable[Routed]) -> Steps[BaseException | None]:
    """Call the route of each message in turn. Return the error that stopped that, or None if all succeeded.

    Every handler is called from here. After an error, `lane.message` is the message that failed.
    """
    pacer, turn = lane.invocation.pacer, None
    try:
        for route, message in messages:
            if pacer is not None:
                turn = _wait_for_turn(pacer, lane, route, message, turn)
            lane.message, lane.handler_name = message, route.handler_name
            if route.is_async:
                (yield route.call(message, lane)).result()
            else:
                route.call(message, lane)
    except FATAL:
        raise
    except BaseException as error:
        return error
    finally:
        lane.handler_name = None
    return None


def _wait_for_turn(pacer: Pacer, lane: Lane, route: CompiledRoute, message: Message, turn: float | None) -> float:
    """Wait for `turn`, and return the next. An attempt's first call has none, and takes turns for all its calls."""
    count = len(message.payload) if route.takes_batch else 1
    is_first_call = turn is None
    if turn is None:
        turn = pacer.reserve(max(count, (message.whole or message).part_count), lane.invocation.deadline)
    if turn is None:
        raise _NoTurnLeft("this invocation has no time left for its turns", after=HAND_BACK_SECONDS)
    lane.wait_for_turn(pacer, turn, is_first_call=is_first_call)
    return turn + count * pacer.interval


def messages_in(router: Router, lane: Lane, record: Record) -> Iterator[Routed]:
    """Yield the valid messages of a record, and raise at the first that is not. Nothing is read until it is asked."""
    lane.message = None
    try:
        whole = lane.message = router.read(record.replacement or record)
        routed_messages = router.route(whole)
        if (pacer := lane.invocation.pacer) is not None:
            routed_messages = list(routed_messages)
            whole.part_count = len(routed_messages)
            if whole.part_count > 1:
                pacer.check_array(whole.part_count, lane.invocation.deadline)
        for routed in routed_messages:
            yield routed
            lane.message = whole  # The next part may be invalid, and the previous part is not to blame for that.
    except Exception as error:  # A handler's error does not pass through here.
        router.report_invalid(lane.message or Message(router.source, record, None), error)
        raise


def run_one_by_one(router: Router, lane: Lane, records: Iterable[Record], tracker: Tracker) -> Steps[None]:
    """Validate and handle each record, and report its outcome before the next one starts."""
    for record in records:
        if not lane.may_start():
            return
        lane.records = (record,)
        if not tracker.start(record):
            continue
        error = yield from attempt(lane, messages_in(router, lane, record))
        if error is None:
            tracker.finished(record)
        else:
            tracker.failed(failure_of(router, lane, record, error))


def failure_of(
    router: Router, lane: Lane, record: Record, error: BaseException, redactor: Redactor | None = None
) -> Failure:
    """Return the record's own failure, which happened at `lane.message`. It is logged unless it is an answer."""
    message = lane.message
    key = message.key if message else None
    flow = message.flow if message else lane.invocation.flow_of(record)
    if isinstance(error, _NoTurnLeft):
        return Failure(record, showable(key), error, str(error), flow=flow)
    answer = unwrap_group(error, router.answers_with)
    if isinstance(answer, router.answers_with):
        # Its text goes to the sender, and nowhere else.
        return Failure(record, showable(key), answer, reason="", flow=flow)
    if redactor is None:
        redactor = Redactor([message]) if message else Redactor([], record.raw)
    return own_failure(lane.invocation, record, key, error, redactor, flow)
