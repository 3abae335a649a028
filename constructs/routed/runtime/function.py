"""A function's registries, made ready to run."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from routed.registry.event_registry import EventRegistry
from routed.registry.handlers import Argument
from routed.registry.outbox import resolved_when
from routed.registry.publisher import Publisher
from routed.registry.routes import Route
from routed.registry.source import Source
from routed.runtime import publishing
from routed.runtime.aws.wiring import Wiring
from routed.runtime.decorators import Decorators
from routed.runtime.invocation import Invocation
from routed.runtime.logs import install_log_context
from routed.runtime.provider import Provider
from routed.runtime.route.compiled import CompiledRoute
from routed.runtime.route.router import Router
from routed.runtime.route.services import Services
from routed.runtime.timing import Deadline
from routed.runtime.wire import wire_class
from routed.sources.defaults import outbox_of, possible_sources, valid_routes

if TYPE_CHECKING:
    from routed.runtime.sends.later import LaterSends


class LoadedFunction:
    """What both hosts need of a function: a router for each source, its services, publishers and decorators."""

    def __init__(self, registries: Iterable[EventRegistry], wiring: Wiring) -> None:
        registries = list(registries)
        self._wiring = wiring
        self.services = Services()
        self.later_sends = self._load_later_sends(registries)
        self.routers = self._make_routers(registries)
        """The router of each source, by the source's name."""
        self._destinations: dict[Publisher[Any], Source] = {}
        for registry in registries:
            for publisher in registry.publishers:
                publisher.runtime = publishing
                self._destinations[publisher] = self._for_this_stage(publisher.source)
        wrappers = list(dict.fromkeys(wrapper for registry in registries for wrapper in registry.wrappers))
        self.decorators = Decorators(wrappers) if wrappers else None

    @property
    def outbox(self) -> Any:
        """The function's `LoadedOutbox`, or None."""
        return self.later_sends.outbox if self.later_sends else None

    def invocation(self, source: Source, context: Any, deadline: Deadline, provider: Provider | None) -> Invocation:
        install_log_context()  # The user's code may have added a log handler since the last invocation.
        invocation = Invocation(source, context, deadline, provider, self._destinations, self.decorators)
        invocation.later_sends = self.later_sends
        invocation.reader = self.routers.get(source.name)
        return invocation

    def _load_later_sends(self, registries: list[EventRegistry]) -> "LaterSends | None":
        declared = outbox_of(registries)
        publishers = [publisher for registry in registries for publisher in registry.publishers]
        when = {publisher: resolved_when(publisher.when, declared is not None) for publisher in publishers}
        if declared is None and "success" not in when.values():
            return None
        from routed.runtime.sends.later import LaterSends

        if declared is None:
            return LaterSends(when, None)
        outbox, registry = declared
        [service] = self.services.taken_by([Argument(outbox.service, None)], registry.factories)
        return LaterSends(when, outbox.load(service, self._wiring))

    def _make_routers(self, registries: list[EventRegistry]) -> dict[str, Router]:
        sources: dict[str, Source] = {}
        routes: dict[str, list[tuple[EventRegistry, Route]]] = {}
        for registry, route in valid_routes(registries):
            for source in possible_sources(route):
                if route.source or source.name not in sources:  # A declared source takes the place of a default one.
                    sources[source.name] = source
                routes.setdefault(source.name, []).append((registry, route))
        return {name: self._make_router(self._for_this_stage(source), routes[name]) for name, source in sources.items()}

    def _make_router(self, source: Source, routes: list[tuple[EventRegistry, Route]]) -> Router:
        compiled = []
        for registry, route in routes:
            if route.source and source.name in self._wiring.options:
                route = route._replace(source=self._for_this_stage(route.source))
            compiled.append(CompiledRoute(route, source, registry, self.services, is_timed=self._wiring.metrics))
            compiled[-1].later_sends = self.later_sends
        return wire_class(source).router_class(source, compiled)

    def _for_this_stage(self, source: Source) -> Source:
        """Return a source with the options that the construct's `options=` has overridden."""
        return source.with_options(self._wiring.options.get(source.name))
