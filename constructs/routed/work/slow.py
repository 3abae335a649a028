"""Warns of handlers that run for long. Nothing times out in a worker, so one that hangs would go unnoticed."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from routed.runtime.body.keys import showable
from routed.runtime.invocation import Lane
from routed.runtime.logs import log
from routed.work.jobs import Job

WARN_EVERY_SECONDS = 60


class _Work(NamedTuple):
    """What a lane was doing when it was last looked at."""

    record_id: str
    since: float
    warnings: int


class SlowHandlers:
    def __init__(self) -> None:
        self._work: dict[Lane, _Work] = {}

    def check(self, jobs: Iterable[Job]) -> None:
        now, earlier, self._work = time.monotonic(), self._work, {}
        for lane in (lane for job in jobs if job.invocation for lane in tuple(job.invocation.lanes)):
            if not (entries := lane.entries):
                continue
            work = earlier.get(lane)
            if work is None or work.record_id != entries[0].record.id:
                work = _Work(entries[0].record.id, now, 0)
            if now - work.since >= (work.warnings + 1) * WARN_EVERY_SECONDS:
                _warn(lane, work.record_id, now - work.since)
                work = work._replace(warnings=work.warnings + 1)
            self._work[lane] = work


def _warn(lane: Lane, record_id: str, seconds: float) -> None:
    message = lane.message
    log.warning(
        "%s has been running for %d s, on message %s. If it hangs, restart the worker.",
        lane.handler_name or "A validator or a decorator",
        seconds,
        record_id,
        extra={
            "source": lane.invocation.source.name,
            "key": showable(message.key) if message else None,
            "message_id": record_id,
            "flow": message.flow if message else None,
        },
    )
