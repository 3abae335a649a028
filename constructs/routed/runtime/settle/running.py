"""Chooses the loop that a source's records need. The pool is loaded only where one does."""

from collections.abc import Iterable
from typing import Any

from routed.runtime.context import Lane
from routed.runtime.settle.lanes import Receive, Settler, run_lane


def run_records(lane: Lane, records: Iterable[Any], receive: Receive, settler: Settler) -> None:
    if lane.invocation.wire.pools:
        from routed.runtime.settle.pool import run_pool

        return run_pool(lane, records, receive, settler)
    if holds := settler.holds:
        records = (record for record in records if not holds(record))
    paced = lane.invocation.deadline.paced(records, lane)
    return run_lane(lane, paced, settler.watched or receive, settler.finished, settler.failed)
