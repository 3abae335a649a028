"""The one entry to the core. The Lambda handler and the worker both call it.

The parts that few functions need are imported on first use, which shortens a cold start.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from routed.runtime.grouping import grouped
from routed.runtime.invocation import Invocation, Lane, current_lane
from routed.runtime.provider import Inbox, QueueInbox, ShardInbox
from routed.runtime.record import CallRecord, Record
from routed.runtime.route.router import Router
from routed.runtime.settle.attempt import run_one_by_one
from routed.runtime.settle.queue import QueueSettlement
from routed.runtime.settle.settlement import Settlement, Tracker
from routed.runtime.settle.shard import ShardSettlement
from routed.runtime.steps import run_here, run_on_loop


def process(router: Router, records: Sequence[Record], inbox: Inbox | None, invocation: Invocation) -> Settlement:
    """Run records through the routes of their source, and settle them through the inbox.

    The host must acknowledge every record except the returned settlement's `unsettled()`. Without an inbox, nothing is
    dead-lettered and no retry is delayed.
    """
    settlement: Settlement
    if isinstance(inbox, QueueInbox):
        settlement = QueueSettlement(invocation, records, inbox)
    elif isinstance(inbox, ShardInbox):
        settlement = ShardSettlement(invocation, records, inbox)
    else:
        settlement = Settlement(invocation, records)
    settlement.runs_together = router.runs_together

    def run(waiting: Sequence[Record]) -> None:
        run_on_lanes = partial(_run_on_lanes, router, invocation, settlement)
        if invocation.later_sends is not None:
            run_on_lanes = partial(invocation.later_sends.run, run_on_lanes, invocation)
        if invocation.decorators is None or isinstance(records[0], CallRecord):  # A wire wraps a direct call itself.
            run_on_lanes(waiting, settlement)
        else:
            from routed.runtime.settle.wrapped import run_wrapped

            run_wrapped(invocation.decorators, router, waiting, settlement, run_on_lanes)
        if invocation.pacer is not None:
            invocation.pacer.finish_last_turn(invocation.deadline)

    settlement.settle(run)
    return settlement


def _run_on_lanes(
    router: Router, invocation: Invocation, settlement: Settlement, records: Sequence[Record], tracker: Tracker
) -> None:
    """Run records on the calling thread, or with `concurrency` on several threads. A FIFO group stays on one lane."""
    if min(settlement.max_lanes, len(records)) <= 1:
        _run_lane(router, invocation.lanes[0], records, tracker)
        return
    from routed.runtime import threads

    groups = list(grouped(records, settlement.group_of).values())
    lanes = [Lane(invocation) for _ in range(min(settlement.max_lanes, len(groups)))]
    invocation.lanes += lanes
    shares: list[Iterable[Record]]
    if router.runs_together:  # Such a lane would take every record at once, so each gets a fixed share.
        shares = [[record for group in groups[index :: len(lanes)] for record in group] for index in range(len(lanes))]
    else:
        untaken = deque(groups)
        shares = [_take_groups(untaken) for _ in lanes]
    futures = [
        threads.start(_run_lane, router, lane, share, tracker) for lane, share in zip(lanes, shares, strict=True)
    ]
    errors = [future.exception() for future in futures]  # All lanes end before an error is raised.
    for error in errors:
        if error is not None:
            raise error


def _take_groups(untaken: deque[list[Record]]) -> Iterator[Record]:
    """Yield the records of one group after another, from a queue that other lanes take from too."""
    while True:
        try:
            group = untaken.popleft()
        except IndexError:
            return
        yield from group


def _blocks_between_handlers(invocation: Invocation) -> bool:
    return invocation.pacer is not None or invocation.later_sends is not None


def _run_lane(router: Router, lane: Lane, records: Iterable[Record], tracker: Tracker) -> None:
    token = current_lane.set(lane)
    try:
        if router.runs_together:
            from routed.runtime.settle.together import run_together

            run_together(router, lane, records, tracker)
        elif router.is_all_async and router.source.settles != "reply" and not _blocks_between_handlers(lane.invocation):
            run_on_loop(run_one_by_one(router, lane, records, tracker))
        else:
            run_here(run_one_by_one(router, lane, records, tracker))
    finally:
        lane.records, lane.message = (), None
        current_lane.reset(token)
