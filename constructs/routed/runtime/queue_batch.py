"""Runs a batch of queue messages. A message is acknowledged only by being finished or stored."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from routed.runtime.cursor import Cursor, log
from routed.runtime.invocation import Invocation, out_of_time

if TYPE_CHECKING:
    from routed.runtime.failures import Failure
    from routed.runtime.queue_calls import QueueCalls


class QueueBatch:
    def __init__(self, invocation: Invocation, records: list[Any], reports: bool) -> None:
        self._invocation, self._records, self._reports = invocation, records, reports
        self._arn: str = records[0].get("eventSourceARN") or ""
        self._wired = invocation.wiring is not None
        self._finished: list[Any] = []
        self._failed: list[tuple[Any, Failure]] = []
        self._held: dict[str | None, list[Any]] = {}
        """The FIFO groups that a failure has stopped, each with the messages behind it."""

    @cached_property
    def _fifo(self) -> bool:
        # Not MessageGroupId: fair queues carry one too.
        return self._arn.endswith(".fifo") or getattr(self._invocation.source, "ordered", False)

    @cached_property
    def _calls(self) -> "QueueCalls":
        from routed.runtime.queue_calls import QueueCalls

        return QueueCalls(self._invocation, self._arn, self._fifo)

    def run(self) -> dict[str, Any]:
        invocation, records = self._invocation, self._records
        if self._wired:
            invocation.on_overrun = self._delete_finished
        concurrency = getattr(invocation.source, "concurrency", 1)
        if concurrency > 1 and len(records) > 1:
            from routed.runtime.workers import share_out

            share_out(invocation, records, group_of if self._fifo else id, concurrency, self._work)
        else:
            self._work(records, invocation.cursor)
        invocation.on_overrun = None
        return {"batchItemFailures": [] if len(self._finished) == len(records) else self._settle()}

    def _work(self, records: Iterable[Any], cursor: Cursor) -> None:
        handle, finish, held = self._invocation.handle, self._finished.append, self._held
        for record in self._invocation.paced(records, cursor):
            if held and group_of(record) in held:
                held[group_of(record)].append(record)
                continue
            try:
                handle(record, cursor)
            except Exception as error:
                failure = self._invocation.fail(cursor, error)
            else:
                finish(record)
                continue
            if not self._reports:
                raise failure.raisable()
            self._set_back(record, failure)

    def _set_back(self, record: Any, failure: "Failure") -> None:
        # A FIFO group may go on only once its failed message is safely stored, so that copy cannot wait for the end.
        direct = self._fifo and self._wired and (failure.permanent or self._calls.is_last_attempt(record))
        if direct and self._calls.dead_letter([(record, failure)]):
            self._finished.append(record)
            return
        self._failed.append((record, failure))
        if self._fifo:
            self._held[group_of(record)] = []

    def _settle(self) -> list[dict[str, str]]:
        waiting = len(self._records) - len(self._finished) - len(self._failed)
        held = sum(map(len, self._held.values()))
        if waiting > held:
            log.warning("Time is nearly out: %d messages were not started, and go back to the queue.", waiting - held)
        if held:
            log.warning("%d messages wait behind a failed one of their group.", held)
        if self._wired and self._failed:
            if not self._fifo:
                self._finished += self._calls.dead_letter([each for each in self._failed if each[1].permanent])
            settled = set(map(id, self._finished))
            self._calls.back_off(
                (record, failure, self._held.get(group_of(record), []))
                for record, failure in self._failed
                if id(record) not in settled
            )
        settled = set(map(id, self._finished))
        unsettled = [record for record in self._records if id(record) not in settled]
        if unsettled and not self._reports:
            raise out_of_time(len(unsettled))
        return [{"itemIdentifier": record["messageId"]} for record in unsettled]

    def _delete_finished(self) -> None:
        self._calls.delete(list(self._finished))


def group_of(record: Any) -> str | None:
    group: str | None = (record.get("attributes") or {}).get("MessageGroupId")
    return group
