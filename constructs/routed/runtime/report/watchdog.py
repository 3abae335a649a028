"""Speaks up, and has the batch settled, when a handler is about to overrun.

It never interrupts one, which would corrupt its connections.
"""

import threading
from math import inf
from time import monotonic

from routed.runtime.context import Invocation, Lane, current, running
from routed.runtime.report.logs import log


class Watchdog:
    """One thread for the process. It sleeps through invocations that end in time, so that they cost no wake-up."""

    def __init__(self) -> None:
        self._wakes_at = inf
        self._alarm = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="routed-watchdog", daemon=True)

    def watch(self, invocation: Invocation) -> None:
        """Call it once the invocation is among those running."""
        if invocation.deadline.overrun_at < self._wakes_at:
            with self._alarm:
                self._wakes_at = min(self._wakes_at, invocation.deadline.overrun_at)
                if self._thread.ident is None:
                    self._thread.start()
                self._alarm.notify()

    def _run(self) -> None:
        with self._alarm:
            while True:
                # It keeps a time whose invocation has ended, or it would be woken for each of many short ones.
                if self._wakes_at <= monotonic():
                    self._wakes_at = inf  # From here on `watch` notifies, so one that starts now is not missed.
                for invocation in tuple(running):
                    if invocation.deadline.overrun_at <= monotonic():
                        invocation.deadline.overrun_at = inf
                        threading.Thread(target=overrun, args=(invocation, invocation.lanes), daemon=True).start()
                    self._wakes_at = min(self._wakes_at, invocation.deadline.overrun_at)
                self._alarm.wait(None if self._wakes_at == inf else self._wakes_at - monotonic())


def overrun(invocation: Invocation, lanes: list[Lane]) -> None:
    busy = [(lane, message) for lane in lanes if (message := lane.message)]
    token = current.set(None)
    for lane, message in busy:
        current.set(lane)
        log.error(
            "The function is about to time out, with %d ms left, while handling message %s.",
            invocation.deadline.remaining(),
            invocation.wire.record_id(message.record),
        )
    if busy and (settle := invocation.on_overrun):
        current.set(Lane(invocation))
        settle([lane for lane, _ in busy])
    current.reset(token)


watchdog = Watchdog()
