"""The loop over records that have each their own fate, which every way of settling shares."""

from collections import deque
from collections.abc import Callable, Coroutine, Hashable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from routed.runtime.context import MOVE, Halt, Invocation, Lane, Message, current
from routed.runtime.groups import grouped
from routed.runtime.provider import Failure
from routed.runtime.report.failures import note_failure
from routed.runtime.route.compiled import Pending

Receive = Callable[[Message], Pending]


class Settler(NamedTuple):
    """What a way of settling is told of its records, and what it says about them."""

    finished: Callable[[Any], None]
    failed: Callable[[Failure], bool]
    """Says whether to go on."""
    watched: Receive | None = None
    """Opens a record that runs by itself, in case it ends the process."""
    company: Callable[[Any], int] | None = None
    """How many records may share this one's fate."""
    group_of: Callable[[Any], Hashable] | None = None
    """Where order holds."""
    holds: Callable[[Any], bool] | None = None
    """Whether a record waits behind a failed one."""


def run_lane(
    lane: Lane,
    records: Iterable[Any],
    receive: Receive,
    finished: Callable[[Any], None],
    failed: Callable[[Failure], bool],
) -> None:
    """Run records in turn. `failed` says whether to go on."""

    async def work() -> None:
        for record in records:
            message = lane.message = Message()
            message.lane = lane
            message.record = record
            try:
                if (pending := receive(message)) is not None:
                    await pending
            except (Halt, KeyboardInterrupt):
                raise
            except BaseException as error:  # Also SystemExit and CancelledError, which are the message's own doing.
                failure = note_failure(lane.message, error)
            else:
                finished(record)
                continue
            await lane.move(to_loop=False)
            if not failed(failure):
                return

    try:
        drive(work())
    finally:
        lane.message = None


def drive(work: Coroutine[Any, Any, None]) -> None:
    """Run a coroutine in this thread, and in the event loop's from each of its moves to the next."""
    while True:
        try:
            work.send(None)
        except StopIteration:
            return
        from routed.runtime.route.loop import relay, wait

        if wait(lambda: relay(work)) is not MOVE:
            return


def share_out(
    invocation: Invocation,
    records: list[Any],
    group_of: Callable[[Any], Hashable],
    most: int,
    work: Callable[[Lane, Iterable[Any]], None],
) -> None:
    """Call `work` on up to `most` lanes, each in a thread. One lane takes all the records of a group, in order."""
    from routed.runtime.threads import start

    groups = deque(grouped(records, group_of).values())

    def take() -> Iterator[Any]:
        while True:
            try:
                group = groups.popleft()
            except IndexError:
                return
            yield from group

    def run(lane: Lane, index: int) -> None:
        current.set(lane)
        # A lane that gathers a batch would take everything, so it is given its share.
        share = (each for group in islice(groups, index, None, len(lanes)) for each in group)
        work(lane, share if invocation.wire.defers else take())

    lanes = [Lane(invocation) for _ in range(min(most, len(groups)))]
    invocation.lanes += lanes
    errors = [each.exception() for each in [start(run, lane, index) for index, lane in enumerate(lanes)]]
    for error in filter(None, errors):
        raise error
