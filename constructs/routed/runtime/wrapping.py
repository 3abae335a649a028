"""Puts the user's decorators around the dispatcher, so that none of them can acknowledge a message by accident."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from copy import deepcopy
from typing import Any

from routed.registry.errors import DispatchError
from routed.registry.event_registry import Wrapper
from routed.runtime.context import Opener

Handler = Callable[[Any, Any], Any]


class _Call:
    """What the dispatcher made of one invocation, whatever the decorators make of that."""

    records: int | None = None
    """How many it was given, once it has answered."""
    originals: dict[str, Any] | None = None
    response: Any = None
    error: BaseException | None = None


_current: ContextVar[_Call] = ContextVar("routed_call")


def wrapped(
    dispatch: Callable[[Any, Any, Any], Any],
    decorators: Sequence[Wrapper],
    wire_of: Callable[[Any, Any], Opener | None],
) -> Handler:
    under_way: list[_Call] = []

    def handler(event: Any, context: Any) -> Any:
        # A decorator may have moved to a thread of its own.
        call = _current.get(under_way[0] if len(under_way) == 1 else _Call())
        call.records = call.error = None
        try:
            call.response = dispatch(event, context, call.originals or {})
        except BaseException as error:
            call.error = error
            raise
        call.records = _count(event)
        return deepcopy(call.response) if call.records else call.response

    decorated: Handler = handler
    for decorator in reversed(decorators):
        decorated = decorator(decorated)

    def outermost(event: Any, context: Any) -> Any:
        wire, records, call = wire_of(event, context), _count(event), _Call()
        source = wire.source if wire else None
        if wire and records and wire.source.settles != "reply" and "eventSourceARN" in event["Records"][0]:
            call.originals = {wire.record_id(each): _copy(each) for each in event["Records"]}
        token = _current.set(call)
        under_way.append(call)
        try:
            answer = decorated(event, context)
        finally:
            under_way.remove(call)
            _current.reset(token)
        if call.error:
            raise call.error
        if call.records is None and source is not None:
            raise DispatchError("a decorator given to wrap returned without the handler having run")
        if call.records is not None and call.records < records:
            raise DispatchError("a decorator given to wrap took records out of the event, which would be lost")
        is_theirs = call.records is None or (source is not None and source.responds and answer is not None)
        return answer if is_theirs else call.response

    return outermost


def _copy(record: dict[str, Any]) -> dict[str, Any]:
    """Deep enough for a body, a record's data and the attributes to be replaced."""
    return {name: each.copy() if type(each) is dict else each for name, each in record.items()}


def _count(event: Any) -> int:
    try:
        return len(event["Records"])
    except (LookupError, TypeError):
        return 0
