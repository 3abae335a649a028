"""Turns one function's manifest into its consumers, with each route in its final place."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from routed.plan.checks import consumer_problems, schedule_problems
from routed.plan.consumer import DEFAULT_TIMEOUT, Consumer
from routed.plan.options import value_problems
from routed.registry.errors import nearest
from routed.registry.manifest import Manifest, Publication, RouteInfo
from routed.registry.sources import DEFAULT_QUEUE, UNSCHEDULED, Schedule, Source

Schedules = Mapping[str, str | Schedule | None]


@dataclass(frozen=True)
class FunctionPlan:
    name: str
    consumers: dict[str, Consumer]
    publications: list[Publication]
    disabled: frozenset[str]
    """The scheduled keys that `schedules=` turns off."""
    problems: list[str]

    @property
    def routes(self) -> list[RouteInfo]:
        return [route for consumer in self.consumers.values() for route in consumer.routes]

    @property
    def idempotent(self) -> bool:
        return any(route.idempotent for route in self.routes)

    @property
    def scheduled(self) -> bool:
        return any(isinstance(consumer.source, Schedule) for consumer in self.consumers.values())

    def declarations(self) -> list[tuple[Source, str]]:
        """Every declaration, consumed or published to, and where it stands."""
        return _declarations(self.routes, self.publications)

    def active_schedules(self) -> list[tuple[str, Schedule]]:
        scheduled = ((route.key or "", route.source) for route in self.routes)
        return [(key, each) for key, each in scheduled if isinstance(each, Schedule) and key not in self.disabled]


def plan_function(
    name: str,
    manifest: Manifest,
    *,
    where: str,
    schedules: Schedules | None = None,
    timeout: int | None = DEFAULT_TIMEOUT,
    now: datetime | None = None,
    is_token: Callable[[object], bool] = lambda value: False,
) -> FunctionPlan:
    """`where` is the place that gave `schedules`. A value for which `is_token` holds is not checked."""
    schedules = schedules or {}
    problems = list(manifest.problems)
    malformed = False
    for source, place in _declarations(manifest.routes, manifest.publications):
        found = [f"{place}: {source.label}: {problem}" for problem in value_problems(source)]
        problems += found
        malformed = malformed or bool(found and not isinstance(source.name, str))
    if malformed:
        return FunctionPlan(name, {}, [], frozenset(), problems)

    grouped: dict[str, list[RouteInfo]] = {}
    for route in _placed(manifest.routes, schedules, where, problems):
        grouped.setdefault((route.source or DEFAULT_QUEUE).name, []).append(route)
    consumers = {
        source: Consumer(name, routes[0].source or DEFAULT_QUEUE, tuple(sorted(routes, key=_route_order)), timeout)
        for source, routes in sorted(grouped.items())
    }
    disabled = frozenset(key for key, expression in schedules.items() if expression is None)
    for consumer in consumers.values():
        problems += consumer_problems(consumer)
        for schedule, route in consumer.declarations(Schedule):
            if route.key not in disabled:
                found = list(schedule_problems(schedule, route, now or datetime.now(UTC), is_token))
                origin = f" (set by schedules= at {where})" if route.key in schedules else ""
                problems += [f'{route.where}: schedule "{route.key}"{origin}: {problem}' for problem in found]
    publications = sorted(manifest.publications, key=lambda each: (each.source.label, each.key or ""))
    return FunctionPlan(name, consumers, publications, disabled, list(dict.fromkeys(problems)))


def _declarations(routes: list[RouteInfo], publications: list[Publication]) -> list[tuple[Source, str]]:
    consumed = [(route.source, route.where) for route in routes if route.source]
    return consumed + [(publication.source, publication.where) for publication in publications]


def _route_order(route: RouteInfo) -> tuple[bool, str, str]:
    return route.key is None, route.key or "", repr(route.source)


def _placed(routes: list[RouteInfo], schedules: Schedules, where: str, problems: list[str]) -> Iterator[RouteInfo]:
    """Each route with its final source."""
    declared = [route.source for route in routes if route.source]
    private = next((source for source in declared if source.name == DEFAULT_QUEUE.name), DEFAULT_QUEUE)
    shared = next((each for each in declared if isinstance(each, Schedule) and each != UNSCHEDULED), UNSCHEDULED)
    scheduled = {route.key for route in routes if isinstance(route.source, Schedule)}
    eligible = scheduled | {route.key for route in routes if route.source is None}
    for key, value in schedules.items():
        other = next((route for route in routes if route.key == key and route.source), None)
        if key not in eligible and other and other.source:
            problems.append(
                f'{where}: schedules= names "{key}", which {other.where} puts on {other.source.label}. '
                "Register it with a Schedule or with no source."
            )
        elif key not in eligible:
            known = [each for each in eligible if each] or [route.key for route in routes if route.key]
            problems.append(f'{where}: schedules= names "{key}", which is not registered.{nearest(key, sorted(known))}')
        elif not isinstance(value, str | Schedule | None):
            problems.append(f'{where}: schedules= gives "{key}" {value!r}. Give a string, a Schedule or None.')

    for route in routes:
        source = route.source
        if source == UNSCHEDULED or (source is None and route.key in schedules and route.key not in scheduled):
            source = replace(UNSCHEDULED, max_attempts=shared.max_attempts)
        if isinstance(source, Schedule):
            given = schedules.get(route.key or "")
            if isinstance(given, Schedule):
                if given.detail is not None or given.max_attempts not in (
                    UNSCHEDULED.max_attempts,
                    shared.max_attempts,
                ):
                    problems.append(
                        f'{where}: schedules= gives "{route.key}" a detail or max_attempts. '
                        "It sets only the expression and time zone; put the rest in the registry."
                    )
                source = replace(source, expression=given.expression, timezone=given.timezone)
            elif isinstance(given, str):
                source = replace(source, expression=given)
        yield replace(route, source=source or private)
