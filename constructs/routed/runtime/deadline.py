"""The time that an invocation has left."""

from collections.abc import Callable, Iterable, Iterator
from math import inf
from time import monotonic
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
MAX_MARGIN_MS = 2000
MAX_CALL_SECONDS = 10.0
_NO_DEADLINE_MS = 900_000


class Runner(Protocol):
    started_with: int
    """The milliseconds that were left when its message started."""


class Deadline:
    def __init__(self, context: Any) -> None:
        self.remaining: Callable[[], int] = getattr(context, "get_remaining_time_in_millis", _no_deadline)
        self.allowed = self.remaining()
        if not isinstance(self.allowed, int | float):
            self.remaining, self.allowed = _no_deadline, _NO_DEADLINE_MS
        self.margin = min(self.allowed // 20 + 20, MAX_MARGIN_MS)
        """Milliseconds kept for storing dead letters and answering."""
        self._slowest = 0
        # Asking Lambda's context costs a tenth of a small record's validation. It counts real milliseconds, so once
        # a millisecond is enough.
        self.ask_every = 0.001 if type(context).__module__.startswith("awslambdaric") else 0.0
        watched = self.allowed > self.margin and self.remaining is not _no_deadline
        self.overrun_at = monotonic() + (self.allowed - self.margin) / 1000 if watched else inf

    def paced(self, records: Iterable[T], runner: Runner) -> Iterator[T]:
        """Yield the first record, then each next one while there is time to spare."""
        runner.started_with = self.remaining()
        ask_at = monotonic() + self.ask_every if runner.started_with > self._slowest + self.margin else 0.0
        for record in records:
            yield record
            if monotonic() >= ask_at:
                if self.spare(runner) <= 0:
                    return
                ask_at = monotonic() + self.ask_every

    def spare(self, runner: Runner) -> float:
        """Between messages: the seconds that would be left over if the next were as slow as the slowest so far."""
        now = self.remaining()
        self._slowest, runner.started_with = max(self._slowest, runner.started_with - now), now
        return (now - self._slowest - self.margin) / 1000

    def had_its_time(self, runner: Runner) -> bool:
        """Whether a message that overruns has only itself to blame, and not the messages before it."""
        return runner.started_with >= 0.8 * self.allowed

    def seconds_for_a_call(self) -> float:
        return min((self.remaining() - self.margin / 10) / 1000, MAX_CALL_SECONDS)


def _no_deadline() -> int:
    return _NO_DEADLINE_MS
