"""Acts when a handler is about to run into Lambda's time-out: it logs that, and has the batch settled.

It never interrupts the handler, since that could leave the handler's connections in a broken state.
"""

import threading
from math import inf
from time import monotonic

from routed.runtime.invocation import Invocation, Lane, current_lane, running
from routed.runtime.ledger import Overrun
from routed.runtime.logs import log


class Watchdog:
    """One thread for the whole process. It sleeps through invocations that end in time, so they cost no wake-up."""

    def __init__(self) -> None:
        self._wakes_at = inf
        self._alarm = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="routed-watchdog", daemon=True)

    def watch(self, invocation: Invocation) -> None:
        """The invocation must already be marked as running."""
        if invocation.deadline.overrun_at < self._wakes_at:
            with self._alarm:
                self._wakes_at = min(self._wakes_at, invocation.deadline.overrun_at)
                if self._thread.ident is None:
                    self._thread.start()
                self._alarm.notify()

    def _run(self) -> None:
        with self._alarm:
            while True:
                # A wake-up time stays even if its invocation has ended. Later invocations then need not notify.
                if self._wakes_at <= monotonic():
                    self._wakes_at = inf  # From here on `watch` notifies, so an invocation that starts now is seen.
                for invocation in tuple(running):
                    if invocation.deadline.overrun_at <= monotonic():
                        invocation.deadline.overrun_at = inf
                        threading.Thread(target=time_out, args=(invocation, invocation.lanes), daemon=True).start()
                    self._wakes_at = min(self._wakes_at, invocation.deadline.overrun_at)
                self._alarm.wait(None if self._wakes_at == inf else self._wakes_at - monotonic())


def time_out(invocation: Invocation, lanes: list[Lane]) -> None:
    """Log what the lanes are running, and settle the invocation's records while there is still time."""
    overruns, token = [], current_lane.set(None)
    for lane in lanes:
        entries, message = list(lane.entries), lane.message
        if entries:
            overruns.append(Overrun(entries, message.key if message else None, lane.had_most_of_the_timeout()))
            current_lane.set(lane)
            ms_left, record_id = invocation.deadline.milliseconds_left(), entries[0].record.id
            log.error(
                "The function is about to time out, with %d ms left, while handling message %s.", ms_left, record_id
            )
    if overruns:
        current_lane.set(Lane(invocation))  # What is logged from here on is not about the running message.
        invocation.ledger.time_out(overruns)
    current_lane.reset(token)


watchdog = Watchdog()
