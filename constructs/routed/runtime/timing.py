"""How much time an invocation has left, and how fast a source with a `rate` may call its handlers."""

import threading
from collections.abc import Callable
from math import inf
from time import monotonic
from typing import Any

from routed.registry.delivery import rejection
from routed.registry.options import PACED_SHARE, Rate

MAX_MARGIN_MS = 2000
MAX_CALL_SECONDS = 10.0
UNLIMITED_MS = 900_000
"""The time that is always left where there is no time-out. It is Lambda's longest."""


class Deadline:
    def __init__(self, context: Any = None) -> None:
        """`context` is Lambda's. A worker has none, and a test may pass a mock. Time then never runs out."""
        self.milliseconds_left: Callable[[], int] = getattr(context, "get_remaining_time_in_millis", _unlimited)
        self.total_ms = self.milliseconds_left()
        if not isinstance(self.total_ms, (int, float)):
            self.milliseconds_left, self.total_ms = _unlimited, UNLIMITED_MS
        self.is_limited = self.milliseconds_left is not _unlimited
        self._began = monotonic()
        self.margin_ms = min(self.total_ms // 20 + 20, MAX_MARGIN_MS)
        """The time that is kept for storing dead letters and for answering."""
        self.slowest_ms = 0
        """How long the slowest attempt of this invocation has taken."""
        self.is_stopped = False
        """A worker sets this when no further record is to start."""
        self.overrun_at = inf
        """The monotonic time at which the margin begins. The watchdog acts if a handler is still running then."""
        if self.is_limited and self.total_ms > self.margin_ms:
            self.overrun_at = self._began + (self.total_ms - self.margin_ms) / 1000

    def seconds_spent(self) -> float:
        if not self.is_limited:
            return monotonic() - self._began
        return (self.total_ms - self.milliseconds_left()) / 1000

    def seconds_to_spare(self) -> float:
        """Return the time that would be left before the margin if the next attempt were as slow as the slowest."""
        return (self.milliseconds_left() - self.slowest_ms - self.margin_ms) / 1000

    def seconds_for_a_call(self) -> float:
        """Return how long one call to AWS may take. A tenth of the margin is kept for answering."""
        return min((self.milliseconds_left() - self.margin_ms / 10) / 1000, MAX_CALL_SECONDS)


def _unlimited() -> int:
    return UNLIMITED_MS


class Pacer:
    """Gives each message a turn that lasts `interval` seconds. The next turn does not begin before that is over.

    On Lambda, each invocation has a pacer of its own, whose interval allows for the other invocations that may be
    running. In a worker, all invocations of a source share one.
    """

    def __init__(self, rate: Rate, now: Callable[[], float], pause: Callable[[float], None]) -> None:
        self.interval = rate.interval
        self.max_call_size = max(int(rate.calls), 1)
        """A `Batch` call gets its items at once, so it gets no more than the rate allows in its unit of time."""
        self._now = now
        self._pause = pause
        self._next_turn = now()
        self._reserved = 0
        self._lock = threading.Lock()

    def check_array(self, length: int, deadline: Deadline) -> None:
        """Reject an array whose turns could never fit the timeout. Each attempt would repeat its first elements."""
        needed, allowed = length * self.interval, deadline.total_ms / 1000 * PACED_SHARE
        if needed > allowed:
            raise rejection(
                f"at this rate, its {length} elements need {needed:.0f} s, and one message may take {allowed:.0f} s"
            )

    def has_time_for(self, count: int, deadline: Deadline) -> bool:
        """Return whether the turns of `count` more messages would end, and their handler too, before the margin."""
        wait = max(self._next_turn - self._now(), 0) + self._reserved * self.interval
        needed = wait + max(count * self.interval, deadline.slowest_ms / 1000)
        return not deadline.is_limited or needed * 1000 < deadline.milliseconds_left() - deadline.margin_ms

    def reserve(self, count: int, deadline: Deadline) -> bool:
        """Keep time for `count` turns, which must be taken or given back. Return False if several do not fit."""
        with self._lock:
            if count > 1 and not self.has_time_for(count, deadline):
                return False
            self._reserved += count
            return True

    def take(self, count: int) -> None:
        """Wait for the next turn, and use `count` in a row. Turns that nobody took in their time are not made up."""
        with self._lock:
            now = self._now()
            turn = max(self._next_turn, now)
            self._next_turn = turn + count * self.interval
            self._reserved -= count
        if turn > now:
            self._pause(turn - now)

    def give_back(self, count: int) -> None:
        with self._lock:
            self._reserved -= count

    def finish_last_turn(self, deadline: Deadline) -> None:
        """Lambda starts the next invocation as soon as this one ends, so the last message must use up its turn too."""
        seconds = min(self._next_turn - self._now(), (deadline.milliseconds_left() - deadline.margin_ms) / 1000)
        if deadline.is_limited and seconds > 0:
            self._pause(seconds)
