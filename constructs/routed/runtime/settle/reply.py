"""Settles a delivery that has no way to fail in part: the first failure is the answer."""

from collections.abc import Awaitable, Iterable
from typing import Any

from routed.runtime.context import Halt, Invocation, Message
from routed.runtime.provider import Failure
from routed.runtime.report.failures import note_failure, raisable
from routed.runtime.settle.lanes import Receive, Settler, drive
from routed.runtime.settle.running import run_records


def settle_by_reply(invocation: Invocation, records: Iterable[Any], receive: Receive) -> Any:
    for record in records:
        if failure := failure_of(invocation, record, receive):
            raise raisable(failure)
    return invocation.response


def failure_of(invocation: Invocation, record: Any, receive: Receive) -> Failure | None:
    """Run one record to its end."""
    lane = invocation.lanes[0]
    if invocation.wire.pools:
        failures: list[Failure] = []

        def failed(failure: Failure) -> bool:
            failures.append(failure)
            return False

        run_records(lane, [record], receive, Settler(lambda record: None, failed))
        lane.on_loop = False
        return next(iter(failures), None)
    message = lane.message = Message()
    message.lane = lane
    message.record = record
    try:
        if (pending := receive(message)) is not None:
            drive(_awaiting(pending))
        return None
    except (Halt, KeyboardInterrupt):
        raise
    except BaseException as error:
        return note_failure(lane.message, error)
    finally:
        lane.message, lane.on_loop = None, False


async def _awaiting(pending: Awaitable[None]) -> None:
    await pending
