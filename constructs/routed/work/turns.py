"""Decides when a batch may be fetched, and when it may run."""

import threading
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

BRISK_SECONDS = 1.0
"""Batches are sized to take about this long, so that a slow message holds no other."""


@dataclass(eq=False)
class Job:
    source: str
    records: list[Any]
    is_suspect: bool = False
    """Of ending a process. It runs with nothing beside it, so that the next end can be laid at its door."""
    began: float = field(default=0, init=False)


class Turns:
    def __init__(self, runners: int) -> None:
        self._runners = runners
        self.limits: dict[str, int] = {}
        """The most jobs at once of each source."""
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        self._changed = threading.Condition()
        self.is_stopping = False

    def stop(self) -> None:
        with self._changed:
            self.is_stopping = True
            self._changed.notify_all()

    def await_room(self, source: str) -> bool:
        """Until a batch that is fetched now would soon run. False once the host is stopping."""
        with self._changed:
            self._changed.wait_for(lambda: self.is_stopping or self._has_room(source))
            return not self.is_stopping

    def offer(self, job: Job, seconds: float | None) -> bool:
        """Whether a runner took it in time."""
        with self._changed:
            self._waiting.append(job)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self.is_stopping or job.began, seconds)
            if not job.began:
                self._waiting.remove(job)
                self._changed.notify_all()
            return bool(job.began)

    def take(self) -> Job | None:
        """None once the host is stopping."""
        with self._changed:
            self._changed.wait_for(lambda: self.is_stopping or self._next())
            if self.is_stopping or (job := self._next()) is None:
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

    def _has_room(self, source: str) -> bool:
        if any(each.is_suspect for each in (*self._running, *self._waiting)):
            return False
        own = [each for each in self._running if each.source == source]
        in_the_way = own if len(own) >= self.limits[source] else self._running * (len(self._running) >= self._runners)
        return not in_the_way or any(time.monotonic() - each.began < BRISK_SECONDS for each in in_the_way)

    def _next(self) -> Job | None:
        if suspects := [each for each in (*self._running, *self._waiting) if each.is_suspect]:
            return None if self._running else suspects[0]
        counts = Counter(each.source for each in self._running)
        return next((each for each in self._waiting if counts[each.source] < self.limits[each.source]), None)
