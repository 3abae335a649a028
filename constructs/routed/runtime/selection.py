"""Tells which of a function's sources an event came from."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from routed.registry.errors import DispatchError, RegistryError, quoted, refuse
from routed.registry.event_registry import EventRegistry
from routed.registry.routes import RouteSet
from routed.registry.sources import DEFAULT_QUEUE, UNSCHEDULED, Source
from routed.runtime.calls import Bound, Services
from routed.runtime.transports import Transport, transport_class
from routed.runtime.wiring import Wiring, resource_name

POLLED = ("aws:sqs", "aws:kinesis", "aws:dynamodb")


class Sources:
    def __init__(self, registries: Iterable[EventRegistry], services: Services, wiring: Wiring | None) -> None:
        self._wiring = wiring
        self._declared: dict[str, Source] = {}
        self._routes: dict[str, list[Bound]] = {}
        self._unplaced: list[Bound] = []
        self._transports: dict[str, Transport] = {}
        self._by_arn: dict[tuple[str, str], Transport] = {}
        admitted = RouteSet()
        for registry in registries:
            for route in registry.routes:
                try:
                    admitted.add(route)
                except RegistryError as error:
                    refuse(route.where, error)
                bound = Bound(route, registry, services, wiring is not None and wiring.metrics)
                source = route.source or DEFAULT_QUEUE
                self._routes.setdefault(source.name, []).append(bound)
                if route.source is None:
                    self._unplaced.append(bound)
                if route.source is not None or source.name not in self._declared:
                    self._declared[source.name] = source

    def polled(self, origin: str, arn: str) -> Transport:
        """The source of a batch that Lambda polled."""
        found = self._by_arn.get((origin, arn))
        if found is None:
            found = self._by_arn[origin, arn] = self._transport(self._polled(origin, arn))
        return found

    def direct(self, event: Any) -> tuple[Transport, list[Any]]:
        """The source of an event that was delivered directly, and the messages in it."""
        origin = origin_of(event)
        if origin == "aws:sns":
            topic = resource_name(event["Records"][0].get("Sns", {}).get("TopicArn", ""))
            if self._unplaced and not self._of_kind("topic"):
                return transport_class("topic")(DEFAULT_QUEUE, self._unplaced), event["Records"]
            return self._transport(self._choose(self._of_kind("topic"), topic, origin)), event["Records"]
        if origin == "aws:s3":
            return self._blob(event["Records"][0].get("s3")), event["Records"]
        if origin is None and isinstance(event, dict) and isinstance(event.get("detail-type"), str):
            if transport := self._of_event(event):
                return transport, [event]
        elif origin is None and self._of_kind("invoke"):
            return self._transport(self._of_kind("invoke")[0]), [event]
        shape = f"records from {origin}" if origin else "an event of no known shape"
        raise DispatchError(f"this function has no source for {shape}. Its sources are {quoted(self._declared)}.")

    def _of_event(self, event: dict[str, Any]) -> Transport | None:
        events = [self._transport(source) for source in self._of_kind("event")]
        for transport in (*events, self._ticks):
            if transport.claims(event):
                return transport
        if event.get("source") == "aws.s3" and self._of_kind("blob"):
            return self._blob(event.get("detail"))
        if "source" not in event and self._of_kind("invoke"):
            return self._transport(self._of_kind("invoke")[0])
        if events and event.get("source") != "aws.scheduler":
            return events[0]
        return self._ticks if self._ticks.routes else None

    @cached_property
    def _ticks(self) -> Transport:
        scheduled = [bound for source in self._of_kind("schedule") for bound in self._routes[source.name]]
        return transport_class("schedule")(UNSCHEDULED, [*self._unplaced, *scheduled])

    def _blob(self, about: Any) -> Transport:
        name = ((about or {}).get("bucket") or {}).get("name", "")
        return self._transport(self._choose(self._of_kind("blob"), name, "aws:s3"))

    def _polled(self, origin: str, arn: str) -> Source:
        name = resource_name(arn)
        candidates = [source for source in self._declared.values() if transport_class(source.kind).origin == origin]
        if self._wiring is None:
            queues = [source for source in candidates if source.kind == "queue"]
            named = any(source.name in (name, name.removesuffix(".fifo")) for source in candidates)
            return self._choose(candidates if named else queues or candidates, name, origin)
        wired = [source for source in candidates if self._wiring.sources.get(source.name) == name]
        if len(wired) != 1:
            raise DispatchError(f"{arn} is not wired to one of this function's sources. Supply it through sources=.")
        return wired[0]

    def _choose(self, candidates: list[Source], name: str, origin: str) -> Source:
        """The source with the resource's name, else the only one there is."""
        by_name = {source.name: source for source in candidates}
        if found := by_name.get(name) or by_name.get(name.removesuffix(".fifo")):
            return found
        if len(candidates) != 1:
            raise DispatchError(
                f'this function has no source for "{name}" ({origin}). Those of its kind are: {quoted(by_name)}.'
            )
        return candidates[0]

    def _of_kind(self, kind: str) -> list[Source]:
        return [source for source in self._declared.values() if source.kind == kind]

    def _transport(self, source: Source) -> Transport:
        if source.name not in self._transports:
            self._transports[source.name] = transport_class(source.kind)(source, self._routes[source.name])
        return self._transports[source.name]


def origin_of(event: Any) -> str | None:
    """The AWS service whose records an event holds, if it holds any."""
    try:
        first = event["Records"][0]
        origin: str | None = first.get("eventSource") or first.get("EventSource")
    except (LookupError, TypeError, AttributeError):
        # Kafka and MQ name themselves at the top.
        return event.get("eventSource") if isinstance(event, dict) and "eventSourceArn" in event else None
    return origin
