"""Keeps idempotency keys open until `wrap` decorators have returned, and until what a handler published has left.

A key that was completed too early would make the redelivery skip work that never happened.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from routed.runtime.errors import FATAL


class Claim(NamedTuple):
    """An idempotency key whose handler has returned. Other deliveries with that key wait until it is ended."""

    result: Any
    complete: Callable[[], None]
    """Remember the key, so that later deliveries are skipped."""
    release: Callable[[], None]
    """Forget the key, so that the next delivery runs."""


class OpenClaims:
    """The claims of one call through the decorators, or else of one run of an invocation's records."""

    def __init__(self) -> None:
        self._keys_by_record: dict[str, list[str]] = {}
        self.by_key: dict[str, Claim] = {}
        """A duplicate in the same call finds its key here. It is skipped, and shares the first one's outcome."""

    def add(self, record_id: str, key: str, claim: Claim) -> None:
        self._keys_by_record.setdefault(record_id, []).append(key)
        self.by_key[key] = claim

    def release(self, record_ids: Collection[str] | None = None) -> None:
        """Release the claims of some records, or by default of all."""
        _end(claim.release for claim in self._take(record_ids))

    def complete(self, record_ids: Collection[str]) -> None:
        _end(claim.complete for claim in self._take(record_ids))

    @contextmanager
    def ended_with_block(self) -> Iterator[None]:
        """Complete all claims if the block ends, and release them if it raises."""
        try:
            yield
        except FATAL:
            raise
        except BaseException:
            self.release()
            raise
        _end(claim.complete for claim in self._take(None))

    def _take(self, record_ids: Collection[str] | None) -> list[Claim]:
        chosen = list(self._keys_by_record if record_ids is None else record_ids)
        return [self.by_key.pop(key) for record_id in chosen for key in self._keys_by_record.pop(record_id, [])]


def _end(calls: Iterable[Callable[[], None]]) -> None:
    """A claim that cannot be ended expires with the invocation. That can repeat a message, but cannot lose one."""
    for call in calls:
        try:
            call()
        except Exception as error:
            log = logging.getLogger("routed")
            log.warning("An idempotency key could not be updated (%s), so a duplicate may run.", type(error).__name__)
