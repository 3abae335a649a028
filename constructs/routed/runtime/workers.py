"""Shares a batch among threads. An async handler runs as a task, for which its thread waits."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import Any

from routed.runtime.cursor import Cursor, current
from routed.runtime.invocation import Invocation

_pool = ThreadPoolExecutor(max_workers=4096, thread_name_prefix="routed-worker")


def share_out(
    invocation: Invocation,
    records: list[Any],
    lane_of: Callable[[Any], Hashable],
    workers: int,
    work: Callable[[Iterable[Any], Cursor], None],
) -> None:
    """Call `work` on up to `workers` threads. One thread takes all the records of a lane, in order."""
    grouped: dict[Hashable, list[Any]] = {}
    for record in records:
        grouped.setdefault(lane_of(record), []).append(record)
    lanes = deque(grouped.values())

    def take() -> Iterator[Any]:
        while True:
            try:
                lane = lanes.popleft()
            except IndexError:
                return
            yield from lane

    def run(cursor: Cursor) -> None:
        current.set(cursor)
        work(take(), cursor)

    count = min(workers, len(lanes)) if invocation.allowed > invocation.margin else 1
    invocation.cursors = [Cursor(invocation) for _ in range(count)]
    running = [_pool.submit(copy_context().run, run, cursor) for cursor in invocation.cursors]
    wait(running)
    for each in running:
        each.result()
