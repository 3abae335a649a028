"""The Lambda handler."""

from typing import Any

from routed.registry.errors import DispatchError, quoted
from routed.registry.event_registry import EventRegistry, Registry, as_registry
from routed.registry.routes import Route
from routed.registry.source import Source
from routed.runtime.aws.client import Aws
from routed.runtime.aws.provider import AwsProvider
from routed.runtime.aws.wiring import Wiring
from routed.runtime.context import Invocation, current, publish, running
from routed.runtime.report.logs import install_log_context
from routed.runtime.route.compiled import CompiledRoute
from routed.runtime.route.services import Services
from routed.runtime.wires.base import Wire, wire_class
from routed.runtime.wrapping import wrapped
from routed.sources.defaults import admitted, possible_sources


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
        self._wiring, self._aws = wiring, aws or Aws()
        converted = [*map(as_registry, registries)]
        self._publishers = [publisher for registry in converted for publisher in registry.publishers]
        for publisher in self._publishers:
            publisher.outlet = publish

        sources: dict[str, Source] = {}
        routes: dict[str, list[tuple[EventRegistry, Route]]] = {}
        for registry, route in admitted(converted):
            for source in possible_sources(route):
                if route.source or source.name not in sources:
                    sources[source.name] = source
                routes.setdefault(source.name, []).append((registry, route))
        self.wires = {
            name: self._wire(each, routes[name], report_batch_item_failures) for name, each in sources.items()
        }
        self._by_arn: dict[str, Wire] = {}
        decorators = [*dict.fromkeys(each for registry in converted for each in registry.wrappers)]
        self._outermost = wrapped(self._dispatch, decorators, self._source_of) if decorators else self._dispatch

    def __call__(self, event: Any, context: Any = None) -> Any:
        return self._outermost(event, context)

    def _wire(self, source: Source, routes: list[tuple[EventRegistry, Route]], reports: bool) -> Wire:
        wiring = self._wiring or Wiring()
        options, defers = wiring.options.get(source.name), any(route.handler.takes_batch for _, route in routes)
        source, compiled = source.with_options(options), []
        for registry, route in routes:
            route = route._replace(source=route.source.with_options(options)) if options and route.source else route
            compiled.append(CompiledRoute(route, source, registry, self.services, timed=wiring.metrics, defers=defers))
        return wire_class(source)(source, compiled, self._wiring, reports)

    def _source_of(self, event: Any) -> Source | None:
        origin, arn = _origin_of(event)
        try:
            return (self._by_arn.get(arn) or self._match(event, origin, arn)).source
        except DispatchError:
            if origin:  # Records, which must not be dropped whatever a decorator does.
                raise
            return None

    def _dispatch(self, event: Any, context: Any) -> Any:
        origin, arn = _origin_of(event)
        wire = self._by_arn.get(arn) or self._match(event, origin, arn)
        invocation = Invocation(wire, context, self._publishers)
        provider = invocation.provider = (
            None if self._wiring is None else AwsProvider(self._aws, self._wiring, invocation)
        )
        install_log_context()
        token = current.set(invocation.lanes[0])
        running.add(invocation)
        try:
            self._aws.watch(invocation)
            return wire.answer(event, origin, invocation, provider)
        finally:
            running.remove(invocation)
            current.reset(token)
            if provider and (invocation.failures or invocation.timings):
                self._aws.record(invocation)
            # Without these cycles, the records are freed now rather than by a later collection.
            invocation.provider, invocation.lanes = None, []

    def _match(self, event: Any, origin: str | None, arn: str) -> Wire:
        matches = [(wire.match(event, origin), wire) for wire in self.wires.values()]
        best = max((match for match, _ in matches), default=0)
        if len(found := [wire for match, wire in matches if match and match == best]) != 1:
            shape = f"records from {arn or origin}" if origin else "an event of no known shape"
            fix = " Supply the resource through sources=." if arn and self._wiring is not None else ""
            names = quoted(self.wires)
            raise DispatchError(f"this function has no source for {shape}. Its sources are {names}.{fix}")
        if arn:
            self._by_arn[arn] = found[0]
        return found[0]


def _origin_of(event: Any) -> tuple[str | None, str]:
    """The AWS service whose records an event holds, if it holds any, and the resource if Lambda polled it."""
    try:
        first = event["Records"][0]
        origin = first.get("eventSource") or first.get("EventSource")
        return origin, (origin and first.get("eventSourceARN")) or ""
    except (LookupError, TypeError, AttributeError):
        # Kafka and MQ name themselves at the top.
        return event.get("eventSource") if isinstance(event, dict) and "eventSourceArn" in event else None, ""
