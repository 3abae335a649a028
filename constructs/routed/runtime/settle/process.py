"""The entry to the core. The Lambda handler and the worker both call it.

The code that few functions need is imported on first use, which shortens a cold start.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from routed.runtime.grouping import grouped
from routed.runtime.invocation import Invocation, Lane, current_lane
from routed.runtime.ledger import Entry, GroupOf, Ledger
from routed.runtime.provider import Inbox, QueueInbox, ShardInbox
from routed.runtime.record import Record
from routed.runtime.route.router import Router
from routed.runtime.settle.attempt import run_one_by_one, send_parcels
from routed.runtime.settle.queue import QueueLedger
from routed.runtime.steps import run_here, run_on_loop


def process(router: Router, records: Sequence[Record], inbox: Inbox | None, invocation: Invocation) -> Ledger:
    """Run polled records through the routes of their source, and settle them through the inbox.

    The host must acknowledge every record except the returned ledger's `unsettled()`. Without an inbox, nothing is
    dead-lettered and no retry is delayed.
    """
    ledger = invocation.ledger = _new_ledger(records, inbox, invocation)
    entries = ledger.first_round()
    while entries:
        if invocation.decorators is None:
            _run_on_lanes(router, invocation, entries)
        else:
            from routed.runtime.settle.wrapped import run_wrapped

            run_wrapped(invocation.decorators, router, invocation, entries, _run_on_lanes)
        if invocation.pacer is not None:
            invocation.pacer.finish_last_turn(invocation.deadline)
        entries = ledger.next_round()
    ledger.close()
    return ledger


def process_call(router: Router, records: Sequence[Record], invocation: Invocation, gate: object = None) -> Ledger:
    """Run the records of a direct call, which succeeds or fails as a whole. They may have a `gate` from the start."""
    ledger = invocation.ledger = Ledger(records)
    ledger.stops_at_first_failure = True
    if gate is not None:
        ledger.add_gate(ledger.entries, gate)
    _run_lane(router, invocation.lanes[0], ledger.entries, on_loop=False)
    send_parcels(*invocation.lanes)
    if invocation.pacer is not None:
        invocation.pacer.finish_last_turn(invocation.deadline)
    return ledger


def _new_ledger(records: Sequence[Record], inbox: Inbox | None, invocation: Invocation) -> Ledger:
    source, deadline = invocation.source, invocation.deadline
    group_of: GroupOf | None = None
    if source.settles == "checkpoint":
        group_of = _whole_shard
    elif source.ordered or records[0].is_fifo:
        group_of = attrgetter("group")

    ledger: Ledger
    if isinstance(inbox, QueueInbox):
        ledger = QueueLedger(records, group_of, inbox, invocation)
    elif isinstance(inbox, ShardInbox):
        from routed.runtime.settle.shard import ShardLedger

        ledger = ShardLedger(records, group_of, inbox, invocation)
    else:
        ledger = Ledger(records, group_of)
    ledger.stops_at_first_failure = not invocation.can_fail_single_records
    if deadline.total_ms > deadline.margin_ms:
        ledger.max_lanes = getattr(source, "concurrency", 1)
    return ledger


def _whole_shard(record: Record) -> None:
    """All records of a shard are one group, whatever their partition keys."""


def _run_on_lanes(router: Router, invocation: Invocation, entries: Sequence[Entry]) -> None:
    """Run records on the calling thread, or with `concurrency` on several. Then send all that they have published."""
    # Between async handlers, staying on the loop's thread saves two changes of thread. But it must not wait there.
    on_loop = router.is_all_async and invocation.pacer is None and not invocation.publishers.need_parcels
    if min(invocation.ledger.max_lanes, len(entries)) <= 1:
        _run_lane(router, invocation.lanes[0], entries, on_loop)
    else:
        from routed.runtime import threads

        shares = _shares(router, invocation.ledger, entries)
        lanes = [Lane(invocation) for _ in shares]
        invocation.lanes += lanes
        futures = [
            threads.start(_run_lane, router, lane, share, on_loop) for lane, share in zip(lanes, shares, strict=True)
        ]
        errors = [future.exception() for future in futures]  # All lanes end before an error is raised.
        for error in errors:
            if error is not None:
                raise error
    send_parcels(*invocation.lanes)


def _shares(router: Router, ledger: Ledger, entries: Sequence[Entry]) -> list[Iterable[Entry]]:
    """Return the records for each lane. A FIFO group stays on one lane."""
    groups = list(grouped(entries, ledger.group_of).values())
    count = min(ledger.max_lanes, len(groups))
    if router.runs_together:  # Such a lane would take every record at once, so each gets a fixed share.
        return [[entry for group in groups[index::count] for entry in group] for index in range(count)]
    untaken = deque(groups)
    return [_take_groups(untaken) for _ in range(count)]


def _take_groups(untaken: deque[list[Entry]]) -> Iterator[Entry]:
    """Yield the records of one group after another, from a queue that other lanes take from too."""
    while True:
        try:
            group = untaken.popleft()
        except IndexError:
            return
        yield from group


def _run_lane(router: Router, lane: Lane, entries: Iterable[Entry], on_loop: bool) -> None:
    token = current_lane.set(lane)
    try:
        if router.runs_together:
            from routed.runtime.settle.together import run_together

            run_together(router, lane, entries)
        elif on_loop:
            run_on_loop(run_one_by_one(router, lane, entries))
        else:
            run_here(run_one_by_one(router, lane, entries))
    finally:
        lane.entries, lane.message = (), None
        current_lane.reset(token)
