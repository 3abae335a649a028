"""Speaks up when a handler is about to overrun. It never interrupts one, which would corrupt its connections."""

import threading
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from routed.runtime.cursor import Cursor, current, log

if TYPE_CHECKING:
    from routed.runtime.invocation import Invocation


class Watchdog:
    """One thread for the process. It sleeps through invocations that end in time, so that they cost no wake-up."""

    def __init__(self) -> None:
        self.watched: tuple[Invocation, float] | None = None
        self._wakes_at = inf
        self._nudge = threading.Event()
        self._started = False

    def watch(self, invocation: "Invocation", seconds: float) -> None:
        due = monotonic() + seconds
        self.watched = invocation, due
        if due < self._wakes_at:
            self._wakes_at = due
            self._nudge.set()
            if not self._started:
                self._started = True
                threading.Thread(target=self._run, name="routed-watchdog", daemon=True).start()

    def _run(self) -> None:
        warned_at = None
        while True:
            self._nudge.clear()
            wake = self._wakes_at
            if wake > monotonic():
                self._nudge.wait(None if wake == inf else wake - monotonic())
            else:
                warned_at = self._look(warned_at)

    def _look(self, warned_at: float | None) -> float | None:
        self._wakes_at = inf  # From here on `watch` nudges, so nothing armed during the look is missed.
        if (watched := self.watched) is None:
            return warned_at
        invocation, due = watched
        if due > monotonic():
            self._wakes_at = min(self._wakes_at, due)
        elif due != warned_at:
            threading.Thread(target=_warn, args=(invocation,), daemon=True).start()
            return due
        return warned_at


def _warn(invocation: "Invocation") -> None:
    busy = [cursor for cursor in invocation.cursors if cursor.record is not None]
    for cursor in busy:
        current.set(cursor)
        log.error(
            "The function is about to time out, with %d ms left, while handling message %s.",
            invocation.remaining(),
            cursor.message_id(),
        )
    if busy and invocation.on_overrun:
        current.set(Cursor(invocation))
        invocation.on_overrun()


watchdog = Watchdog()
