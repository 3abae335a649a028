"""The Lambda handler."""

from typing import Any

from routed.registry.event_registry import Registry, as_registry
from routed.runtime.aws import Aws
from routed.runtime.calls import Services
from routed.runtime.invocation import Invocation
from routed.runtime.queue_batch import QueueBatch
from routed.runtime.selection import POLLED, Sources, origin_of
from routed.runtime.stream_batch import REPLAY, StreamBatch
from routed.runtime.transports import Transport
from routed.runtime.wiring import Wiring


class Dispatcher:
    """Routes Lambda events to the handlers of `registries`.

    Without `wiring`, which RoutedFunction supplies, it calls no AWS API. Any failure then raises, unless
    `report_batch_item_failures` says that the event source mapping reads a report: one that does not would delete
    the failed messages.
    """

    def __init__(
        self,
        *registries: Registry,
        report_batch_item_failures: bool = False,
        wiring: Wiring | None = None,
        aws: Aws | None = None,
    ) -> None:
        self.services = Services()
        self._sources = Sources(map(as_registry, registries), self.services, wiring)
        self._reports = report_batch_item_failures
        self._wiring, self._aws = wiring, aws or Aws()

    def __call__(self, event: Any, context: Any = None) -> Any:
        origin = origin_of(event)
        if origin not in POLLED:
            return self._receive(*self._sources.direct(event), context)
        records = event["Records"]
        transport = self._sources.polled(origin, records[0].get("eventSourceARN") or "")
        invocation = Invocation(transport, transport.identify, context, self._wiring, self._aws)
        if transport.source.family == "queue":
            return invocation.run(QueueBatch(invocation, records, self._reports).run)
        return invocation.run(StreamBatch(invocation, records, self._reports, REPLAY in event).run)

    def _receive(self, transport: Transport, messages: list[Any], context: Any) -> Any:
        """Direct deliveries have no report: a failure raises."""

        def identify(record: list[Any]) -> str:
            about = record[0].get("Sns", record[0]) if isinstance(record[0], dict) else {}
            given = None if transport.source.kind == "invoke" else about.get("MessageId") or about.get("id")
            return given if isinstance(given, str) and not given.startswith("<aws.") else invocation.request_id

        def work() -> Any:
            result, cursor = None, invocation.cursor
            for message in messages:
                cursor.record = [message]  # Wrapped, because a request may be None.
                try:
                    result = transport.receive(message, cursor)
                    continue
                except Exception as error:
                    failure = invocation.fail(cursor, error)
                raise failure.raisable()
            return result if transport.source.kind == "invoke" else None

        invocation = Invocation(transport, identify, context, self._wiring, self._aws)
        return invocation.run(work)
