"""Decides when a batch may be fetched, and when it may run."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

BRISK_SECONDS = 1.0
"""Batches are sized to take about this long, and one that takes twice as long is cut short."""
PATIENCE_SECONDS = 5
"""For which a fetched batch waits for a runner, before other workers may have it."""


@dataclass(eq=False)
class Job:
    source: str
    records: list[Any]
    is_suspect: bool = False
    """Of ending a process. It runs with nothing beside it, so that the next end can be laid at its door."""
    must_run: bool = False
    """Since giving it back would cost it an attempt."""
    is_cut: bool = False
    """It has been slow, so no more of its records are to start."""
    shed: Callable[[], None] | None = None
    began: float = field(default=0, init=False)


class Turns:
    def __init__(self, runners: int) -> None:
        self._runners = runners
        self.limits: dict[str, int] = {}
        """The most jobs at once of each source."""
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        self._changed = threading.Condition()
        self.is_stopping = self._is_closed = False

    def stop(self) -> None:
        with self._changed:
            self.is_stopping = True
            self._changed.notify_all()

    def close(self) -> None:
        """Nothing more will be offered."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def running(self) -> list[Job]:
        with self._changed:
            return self._running[:]

    def has_a_runner(self, source: str) -> bool:
        with self._changed:
            return not self._in_the_way(source)

    def await_room(self, source: str, is_brisk: Callable[[], bool]) -> bool:
        """Until a batch that is fetched now would soon run. False once the host is stopping."""
        with self._changed:
            self._changed.wait_for(lambda: self.is_stopping or self._has_room(source, is_brisk()))
            return not self.is_stopping

    def offer(self, job: Job) -> bool:
        """Whether a runner took it in time."""
        with self._changed:
            self._waiting.append(job)
            self._changed.notify_all()
            seconds = None if job.is_suspect or job.must_run else PATIENCE_SECONDS
            self._changed.wait_for(lambda: job.began or self._is_called_off(job), seconds)
            if not job.began:
                self._waiting.remove(job)
                self._changed.notify_all()
            return bool(job.began)

    def take(self) -> Job | None:
        """None once it is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or self._next())
            if (job := self._next()) is None:
                return None
            self._waiting.remove(job)
            self._running.append(job)
            job.began = time.monotonic()
            self._changed.notify_all()
            return job

    def end(self, job: Job) -> None:
        with self._changed:
            self._running.remove(job)
            self._changed.notify_all()

    def _is_called_off(self, job: Job) -> bool:
        return self._is_closed or (self.is_stopping and not job.must_run)

    def _has_room(self, source: str, is_brisk: bool) -> bool:
        if any(each.is_suspect for each in (*self._running, *self._waiting)):
            return False
        in_the_way = self._in_the_way(source)
        # A source of quick messages is fetched ahead. And no source waits for ever behind a busy one.
        soon_over = (each for each in in_the_way if is_brisk or each.source != source)
        return not in_the_way or any(time.monotonic() - each.began < BRISK_SECONDS for each in soon_over)

    def _in_the_way(self, source: str) -> list[Job]:
        own = [each for each in self._running if each.source == source]
        return own if len(own) >= self.limits[source] else self._running * (len(self._running) >= self._runners)

    def _next(self) -> Job | None:
        waiting = [each for each in self._waiting if not self._is_called_off(each)]
        if suspects := [each for each in (*self._running, *waiting) if each.is_suspect]:
            return None if self._running else suspects[0]
        counts = Counter(each.source for each in self._running)
        return next((each for each in waiting if counts[each.source] < self.limits[each.source]), None)
