"""What every place that holds dead letters can do."""

import time
from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Protocol

from routed.letters import DeadLetter

Wanted = Callable[[DeadLetter], bool]
Advance = Callable[[int], None]


@dataclass
class Outcome:
    removed: int = 0
    kept: Counter[str] = field(default_factory=Counter)
    """How many that were wanted are still there, by the cause."""


class Pace:
    def __init__(self, rate: float | None) -> None:
        self.rate, self._next = rate, 0.0

    def wait(self, count: int) -> None:
        """Call before sending `count` messages."""
        if self.rate:
            time.sleep(max(self._next - time.monotonic(), 0))
            self._next = time.monotonic() + count / self.rate


class Store(Protocol):
    @property
    def unseen(self) -> int:
        """After a pass: about how many dead letters it could not reach."""

    def count(self) -> int: ...

    def letters(self, advance: Advance) -> Generator[DeadLetter, None, None]:
        """Removes nothing."""

    def redrive(self, wanted: Wanted, pace: Pace, advance: Advance) -> Outcome: ...

    def purge(self, wanted: Wanted, advance: Advance) -> Outcome: ...
