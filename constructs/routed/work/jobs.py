"""Decides when a batch may be fetched, and when it may run. A fetched batch is a job."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from routed.runtime.invocation import Invocation
from routed.runtime.record import Record
from routed.runtime.timing import Deadline

TARGET_SECONDS = 1.0
"""Batches are sized to take about this long. One that takes twice as long is cut short."""
MAX_WAIT_SECONDS = 5
"""A job that no runner has taken after this time goes back to the broker, for other workers."""


@dataclass(eq=False)
class Job:
    source: str
    records: Sequence[Record]
    is_suspect: bool = False
    """Whether it may have ended a process before. It then runs alone, so that a crash can only be its own."""
    must_run: bool = False
    """Whether giving it back would cost it an attempt, as on a FIFO queue. It then runs even after a stop."""
    is_cut_short: bool = False
    """Whether it has been so slow that no more of its records are to start."""
    deadline: Deadline = field(default_factory=Deadline)
    invocation: Invocation | None = None
    began: float = 0
    """The monotonic time at which a runner took it. It is 0 while it waits."""

    def seconds_running(self) -> float:
        return time.monotonic() - self.began


class JobQueue:
    """Pollers offer jobs, and runners take them."""

    def __init__(self, runners: int) -> None:
        self._runners = runners
        self.limits: dict[str, int] = {}
        """The most jobs that may run at once, by source."""
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        self._changed = threading.Condition()
        self.is_stopping = False
        self._is_closed = False

    def stop(self) -> None:
        """Let no further record start, except in the jobs that must run."""
        with self._changed:
            self.is_stopping = True
            for job in self._running:
                if not job.must_run:
                    job.deadline.is_stopped = True
            self._changed.notify_all()

    def close(self) -> None:
        """Say that no more jobs will be offered, so that the runners end."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def running(self) -> list[Job]:
        with self._changed:
            return list(self._running)

    def has_free_runner(self, source: str) -> bool:
        with self._changed:
            return not self._jobs_in_the_way(source)

    def wait_for_room(self, source: str, may_fetch_ahead: Callable[[], bool]) -> bool:
        """Wait until a batch that is fetched now would soon run. Return False if the worker is stopping."""
        with self._changed:
            self._changed.wait_for(lambda: self.is_stopping or self._has_room(source, may_fetch_ahead()))
            return not self.is_stopping

    def offer(self, job: Job) -> bool:
        """Wait for a runner to take the job, and return whether one did so in time."""
        with self._changed:
            self._waiting.append(job)
            self._changed.notify_all()
            seconds = None if job.is_suspect or job.must_run else MAX_WAIT_SECONDS
            self._changed.wait_for(lambda: job.began or self._is_cancelled(job), seconds)
            if not job.began:
                self._waiting.remove(job)
                self._changed.notify_all()
            return bool(job.began)

    def take(self) -> Job | None:
        """Wait for the next job that may run. Return None once the queue is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or self._next_job())
            job = self._next_job()
            if job is not None:
                self._waiting.remove(job)
                self._running.append(job)
                job.began = time.monotonic()
                self._changed.notify_all()
            return job

    def end(self, job: Job) -> None:
        with self._changed:
            self._running.remove(job)
            self._changed.notify_all()

    def wait_for_end(self, job: Job) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or job not in self._running)

    def _is_cancelled(self, job: Job) -> bool:
        return self._is_closed or (self.is_stopping and not job.must_run)

    def _has_room(self, source: str, may_fetch_ahead: bool) -> bool:
        if any(job.is_suspect for job in (*self._running, *self._waiting)):
            return False
        in_the_way = self._jobs_in_the_way(source)
        if not in_the_way:
            return True
        # A job that has just begun should soon end. A source with quick records may fetch ahead of any such job. Other
        # sources may fetch ahead of another source's, or they would wait for ever behind a busy one.
        just_begun = [job for job in in_the_way if job.seconds_running() < TARGET_SECONDS]
        return any(may_fetch_ahead or job.source != source for job in just_begun)

    def _jobs_in_the_way(self, source: str) -> list[Job]:
        """Return the running jobs of which one must end before another job of this source can start."""
        own = [job for job in self._running if job.source == source]
        if len(own) >= self.limits[source]:
            return own
        return self._running if len(self._running) >= self._runners else []

    def _next_job(self) -> Job | None:
        waiting = [job for job in self._waiting if not self._is_cancelled(job)]
        if suspects := [job for job in (*self._running, *waiting) if job.is_suspect]:
            return None if self._running else suspects[0]
        counts = Counter(job.source for job in self._running)
        return next((job for job in waiting if counts[job.source] < self.limits[job.source]), None)
