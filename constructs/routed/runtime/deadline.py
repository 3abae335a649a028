"""The time that an invocation has left."""

from collections.abc import Callable, Iterable, Iterator
from math import inf
from time import monotonic
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
MAX_MARGIN_MS = 2000
MAX_CALL_SECONDS = 10.0
_NO_DEADLINE_MS = 900_000
_FULL_MARGIN_FROM_MS = (MAX_MARGIN_MS - 20) * 20
_NUMBERS = (int, float)


class Paced(Protocol):
    started_with: int
    """The milliseconds that were left when its message started."""


class Deadline:
    _slowest = 0
    overrun_at = inf

    def __init__(self, context: Any) -> None:
        self._context = context
        self.remaining: Callable[[], int] = getattr(context, "get_remaining_time_in_millis", _no_deadline)
        if not isinstance(allowed := self.remaining(), _NUMBERS):
            self.remaining, allowed = _no_deadline, _NO_DEADLINE_MS
        self.allowed = allowed
        self.margin = margin = MAX_MARGIN_MS if allowed > _FULL_MARGIN_FROM_MS else allowed // 20 + 20
        """Milliseconds kept for storing dead letters and answering."""
        if allowed > margin and self.remaining is not _no_deadline:
            self.overrun_at = monotonic() + (allowed - margin) / 1000

    @property
    def ask_every(self) -> float:
        """Asking Lambda's context costs a tenth of a small record's validation. It counts real milliseconds, so once
        a millisecond is enough."""
        return 0.001 if type(self._context).__module__.startswith("awslambdaric") else 0.0

    def paced(self, records: Iterable[T], lane: Paced) -> Iterator[T]:
        """Yield the first record, then each next one while there is time to spare."""
        lane.started_with, every = self.remaining(), self.ask_every
        ask_at = monotonic() + every if lane.started_with > self._slowest + self.margin else 0.0
        for record in records:
            yield record
            if monotonic() >= ask_at:
                if self.spare(lane) <= 0:
                    return
                ask_at = monotonic() + every

    def spare(self, lane: Paced) -> float:
        """Between messages: the seconds that would be left over if the next were as slow as the slowest so far."""
        if getattr(self._context, "is_stopping", False) is True:  # A worker's context.
            return 0
        now = self.remaining()
        self._slowest, lane.started_with = max(self._slowest, lane.started_with - now), now
        return (now - self._slowest - self.margin) / 1000

    def had_its_time(self, lane: Paced) -> bool:
        """Whether a message that overruns has only itself to blame, and not the messages before it."""
        return lane.started_with >= 0.8 * self.allowed

    def seconds_for_a_call(self) -> float:
        return min((self.remaining() - self.margin / 10) / 1000, MAX_CALL_SECONDS)


def _no_deadline() -> int:
    return _NO_DEADLINE_MS
