"""Takes a batch through the dispatcher as Lambda would, and acts on its answer."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from routed.registry.event_registry import EventRegistry
from routed.runtime.aws.client import Aws
from routed.runtime.aws.sending import random_id
from routed.runtime.context import Invocation
from routed.runtime.dispatcher import Dispatcher
from routed.runtime.provider import Provider
from routed.runtime.route.decoding import parse
from routed.runtime.route.services import at_once
from routed.runtime.settle.attempts import as_final, back_off
from routed.runtime.tracebacks import log_background_failure
from routed.work.broker import Broker
from routed.work.leases import LeasedInbox, Leases
from routed.work.turns import Job, Turns

CALL_RETRY_SECONDS = 60


class Context:
    """In the place of Lambda's. Its time never runs out."""

    function_version, memory_limit_in_mb = "$LATEST", 0
    invoked_function_arn = log_group_name = log_stream_name = ""

    def __init__(self, function_name: str, turns: Turns, job: Job) -> None:
        self.function_name, self.aws_request_id, self._turns, self._job = function_name, random_id(), turns, job

    def get_remaining_time_in_millis(self) -> int:
        return 900_000

    @property
    def is_stopping(self) -> bool:
        """Whether no further record is to start."""
        return self._job.is_cut or (self._turns.is_stopping and not self._job.must_run)


class _NoLambda(Aws):
    def watch(self, invocation: Invocation) -> None:
        """Nothing times out."""

    def record(self, invocation: Invocation) -> None:
        """Nothing would make metrics of its lines."""


@dataclass
class _Run:
    job: Job
    leases: Leases
    invocations: list[Invocation] = field(default_factory=list)


_run: ContextVar[_Run] = ContextVar("routed_run")


class Runner:
    def __init__(
        self,
        registries: Sequence[EventRegistry],
        broker: Broker,
        function: str,
        turns: Turns,
        notes_folder: Path | None,
    ) -> None:
        self._broker, self._function, self._turns, aws = broker, function, turns, _NoLambda(notes_folder)
        self._dispatcher = Dispatcher(
            *registries, report_batch_item_failures=True, wiring=broker.wiring, aws=aws, provider_for=self._provider
        )
        self.wires, self.notes = self._dispatcher.wires, aws.notes

    def run(self, job: Job, leases: Leases) -> None:
        _run.set(run := _Run(job, leases))
        answer = self._answer_call if self.wires[job.source].source.settles == "reply" else self._answer_batch
        answer(run, leases)
        leases.let_go(job.records)

    def close(self) -> bool:
        """Ends the process's services. Whether they ended well."""
        if error := at_once(self._dispatcher.services.process.close(None, on_loop=False)):
            log_background_failure(error)
        return not error

    def _answer_batch(self, run: _Run, leases: Leases) -> None:
        records = run.job.records
        try:
            response = self._dispatcher(
                {"Records": [*map(dict, records)]}, Context(self._function, self._turns, run.job)
            )
        except Exception as error:  # Of a decorator.
            log_background_failure(error)
            leases.put_back([(each, back_off(each["messageId"], deliveries(each))) for each in records], have_run=True)
        else:
            unsettled = {each["itemIdentifier"] for each in response["batchItemFailures"]}
            leases.acknowledge(
                [each for each in records if each["messageId"] not in unsettled] if unsettled else records
            )

    def _answer_call(self, run: _Run, leases: Leases) -> None:
        """For a source that on Lambda is an asynchronous invocation, with Lambda's retries."""
        [record], source = run.job.records, self.wires[run.job.source].source
        try:
            self._dispatcher(parse(record["body"]), Context(self._function, self._turns, run.job))
        except Exception as error:
            failures = [
                as_final(it._replace(id=record["messageId"], record=record))
                for each in run.invocations
                for it in each.failures
            ]
            if not failures:
                log_background_failure(error)
            is_last = deliveries(record) >= source.values()["max_attempts"]
            if not (is_last and leases.trying("store a dead letter", leases.feed.dead_letter, failures[-1:])):
                return leases.put_back([(record, CALL_RETRY_SECONDS * min(deliveries(record), 10))], have_run=True)
        return leases.acknowledge([record])

    def _provider(self, invocation: Invocation) -> Provider:
        (run := _run.get()).invocations.append(invocation)
        invocation.inbox = LeasedInbox(run.leases, invocation, lambda: invocation.context.is_stopping)
        run.job.shed = lambda: None if (shed := invocation.shed) is None else shed()
        invocation.is_alone = run.job.is_suspect
        return self._broker.provider(invocation)


def deliveries(record: Any) -> int:
    return int(record["attributes"]["ApproximateReceiveCount"])
