"""The sweep, which sends the rows that are due: timers, and whatever an invocation has left behind."""

from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Any

from routed.outbox.failures import log_failure
from routed.outbox.relay import Relay
from routed.outbox.rows import FIRST_TIME, SECOND, microseconds, position_of
from routed.outbox.store import SendRows, Store
from routed.runtime.invocation import Invocation
from routed.runtime.logs import log

_FIRST_ROWS_OF_A_GROUP, _ROWS_OF_A_PAGE = 10, 500


def sweep(store: Store, invocation: Invocation, seconds: float | None = None) -> dict[str, Any]:
    """Send until nothing is due, or until the invocation's time or `seconds` are over.

    It sends one page for each destination, round after round. So one that fails or has a backlog holds back no other.
    """
    assert invocation.provider is not None
    relay, lane, now = Relay(invocation), invocation.lanes[0], microseconds(invocation.provider.now())
    unfinished = deque(_pages(store, address, now, relay.send) for address in relay.destinations)
    unfinished.append(store.remove_expired_keys(now))
    reason = None
    while unfinished and lane.try_to_start():
        if seconds is not None and relay.sent_count and invocation.deadline.seconds_spent() >= seconds:
            break  # `seconds` applies only once a row has been sent, so stuck groups alone cannot use it up.
        pages = unfinished.popleft()
        try:
            next(pages)
        except StopIteration:
            continue
        except Exception as error:
            reason = log_failure("Some rows of the outbox could not be swept", error)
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


def _pages(store: Store, destination: str, now: int, send: SendRows) -> Iterator[None]:
    """Sweep one destination, and yield after each page. A group that is stuck gets one try, with a few of its rows."""
    yield from store.sweep(destination, now, send)
    # Each sweep starts at another position, so that many stuck groups cannot always use up the time before one.
    start, tried = position_of(str(now)), set[str]()
    halves = (
        store.waiting_groups(destination, now, positions) for positions in (range(start, FIRST_TIME), range(start))
    )
    for page in chain.from_iterable(halves):
        groups, count = sorted(set(page) - tried), _FIRST_ROWS_OF_A_GROUP
        tried.update(groups)
        while groups and (groups := store.send_groups(destination, groups, count, now, send)):
            count = max(_ROWS_OF_A_PAGE // len(groups), _FIRST_ROWS_OF_A_GROUP)
            yield
        yield
