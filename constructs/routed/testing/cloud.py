"""The resources that the construct would create for a set of functions, and the loop that runs them."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from routed.offline import ACCOUNT, REGION
from routed.plan.consumer import Consumer
from routed.plan.contracts import disagreement
from routed.registry.errors import RegistryError
from routed.registry.sources import UNSCHEDULED, Event, Source
from routed.runtime.failures import Failure
from routed.runtime.wiring import Wiring, destination_id, resource_name
from routed.testing.clock import Chaos, Clock
from routed.testing.errors import HarnessError
from routed.testing.function import Function
from routed.testing.queues import FakeQueue, QueuePoller
from routed.testing.schedules import Scheduler
from routed.testing.services import FakeAws
from routed.testing.streams import StreamPoller

Poller = QueuePoller | StreamPoller | Scheduler
MAX_HOPS = 100
_DEEP_HOPS, _DEEP_ALLOWANCE = 5, 20_000
"""A loop that multiplies would exhaust memory long before MAX_HOPS, so messages this many hops deep are counted too."""
_ON_DEMAND_SHARDS = 4
_ARNS = {"topic": "sns:{}:{}:", "stream": "kinesis:{}:{}:stream/", "event": "events:{}:{}:event-bus/"}


class Published(NamedTuple):
    function: Function
    arn: str
    key: Any
    body: str | bytes


class Cloud:
    def __init__(self, functions: Sequence[Function], clock: Clock, chaos: Chaos) -> None:
        self.clock, self._chaos = clock, chaos
        self.aws = FakeAws(self)
        self.failures: list[Failure] = []
        self.published: list[Published] = []
        self.pollers: list[Poller] = []
        self.queues: dict[str, FakeQueue] = {}
        self.buckets: dict[str, dict[str, bytes]] = {}
        self.shard_counts: dict[str, int] = {}
        self._listeners: dict[Hashable, list[Any]] = {}
        self._arns: dict[Hashable, str] = {}
        self._running: tuple[Function, int] | None = None
        self._entered: Function | None = None
        self._modules = ExitStack()
        self._deep_allowance = 0
        self._loop: str | None = None
        _check_agreement(functions)
        for function in functions:
            self._deploy(function)

    def arn(self, function: Function, source: Source) -> str:
        """Of the resource behind a declaration, which is made on first mention."""
        place = destination_id(source), function.name if source.private and source.kind == "queue" else None
        if place not in self._arns:
            name = self._physical(str(source.resource))
            if source.kind == "queue":
                self._arns[place] = self._new_queue(name, getattr(source, "fifo", False)).arn
            else:
                service = _ARNS.get(source.kind, "dynamodb:{}:{}:table/").format(REGION, ACCOUNT)
                self._arns[place] = f"arn:aws:{service}{name}{'.fifo' * getattr(source, 'fifo', False)}"
                self.shard_counts[self._arns[place]] = getattr(source, "shards", 1) or _ON_DEMAND_SHARDS
        return self._arns[place]

    def listeners(self, address: Hashable) -> list[Any]:
        return self._listeners.get(address, [])

    def note(self, arn: str, key: Any, body: str | bytes) -> int:
        """Count a message that is being sent, and return its hops."""
        if self._running is None:
            self._deep_allowance += 20
            return 0
        function, hops = self._running
        self.published.append(Published(function, arn, key, body))
        self._deep_allowance -= hops >= _DEEP_HOPS
        if hops >= MAX_HOPS or self._deep_allowance < -_DEEP_ALLOWANCE:
            self._loop = (
                f'{function.name} is still publishing to "{resource_name(arn).rpartition("-")[0]}" after {hops} hops'
            )
        return hops + 1

    @contextmanager
    def running(self, function: Function, hops: int) -> Iterator[None]:
        if self._entered is not function:  # Swapping modules is slow, so they stay until another function runs.
            self._modules.close()
            self._modules.enter_context(function.modules.active())
            self._entered = function
        self._running = function, hops
        try:
            yield
        finally:
            self._running = None

    def rest(self) -> None:
        """Give the test its own modules back."""
        self._modules.close()
        self._entered, self._deep_allowance = None, 0

    def next_due(self) -> float | None:
        return min((due for poller in self.pollers if (due := poller.next_due()) is not None), default=None)

    def settle(self) -> None:
        """Run until nothing more is due now."""
        while (due := self.next_due()) is not None and due <= self.clock.seconds:
            for poller in self.pollers:
                while (due := poller.next_due()) is not None and due <= self.clock.seconds:
                    poller.step()
                    if self._loop:
                        loop, self._loop = self._loop, None
                        raise HarnessError(f"endless publishing loop: {loop}. Give the chain of messages an end.")

    def _deploy(self, function: Function) -> None:
        plan, polled, buckets = function.plan, {}, {}
        for name, consumer in plan.consumers.items():
            if consumer.source.family == "queue":
                polled[name] = self._poll_queue(function, consumer).name
            elif consumer.source.family == "stream":
                poller = StreamPoller(function, consumer, self.clock, self._chaos)
                polled[name], buckets[name] = resource_name(self._listen(poller)), self._physical(name)
                self.buckets[buckets[name]] = poller.bucket
        # Also without a schedule: the construct's schedules= may name any route that has no source.
        scheduled = plan.consumers.get(UNSCHEDULED.name) or Consumer(function.name, UNSCHEDULED, (), 0)
        self.pollers.append(Scheduler(function, scheduled, self.clock, self._chaos))
        destinations = {destination_id(each.source): self.arn(function, each.source) for each in plan.publications}
        function.deploy(self, Wiring(polled, buckets, destinations, table=self._physical("idempotency")))

    def _poll_queue(self, function: Function, consumer: Consumer) -> FakeQueue:
        if consumer.source.kind == "queue":
            arn = self.arn(function, consumer.source)
            if others := self.listeners(arn):
                both = f"{others[0].consumer.where} and {consumer.where}"
                raise RegistryError(f"{consumer.source.label} has two consumers, at {both}. Keep one, or use a Topic.")
            queue = self.queues[resource_name(arn)]
        else:
            queue = self._new_queue(self._physical(consumer.source.name), consumer.fifo)
        self._listen(QueuePoller(function, consumer, queue, self._chaos, self.failures))
        return queue

    def _listen(self, poller: QueuePoller | StreamPoller) -> str:
        self.pollers.append(poller)
        function, consumer = poller.function, poller.consumer
        arn = self.arn(function, consumer.source)
        rules: list[Hashable] = [
            (self.arn(function, event), event.source, event.detail_type) for event, _ in consumer.declarations(Event)
        ]
        for address in rules or [arn]:
            self._listeners.setdefault(address, []).append(poller)
        return arn

    def _new_queue(self, name: str, fifo: bool) -> FakeQueue:
        dead_letters = FakeQueue(f"{name}-dead", fifo, self.clock)
        queue = FakeQueue(name, fifo, self.clock, dead_letters)
        self.queues |= {queue.name: queue, dead_letters.name: dead_letters}
        return queue

    def _physical(self, name: str) -> str:
        return f"{name.replace('/', '_')}-{self.clock.serial()}"


def _check_agreement(functions: Sequence[Function]) -> None:
    first: dict[str | None, tuple[Source, str]] = {}
    for source, where in (each for function in functions for each in function.plan.declarations()):
        if not source.private and (
            problem := disagreement(source, where, *first.setdefault(source.resource, (source, where)))
        ):
            raise RegistryError(problem)
