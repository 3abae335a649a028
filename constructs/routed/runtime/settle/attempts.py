"""What every way of settling shares about attempts: their reasons and their spacing."""

from math import inf
from zlib import crc32

from routed.registry.delivery import Retry
from routed.registry.errors import RoutedError
from routed.runtime.provider import Failure

EXHAUSTED = "its attempts ran out"
TIMED_OUT = "it timed out: the handler was still running when the function's time was up"
KILLED = "it ended its process: the handler exited, crashed, ran out of memory or never let another thread run"
FIRST_DELAY, LONGEST_DELAY = 30, 900
HAND_BACK_SECONDS = 3
"""Past the end of this invocation, even from the start of its margin."""
UNLIMITED = 1 << 30


class Cut(RoutedError):
    """Stands for an attempt that never came back."""

    safe = True


def age(sent_at: float | None, now: float) -> float:
    return inf if sent_at is None else now - sent_at


def narrowed(records: int, setbacks: int) -> int:
    """How many may share a fate after so many shared failures: a tenth each time, so that the bad one is soon alone."""
    return max(int(records // 10 ** min(setbacks, 9)), 1) if setbacks else UNLIMITED


def as_final(failure: Failure) -> Failure:
    """With the reason that its dead letter gets."""
    as_it_is = failure.permanent or isinstance(failure.error, Cut)
    return failure if as_it_is else failure._replace(reason=f"{EXHAUSTED}; the last: {failure.reason}")


def asked_delay(failure: Failure) -> float | None:
    return failure.error.after if isinstance(failure.error, Retry) else None


def back_off(name: str, attempt: int) -> float:
    # Jitter from the message's id spreads a burst as well as a random number does, and repeats in tests.
    return round(min(FIRST_DELAY << min(attempt - 1, 10), LONGEST_DELAY) * (1 - jitter(name, attempt) / 5))


def jitter(name: str, attempt: int) -> float:
    return crc32(f"{name}/{attempt}".encode()) / 2**32
