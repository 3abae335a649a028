"""The provider that serves a deployed function's queues."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from math import ceil
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from routed.dead_letters.reading import as_record
from routed.registry.errors import nearest
from routed.registry.event_registry import EventRegistry
from routed.runtime.aws import sqs
from routed.runtime.aws.client import Aws
from routed.runtime.aws.inbox import SqsInbox
from routed.runtime.aws.outputs import sources_in
from routed.runtime.aws.provider import AwsProvider
from routed.runtime.aws.wiring import VARIABLE, Wiring, region_of
from routed.runtime.context import Invocation
from routed.runtime.provider import Failure
from routed.sources.defaults import possible_sources
from routed.work.broker import Delays, Feed, Settings, WorkError, leaving_out, unknown_sources


class SqsBroker:
    def __init__(self, settings: Settings) -> None:
        if not settings.stack:
            raise WorkError("give the deployed stack with --stack, or another broker with --provider.")
        if region := os.environ.get("AWS_REGION"):  # Which ECS sets, and botocore does not read.
            os.environ.setdefault("AWS_DEFAULT_REGION", region)
        self._aws, self._lease = Aws(), settings.lease
        try:
            deployed = sources_in(
                self._aws.client("cloudformation").describe_stacks(StackName=settings.stack)["Stacks"][0]
            )
            function = _meant(settings.function, {each.function for each in deployed})
            self._sources = {each.source: each for each in deployed if each.function == function}
            if not self._sources:
                hint = nearest(settings.function, {each.function for each in deployed})
                raise WorkError(f'{settings.stack} has no function "{settings.function}".{hint}')
            name = next(iter(self._sources.values())).lambda_name
            variables = self._aws.client("lambda").get_function_configuration(FunctionName=name)["Environment"][
                "Variables"
            ]
        except (BotoCoreError, ClientError) as error:
            raise WorkError(f"the stack {settings.stack} cannot be read: {error}") from None
        self.wiring = Wiring(**json.loads(variables.pop(VARIABLE)))
        self.environment: Mapping[str, str] = variables

    def open(self, registries: Sequence[EventRegistry], only: Collection[str]) -> dict[str, Feed]:
        if problems := [*unknown_sources(only, self._sources), *self._problems(registries, only)]:
            raise WorkError("\n".join(problems))
        provider = self.provider(Invocation(None, None))  # type: ignore[arg-type]
        chosen = {name: each for name, each in self._sources.items() if not only or name in only}
        return {name: SqsFeed(provider, str(each.queue), self._lease) for name, each in chosen.items()}

    def provider(self, invocation: Invocation) -> AwsProvider:
        return AwsProvider(self._aws, self.wiring, invocation)

    def close(self) -> None:
        """It holds nothing open."""

    def _problems(self, registries: Sequence[EventRegistry], only: Collection[str]) -> Iterator[str]:
        routes = {
            source.name: route for each in registries for route in each.routes for source in possible_sources(route)
        }
        remedy = leaving_out([name for name, each in self._sources.items() if each.queue])
        for name, deployed in self._sources.items():
            if only and name not in only:
                continue
            if (route := routes.get(name)) is None:
                yield f'the source "{name}" is deployed, but this registry has no route on it. Run the deployed code.'
            elif not deployed.queue:
                subject = f'{route.handler.name} is on the {deployed.kind} source "{name}"'
                yield f"{route.where}: {subject}, which has no queue, so it stays on Lambda. {remedy}"


def _meant(name: str, deployed: Collection[str]) -> str:
    """A folder's name, such as order_sync, stands for the one construct that is called alike, such as OrderSync."""
    alike = [each for each in deployed if re.sub("[_-]", "", each).lower() == re.sub("[_-]", "", name).lower()]
    return alike[0] if len(alike) == 1 else name


class SqsFeed:
    def __init__(self, provider: AwsProvider, arn: str, lease: int) -> None:
        self._arn, self._lease, self._fifo = arn, lease, arn.endswith(".fifo")
        # What a FIFO queue is given back costs a receive, so nothing is taken that does not start at once.
        self.most = 1 if self._fifo else sqs.MAX_ENTRIES
        self._call, self._inbox = provider.call, partial(SqsInbox, provider, arn, self._fifo)

    def receive(self, count: int, seconds: float) -> list[Any]:
        asked = {"MaxNumberOfMessages": min(count, sqs.MAX_ENTRIES), "WaitTimeSeconds": ceil(seconds)}
        wanted = {"AttributeNames": ["All"], "MessageAttributeNames": ["All"], "VisibilityTimeout": self._lease}
        messages = sqs.call_queue(self._call, "receive_message", self._arn, **asked, **wanted).get("Messages", ())
        origin = {"eventSource": "aws:sqs", "eventSourceARN": self._arn, "awsRegion": region_of(self._arn)}
        return [as_record(each) | origin for each in messages]

    def extend(self, records: Sequence[Any]) -> None:
        self.retry_after([(each, self._lease) for each in records])

    def acknowledge(self, records: Sequence[Any]) -> None:
        self._inbox().acknowledge(records)

    def retry_after(self, delays: Delays) -> None:
        self._inbox().retry_after(delays)

    def give_back(self, delays: Delays) -> None:
        """SQS counts every receive, so a copy takes its place. Not if it may have run, or has a place in a group."""
        fresh = [each for each, _ in delays if each["attributes"]["ApproximateReceiveCount"] == "1" and not self._fifo]
        self.acknowledge(copied := self.renew(fresh))
        replaced = set(map(id, copied))
        self.retry_after([each for each in delays if id(each[0]) not in replaced])

    def renew(self, records: Sequence[Any]) -> list[Any]:
        return self._inbox().renew(records)

    def dead_letter(self, failures: Sequence[Failure]) -> list[Failure]:
        return self._inbox().dead_letter(failures)

    def attempts_allowed(self) -> int | None:
        return self._inbox().attempts_allowed()
