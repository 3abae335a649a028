"""The Lambda handler."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from routed.registry.errors import DispatchError, quoted
from routed.registry.event_registry import EventRegistry, Registry, as_registry
from routed.registry.routes import Route
from routed.registry.source import CALLERS_ALIAS, Source
from routed.runtime.aws.client import Aws
from routed.runtime.aws.provider import AwsProvider
from routed.runtime.aws.wiring import Wiring
from routed.runtime.context import Invocation, current, publish, running
from routed.runtime.report.logs import install_log_context
from routed.runtime.route.compiled import CompiledRoute
from routed.runtime.route.services import Services
from routed.runtime.wires.base import Match, Wire, wire_class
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
        provider_for: Callable[[Invocation], Any] | None = None,
    ) -> None:
        self.services = Services()
        self._wiring, self._aws = wiring, aws or Aws()
        self._provider_for = provider_for or (None if wiring is None else partial(AwsProvider, self._aws, wiring))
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
        self._by_sender: dict[str, Wire] = {}
        decorators = [*dict.fromkeys(each for registry in converted for each in registry.wrappers)]
        self._wrapped = None
        if decorators:
            from routed.runtime.wrapping import wrapped

            self._wrapped = wrapped(self, decorators, self._wire_of)

    def __call__(self, event: Any, context: Any = None, as_delivered: Mapping[str, Any] | None = None) -> Any:
        """Only the innermost of the user's decorators gives `as_delivered`."""
        if self._wrapped and as_delivered is None:
            return self._wrapped(event, context)
        wire, origin = self._find(event, context)
        invocation = Invocation(wire, context, self._publishers)
        provider = invocation.provider = self._provider_for(invocation) if self._provider_for else None
        if as_delivered:
            invocation.as_delivered = as_delivered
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

    def _wire(self, source: Source, routes: list[tuple[EventRegistry, Route]], reports: bool) -> Wire:
        wiring = self._wiring or Wiring()
        options, defers = wiring.options.get(source.name), any(route.handler.takes_batch for _, route in routes)
        source, compiled = source.with_options(options), []
        for registry, route in routes:
            route = route._replace(source=route.source.with_options(options)) if options and route.source else route
            compiled.append(CompiledRoute(route, source, registry, self.services, timed=wiring.metrics, defers=defers))
        return wire_class(source)(source, compiled, self._wiring, reports)

    def _wire_of(self, event: Any, context: Any) -> Wire | None:
        try:
            return self._find(event, context)[0]
        except DispatchError:
            if _origin_of(event)[0]:  # Records, which must not be dropped whatever a decorator does.
                raise
            return None

    def _find(self, event: Any, context: Any) -> tuple[Wire, str | None]:
        """The event's wire, and its origin."""
        called = getattr(context, "invoked_function_arn", None)
        if type(called) is str and CALLERS_ALIAS in called and called.split(":")[7:] == [CALLERS_ALIAS]:
            if wire := next((each for each in self.wires.values() if each.takes_callers), None):
                return wire, None
            raise DispatchError("this function has no Invoke route.")
        origin, sender = _origin_of(event)
        return self._by_sender.get(sender) or self._match(event, origin, sender), origin

    def _match(self, event: Any, origin: str | None, sender: str) -> Wire:
        matches = [(wire.match(event, origin), wire) for wire in self.wires.values()]
        best = max((match for match, _ in matches), default=0)
        if len(found := [wire for match, wire in matches if match and match == best]) != 1:
            shape = f"records from {sender or origin}" if origin else "an event of no known shape"
            fix = " Supply the resource through sources=." if sender and self._wiring is not None else ""
            names = quoted(self.wires)
            raise DispatchError(f"this function has no source for {shape}. Its sources are {names}.{fix}")
        if sender and (origin or best == Match.CERTAIN):
            self._by_sender[sender] = found[0]
        return found[0]


def _origin_of(event: Any) -> tuple[str | None, str]:
    """The AWS service whose records an event holds, if it holds any, and the resource or API that it came from."""
    try:
        if "routeKey" in event:
            return None, f"{event['requestContext']['apiId']}"
        first = event["Records"][0]
        origin = first.get("eventSource") or first.get("EventSource")
        return origin, (origin and first.get("eventSourceARN")) or ""
    except (LookupError, TypeError, AttributeError):
        # Kafka and MQ name themselves at the top.
        return event.get("eventSource") if isinstance(event, dict) and "eventSourceArn" in event else None, ""
