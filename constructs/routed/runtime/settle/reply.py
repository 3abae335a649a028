"""Settles a delivery that has no way to fail in part: the first failure raises."""

from collections.abc import Iterable
from typing import Any

from routed.runtime.context import Invocation
from routed.runtime.report.failures import raisable
from routed.runtime.settle.lanes import Receive, Settler
from routed.runtime.settle.pool import run_records

_FIRST_FAILURE_ENDS = Settler(lambda record: None, lambda failure: False, paced=False)


def settle_by_reply(invocation: Invocation, records: Iterable[Any], receive: Receive) -> Any:
    run_records(invocation.lanes[0], records, receive, _FIRST_FAILURE_ENDS)
    if invocation.failures:
        raise raisable(invocation.failures[0])
    return invocation.response
