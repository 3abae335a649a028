"""The sweep, which sends the rows that are due: timers, and whatever an invocation has left behind."""

from collections import deque
from typing import Any

from routed.outbox.failures import log_failure
from routed.outbox.relay import Relay
from routed.outbox.rows import SECOND, microseconds
from routed.outbox.store import Store
from routed.runtime.invocation import Invocation
from routed.runtime.logs import log


def sweep(store: Store, invocation: Invocation, seconds: float | None = None) -> dict[str, Any]:
    """Send until nothing is due, or until the invocation's time or `seconds` are over.

    It sends one page for each destination, round after round. So one that fails or has a backlog holds back no other.
    """
    assert invocation.provider is not None
    relay, lane, now = Relay(invocation), invocation.lanes[0], microseconds(invocation.provider.now())
    unfinished = deque(store.sweep(address, now, relay.send) for address in relay.destinations)
    reason = None
    while unfinished and lane.try_to_start() and (seconds is None or invocation.deadline.seconds_spent() < seconds):
        pages = unfinished.popleft()
        try:
            next(pages)
        except StopIteration:
            continue
        except Exception as error:
            reason = log_failure("The rows of a destination could not be swept", error)
            continue
        unfinished.append(pages)

    times = [time for time in (store.earliest(), relay.oldest_unsent) if time is not None]
    next_at = min(times, default=None)
    if reason is None:  # Otherwise the metric is missing, and the alarm for sweeps that do not work fires.
        invocation.outbox_overdue = 0 if next_at is None else max(now - next_at, 0) / SECOND
    if relay.sent_count:
        log.info("Rows that the sweep sent: %d.", relay.sent_count)
    next_seconds = None if next_at is None else next_at / SECOND
    return {"sent": relay.sent_count, "is_done": not unfinished, "next_at": next_seconds, "error": reason}
