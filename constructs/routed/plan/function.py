"""Turns one function's manifest into its consumers, with each route in its final place."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from routed.plan.checks import consumer_problems, value_problems
from routed.plan.consumer import DEFAULT_TIMEOUT, Consumer
from routed.plan.manifest import Manifest, Publication, RouteInfo
from routed.plan.options import Options, checked, of_the_declaration
from routed.registry.source import DEFAULT_NAME, Source
from routed.sources.defaults import PRIVATE_QUEUE
from routed.sources.schedule.plan import IsToken, Schedules, awaiting_a_schedule, schedule_problems, scheduled

__all__ = ["FunctionPlan", "Schedules", "awaiting_a_schedule", "plan_function"]


@dataclass(frozen=True)
class FunctionPlan:
    name: str
    consumers: dict[str, Consumer]
    publications: list[Publication]
    problems: list[str]
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The construct's, as JSON."""
    wrappers: list[str] = field(default_factory=list)

    @property
    def routes(self) -> list[RouteInfo]:
        return [route for consumer in self.consumers.values() for route in consumer.routes]

    @property
    def idempotent(self) -> bool:
        return any(route.idempotent for route in self.routes)

    def declarations(self) -> list[tuple[Source, str]]:
        """Every declaration, consumed or published to, and where it stands."""
        return Manifest(self.routes, self.publications).declarations()


def plan_function(
    name: str,
    manifest: Manifest,
    *,
    where: str,
    schedules: Schedules | None = None,
    options: Options | Mapping[str, Any] | None = None,
    timeout: int | None = DEFAULT_TIMEOUT,
    now: datetime | None = None,
    is_token: IsToken = lambda value: False,
) -> FunctionPlan:
    """`where` is the place that gave `schedules` and `options`. A value for which `is_token` holds is not checked."""
    schedules, problems, declared = schedules or {}, list(manifest.problems), manifest.declarations()
    problems += (f"{place}: {each.label}: {problem}" for each, place in declared for problem in value_problems(each))
    if not all(isinstance(each.name, str) for each, _ in declared):
        return FunctionPlan(name, {}, [], problems)

    sources = (route.source for route in manifest.routes if route.source)
    private = next((source for source in sources if source.name == DEFAULT_NAME), PRIVATE_QUEUE)
    grouped: dict[str, list[RouteInfo]] = {}
    for route in scheduled(manifest.routes, schedules, where, problems):
        grouped.setdefault((route.source or private).name, []).append(replace(route, source=route.source or private))
    consumed = {source: routes[0].source or private for source, routes in grouped.items()}
    misuses: list[str] = []
    overrides = checked(
        options or {}, consumed, {each.source.name: each.source for each in manifest.publications}, misuses
    )
    problems += (f"{where}: options= {problem}" for problem in misuses)

    def staged(source: Source | None) -> Source:
        assert source is not None
        return source.with_options(of_the_declaration(overrides.get(source.name)))

    consumers = {}
    for source, routes in sorted(grouped.items()):
        routes = sorted((replace(route, source=staged(route.source)) for route in routes), key=_route_order)
        consumers[source] = Consumer(name, staged(consumed[source]), tuple(routes), timeout, overrides.get(source, {}))
    for source, consumer in consumers.items():
        hint = f" (See also options= at {where}.)" if of_the_declaration(overrides.get(source)) else ""
        problems += (problem + hint for problem in consumer_problems(consumer))
        for route in consumer.routes:
            origin = f" (set by schedules= at {where})" if route.key in schedules else ""
            found = schedule_problems(route, now or datetime.now(UTC), is_token)
            problems += (f'{route.where}: schedule "{route.key}"{origin}: {problem}' for problem in found)
    publications = [replace(each, source=staged(each.source)) for each in manifest.publications]
    publications.sort(key=lambda each: (each.source.label, each.key or ""))
    return FunctionPlan(name, consumers, publications, list(dict.fromkeys(problems)), overrides, manifest.wrappers)


def _route_order(route: RouteInfo) -> tuple[bool, str, str]:
    return route.key is None, route.key or "", repr(route.source)
