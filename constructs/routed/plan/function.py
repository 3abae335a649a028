"""Turns one function's manifest into its consumers, and finds every mistake that shows within one function."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from routed.plan.consumer import DEFAULT_TIMEOUT, Consumer, schedule_input
from routed.plan.expressions import expression_problem, tidy, timezone_problem
from routed.plan.options import combination_problems, value_problems
from routed.registry.errors import nearest
from routed.registry.manifest import Manifest, Publication, RouteInfo
from routed.registry.sources import DEFAULT_QUEUE, UNSCHEDULED, Event, Schedule, Source

Schedules = Mapping[str, str | Schedule | None]
MAX_SCHEDULE_INPUT = 256 * 1024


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
        problems += _consumer_problems(consumer)
        for schedule, route in consumer.declarations(Schedule):
            if route.key not in disabled:
                found = list(_schedule_problems(schedule, route, now or datetime.now(UTC), is_token))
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


def _consumer_problems(consumer: Consumer) -> Iterator[str]:
    source = consumer.source
    for route in consumer.routes:
        assert route.source is not None
        prefix = f"{route.where}: {route.source.label}: "
        if route.source.kind != source.kind:
            yield f"{prefix}{consumer.where} has a {source.kind} of the same name. Rename one."
        elif not any(value_problems(route.source)) and (route is consumer.routes[0] or source.selectors):
            yield from (prefix + problem for problem in combination_problems(route.source))
        if route.takes_nothing and not isinstance(route.source, Schedule):
            yield (
                f"{route.where}: {route.handler} takes nothing, as only a schedule's handler may. "
                f'Add a payload parameter, or give "{route.key}" a Schedule.'
            )
        key = route.source.detail_type if isinstance(route.source, Event) else route.key
        if consumer.ignores(key):
            yield f'{prefix}"{key}" is both routed and in ignore=, so its handler would never run. Remove one.'

    prefix = f"{consumer.where}: {source.label}: "
    keys = [route.key for route in consumer.routes if route.key]
    default_key = getattr(source, "default_key", None)
    if default_key and not consumer.route_for(str(default_key)) and not consumer.ignores(default_key):
        yield f'{prefix}default_key="{default_key}" has no route.{nearest(default_key, keys)}'
    if source.fixed_keys:
        for key in (key for key in getattr(source, "ignore", ()) if key not in source.fixed_keys):
            yield f'{prefix}ignore= names "{key}", which is none of its keys.{nearest(key, source.fixed_keys)}'
        if not consumer.subscribed_keys():
            yield f"{prefix}ignore= leaves no key to subscribe to. Remove one from it."


def _schedule_problems(
    schedule: Schedule, route: RouteInfo, now: datetime, is_token: Callable[[object], bool]
) -> Iterator[str]:
    if route.tick_problem:
        yield f"{route.tick_problem}."
    elif (size := len(schedule_input(route.key or "", schedule))) > MAX_SCHEDULE_INPUT:
        yield f"its detail makes {size:,} bytes of input, and Scheduler takes {MAX_SCHEDULE_INPUT:,}. Shorten it."
    zone_problem = None if is_token(schedule.timezone) else timezone_problem(schedule.timezone)
    if zone_problem:
        yield zone_problem
    if zone_problem or is_token(schedule.timezone):
        schedule = replace(schedule, timezone="UTC")
    if not isinstance(schedule.expression, str) or is_token(schedule.expression):
        return
    if not tidy(schedule.expression):
        yield (
            "it has no expression, so it would never run. Give it "
            f'source=Schedule("rate(1 hour)"), or give the construct schedules={{"{route.key}": "rate(1 hour)"}}.'
        )
    elif problem := expression_problem(schedule, now):
        yield problem
