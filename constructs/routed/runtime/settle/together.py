"""Runs records whose outcomes depend on each other, because they share a `Batch` call or a shared service.

A shared service is a generator with the scope "invocation", such as one transaction for many messages. It is a gate of
every record that has used it.

If several records fail together, none is known to be the cause. Such a shared failure dead-letters none of them. They
are delivered again in smaller batches, until the bad one is alone.
"""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from routed.registry.batch import Batch
from routed.registry.delivery import Deferred, Reject
from routed.runtime.errors import FATAL
from routed.runtime.failures import Redactor, shared_failures
from routed.runtime.grouping import grouped
from routed.runtime.invocation import Lane
from routed.runtime.ledger import UNLIMITED, Entry, batch_size_after, in_batches
from routed.runtime.logs import log
from routed.runtime.message import Message
from routed.runtime.provider import Failure
from routed.runtime.route.compiled import CompiledRoute, Routed
from routed.runtime.route.router import Router
from routed.runtime.settle.attempt import (
    attempt,
    failure_of,
    messages_in,
    prepare_for_suspect,
    send_parcels_before_failure,
    send_parcels_if_due,
)
from routed.runtime.settle.decisions import HAND_BACK_SECONDS
from routed.runtime.steps import run_here

MAX_TEXT_LENGTH = 8 * 1024 * 1024
"""A call or a transaction takes no more records once their bodies are this long. Lambda's events are shorter than
this, so only compressed bodies and a worker's largest batches get here."""
_NOT_HANDLED = Deferred("its batch did not handle it", after=HAND_BACK_SECONDS)


class _Error(NamedTuple):
    error: BaseException
    message: Message | None
    """The message that the log names for it."""
    is_shared: bool = False


def run_together(router: Router, lane: Lane, entries: Iterable[Entry]) -> None:
    try:
        for batch in in_batches(entries):
            waiting = deque(batch)
            while waiting:
                _BatchRun(router, lane, batch).run(waiting)
    except FATAL as ending:  # A process that ends loses its connections, so its transactions roll back too.
        for scope in lane.shared_scopes:
            run_here(scope.close(ending))
        raise


