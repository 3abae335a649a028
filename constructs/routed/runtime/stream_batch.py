"""Runs a batch of one shard's records, in order, and stops at the first that is neither finished nor stored."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from routed.runtime.cursor import log
from routed.runtime.invocation import Invocation, out_of_time

if TYPE_CHECKING:
    from routed.runtime.failures import Failure

REPLAY = "routedReplay"
"""Marks an event that `routed dlq redrive` sends. Its records are stored already, so a failure is only answered."""


class Aggregate(Exception):
    """Raised by a transport whose record holds several, so that each can succeed or be stored on its own."""

    def __init__(self, records: Iterable[Any]) -> None:
        self.records = records


class StreamBatch:
    def __init__(self, invocation: Invocation, records: list[Any], reports: bool, replay: bool = False) -> None:
        self._invocation, self._records, self._reports, self._replay = invocation, records, reports, replay
        self._stores = invocation.wiring is not None and not replay

    def run(self) -> dict[str, Any]:
        invocation, records = self._invocation, self._records
        done, failure = self._work(invocation.paced(records, invocation.cursor))
        invocation.cursor.record = None
        if done == len(records):
            return {"batchItemFailures": []}
        if failure is None:
            log.warning("Time is nearly out: %d records were not started, and will come again.", len(records) - done)
        if not self._reports:
            raise failure.raisable() if failure else out_of_time(len(records) - done)
        if failure and self._stores and done == 0 and len(records) > 1:
            # When retries run out, Lambda sets aside all the rest of the batch. An error makes it halve the batch
            # instead, at no cost in retries, until this record stands alone.
            raise failure.raisable()
        report = {"batchItemFailures": [{"itemIdentifier": invocation.identify(records[done])}]}
        if failure and self._replay:
            return {**report, "reason": failure.reason, "permanent": failure.permanent}
        return report

    def _work(self, records: Iterable[Any]) -> "tuple[int, Failure | None]":
        """How many records are behind us, and what stopped the next."""
        handle, cursor = self._invocation.handle, self._invocation.cursor
        done = 0
        for record in records:
            try:
                handle(record, cursor)
            except Exception as raised:
                error = raised
            else:
                done += 1
                continue
            if failure := self._recover(record, error):
                return done, failure
            done += 1
        return done, None

    def _recover(self, record: Any, error: Exception) -> "Failure | None":
        if isinstance(error, Aggregate):
            return self._work(error.records)[1]
        failure = self._invocation.fail(self._invocation.cursor, error)
        if failure.permanent and self._stores:
            from routed.runtime.failure_objects import store

            return None if store(self._invocation, record, failure) else failure
        return failure
