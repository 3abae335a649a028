"""Finds the mistakes that show within one source of one function."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime

from routed.plan.consumer import Consumer, schedule_input
from routed.plan.expressions import expression_problem, tidy, timezone_problem
from routed.plan.options import combination_problems, value_problems
from routed.registry.errors import nearest
from routed.registry.manifest import RouteInfo
from routed.registry.sources import Event, Schedule

MAX_SCHEDULE_INPUT = 256 * 1024


def consumer_problems(consumer: Consumer) -> Iterator[str]:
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


def schedule_problems(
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