class _BatchRun:
    """Runs the next records of one batch: those of one transaction, or as many as a `Batch` handler may get."""

    def __init__(self, router: Router, lane: Lane, batch: list[Entry]) -> None:
        self._router = router
        self._lane = lane
        self._ledger = lane.invocation.ledger
        self._batch = batch
        self._messages: dict[Entry, list[Routed]] = {}
        """The valid messages of each record. They are kept to the end, since any error may quote any of them."""
        self._text_length = 0
        self._errors: dict[Entry, _Error] = {}
        """The ledger hears of an error only after the outcomes of the records before it, which may hold it back."""
        self._redactor = Redactor([])

    def run(self, waiting: deque[Entry]) -> None:
        """Take records from `waiting`, and run them. If time is out, empty `waiting` without running them."""
        while waiting and self._text_length < MAX_TEXT_LENGTH:
            # A `Batch` handler needs all its payloads first. Otherwise each record is validated just before it runs.
            count = len(waiting) if self._router.takes_batches else 1
            if not self._try_to_start(count):
                waiting.clear()
            elif validated := self._validate(waiting, count):
                self._run_calls(validated, rollbacks=0)
            if not self._has_open_services():
                break
        self._end_transaction()
        self._errors.clear()  # Their tracebacks point back here, and that cycle would keep the payloads in memory.

    def _validate(self, waiting: deque[Entry], count: int) -> list[Entry]:
        """If one message of a record is invalid, the record has failed, and none of them runs."""
        lane, validated = self._lane, list[Entry]()
        lane.entries = validated
        while waiting and len(validated) < count and self._text_length < MAX_TEXT_LENGTH:
            entry = waiting.popleft()
            if entry.is_suspect and len(self._batch) == 1:
                prepare_for_suspect(lane, entry)
            if not entry.is_undecided:
                continue
            validated.append(entry)
            try:
                self._messages[entry] = list(messages_in(self._router, lane, entry.record))
            except FATAL:
                raise
            except BaseException as error:
                self._messages[entry] = []
                self._errors[entry] = _Error(error, lane.message)
            if lane.message is not None:
                self._text_length += lane.message.text_length
        self._redactor = Redactor(_all_messages(self._messages, self._errors))
        return validated

    def _run_calls(self, entries: list[Entry], rollbacks: int) -> None:
        """Make the handler calls for some records. The caller has checked that there is time for the first call."""
        # After one rollback, the other items run again in one call. After more, they run in ever smaller calls.
        # Otherwise a batch with many bad items would be run once for each of them.
        max_size = batch_size_after(len(entries), rollbacks - 1) if rollbacks > 1 else UNLIMITED
        if pacer := self._lane.invocation.pacer:
            longest_array = max(len(self._messages[entry]) or 1 for entry in entries)
            max_size = min(max_size, max(pacer.max_call_size // longest_array, 1))
        for index, planned in enumerate(self._plan_calls(entries, max_size)):
            if index > 0 and not self._try_to_start(len(planned)):
                return
            self._run_call(planned, rollbacks)

    def _plan_calls(self, entries: list[Entry], max_size: int) -> list[list[Entry]]:
        """Return the records for each call, in the order of the calls. One that is not for a batch has its own."""
        if len(entries) == 1:
            return [entries]
        if self._ledger.is_ordered:
            calls = self._consecutive_runs(entries)
        else:
            by_route = grouped(entries, self._batch_route)
            calls = [[entry] for entry in by_route.pop(None, [])] + list(by_route.values())
        return [call[start : start + max_size] for call in calls for start in range(0, len(call), max_size)]

    def _consecutive_runs(self, entries: list[Entry]) -> list[list[Entry]]:
        """Where order matters, a batch is a run of consecutive records for one route.

        A record that was rejected or dropped holds back no other, so it does not end a run. It only keeps its place.
        """
        calls: list[list[Entry]] = []
        run_route = None
        for entry in entries:
            route, failed = self._batch_route(entry), self._errors.get(entry)
            only_keeps_place = isinstance(failed.error, Reject) if failed else not self._messages[entry]
            if run_route is not None and (route is run_route or only_keeps_place):
                calls[-1].append(entry)
            else:
                calls.append([entry])
                run_route = route
        return calls

    def _batch_route(self, entry: Entry) -> CompiledRoute | None:
        """Return the `Batch` route that takes all the messages of a record, if there is one."""
        messages = self._messages[entry]
        if not messages or entry in self._errors:
            return None
        route = messages[0][0]
        for other_route, _ in messages:
            if other_route is not route:
                return None
        return route if route.takes_batch else None

    def _run_call(self, planned: list[Entry], rollbacks: int) -> None:
        lane, ledger = self._lane, self._ledger
        runnable = [entry for entry in planned if self._messages[entry] and entry not in self._errors]
        if len(runnable) > 1:
            self._end_transaction_before(self._messages[runnable[0]][0][0])
        started = [entry for entry in planned if ledger.start(entry)]
        lane.entries = runnable = [entry for entry in runnable if entry.is_undecided] if started else []

        error, must_run_again = None, False
        if len(runnable) > 1:
            error, must_run_again = self._call_with_several(runnable)
        elif runnable:
            error = run_here(attempt(lane, self._calls_for(runnable[0])))
            if error is not None:
                self._errors[runnable[0]] = _Error(error, lane.message)
        if must_run_again:
            self._end_transaction()
            if self._try_to_start(len(runnable)):
                self._run_calls(started, rollbacks + 1)
                return
            self._share_error(runnable, _NOT_HANDLED)

        failed = [entry for entry in started if entry in self._errors]
        for entry in started:
            if entry not in self._errors:
                ledger.mark_handled(entry)
        was_rolled_back = any(scope.error is not None for scope in lane.shared_scopes)
        if failed or was_rolled_back or not self._has_open_services():
            must_roll_back = any(route.has_shared_service for entry in runnable for route, _ in self._messages[entry])
            self._end_transaction(error if must_roll_back else None, failed)
            send_parcels_if_due(lane, planned[-1])

    def _calls_for(self, entry: Entry) -> Iterator[Routed]:
        """Yield the messages of one record, with neighbours for a `Batch` route joined. A failed item fails it."""
        for route, neighbours in groupby(self._messages[entry], key=itemgetter(0)):
            self._end_transaction_before(route)
            if not entry.is_undecided:
                return
            self._lane.entries = [entry]
            if not route.takes_batch:
                yield from neighbours
                continue
            message = Message.for_batch([item for _, item in neighbours])
            yield route, message
            batch: Batch[Any] = message.payload
            self._discard_sends_behind_failure(batch, [entry] * len(batch))
            if batch.first_error is not None:
                raise batch.first_error
            if batch.unmarked():  # A smaller batch cannot help, because a record is never split.
                raise RuntimeError("the Batch handler left this message, or an element of its array, unmarked")

    def _end_transaction_before(self, route: CompiledRoute) -> None:
        """What a route writes or publishes outside the open transaction must not overtake what is inside it."""
        if not route.has_shared_service and (self._ledger.is_ordered or self._lane.invocation.publishers.outbox):
            self._end_transaction()

    def _call_with_several(self, entries: list[Entry]) -> tuple[BaseException | None, bool]:
        """Call one `Batch` handler, and read its marks.

        Return what it raised, and whether a failed item has rolled it back, so that the others must run again.
        """
        route = self._messages[entries[0]][0][0]
        items = [item for entry in entries for _, item in self._messages[entry]]
        owners = [entry for entry in entries for _ in self._messages[entry]]
        message = Message.for_batch(items)
        error = run_here(attempt(self._lane, [(route, message)]))
        batch: Batch[Any] = message.payload

        if message.is_rolled_back:
            # Only the first failure counts. After it, a database may have refused every later item of the transaction.
            for index, item_error in batch.failures.items():
                if item_error is batch.first_error:
                    self._errors[owners[index]] = _Error(item_error, items[index])
                    return error, True
        if error is None and not message.is_handled:
            error = TypeError(
                "middleware skipped a Batch handler or swallowed its error, but it sees only the first message"
            )
        if error is not None:
            self._share_error(entries, error)
            return error, False

        for index, item_error in batch.failures.items():
            self._errors.setdefault(owners[index], _Error(item_error, items[index]))
        unmarked = batch.unmarked()
        self._share_error([owners[index] for index in unmarked], _NOT_HANDLED)
        self._discard_sends_behind_failure(batch, owners)
        if unmarked and batch.failures and not batch.has_done_marks:
            log.warning(
                "%s failed an item and marked none as done, so the other %d will be delivered again. "
                "If they were handled, call batch.done_many(batch) before returning.",
                route.handler_name,
                len(unmarked),
            )
        return None, False

    def _discard_sends_behind_failure(self, batch: Batch[Any], owners: list[Entry]) -> None:
        """Where order matters, what an item behind a failed one has published must not leave first.

        So that later item's record must run again, even if the failed one is dead-lettered at once.
        """
        lane, ledger = self._lane, self._ledger
        waiting = [*lane.parcels, *(parcel for scope in lane.shared_scopes for parcel in scope.parcels)]
        parcels = [parcel for parcel in waiting if parcel.entries is lane.entries]
        if not (ledger.is_ordered and parcels):
            return
        failed_indexes = {index for index, error in batch.failures.items() if not isinstance(error, Reject)}
        failed_indexes.update(batch.unmarked())
        held_indexes, failed_in_group = set(), dict[Hashable, Entry]()
        for index, entry in enumerate(owners):
            group = ledger.group_of(entry)
            if group in failed_in_group:
                held_indexes.add(index)
                if entry is not failed_in_group[group]:
                    ledger.hold(entry)
            elif index in failed_indexes:
                failed_in_group[group] = entry
        for parcel in parcels:
            parcel.discard_for_items(lambda item: not held_indexes.isdisjoint(item.indexes))

    def _share_error(self, entries: Iterable[Entry], error: BaseException, is_shared: bool = True) -> None:
        for entry in entries:
            self._errors.setdefault(entry, _Error(error, self._messages[entry][0][1], is_shared))

    def _has_open_services(self) -> bool:
        return any(scope.finalizers for scope in self._lane.shared_scopes)

    def _try_to_start(self, messages: int) -> bool:
        ms_to_commit = self._lane.invocation.deadline.margin_ms if self._has_open_services() else 0
        return self._lane.try_to_start(ms_to_commit, messages)

    def _end_transaction(self, error: BaseException | None = None, failed: Sequence[Entry] = ()) -> None:
        """End the shared services, with `error` thrown into them if there is one. Then fail the records that failed."""
        lane, undone = self._lane, list[Entry]()
        scopes, lane.shared_scopes = lane.shared_scopes, []
        for scope in scopes:
            lane.entries = list(dict.fromkeys(scope.users))
            run_here(scope.close(error))
            if scope.error is None:
                self._ledger.pass_gate(scope.users, scope)
            else:
                self._share_error(scope.users, scope.error, is_shared=len(self._batch) > 1)
                undone += scope.users
                if self._ledger.is_ordered:  # Middleware has retried in a later transaction, which must not overtake.
                    error = scope.error
            for parcel in scope.parcels:
                if scope.error is not None:
                    parcel.discard()
                lane.add_parcel(parcel)
        lane.entries = ()
        self._ledger.release_claims(*undone)
        if undone or failed:
            self._fail(sorted({*undone, *failed}, key=lambda entry: entry.place))

    def _fail(self, entries: list[Entry]) -> None:
        send_parcels_before_failure(self._lane)
        shared = self._log_shared_failures([entry for entry in entries if entry.is_undecided])
        for entry in entries:
            if entry.is_undecided:
                error, self._lane.message, _ = self._errors[entry]
                failure = shared.get(entry) or failure_of(self._router, self._lane, entry.record, error, self._redactor)
                self._ledger.fail(entry, failure)

    def _log_shared_failures(self, entries: list[Entry]) -> dict[Entry, Failure]:
        """Log each shared error once, and return the failure of each record that it affects."""
        failures: dict[Entry, Failure] = {}
        sharing = [entry for entry in entries if self._errors[entry].is_shared]
        for affected in grouped(sharing, lambda entry: id(self._errors[entry].error)).values():
            error = self._errors[affected[0]].error
            if isinstance(error, Deferred):  # Nothing has gone wrong for these.
                failures |= {entry: Failure(entry.record, None, error, str(error), shared=True) for entry in affected}
            else:
                keys = {entry.record: self._messages[entry][0][1].key for entry in affected}
                failures |= zip(
                    affected, shared_failures(self._lane.invocation, keys, error, self._redactor), strict=True
                )
        return failures


def _all_messages(valid: dict[Entry, list[Routed]], errors: dict[Entry, _Error]) -> Iterator[Message]:
    yield from (message for messages in valid.values() for _, message in messages)
    yield from (error.message for error in errors.values() if error.message is not None)
