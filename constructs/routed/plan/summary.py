"""A plan in words, for the route-table snapshot and the command line."""

from routed.plan.consumer import Consumer
from routed.plan.expressions import tidy
from routed.plan.function import FunctionPlan
from routed.registry.manifest import RouteInfo
from routed.registry.sources import Batched, Blob, Event, Schedule


def policy(consumer: Consumer) -> str:
    """What a failure means on this source."""
    source, attempts = consumer.source, consumer.max_attempts
    tries = f"{attempts} attempt{'s' * (attempts != 1)}"
    if not isinstance(source, Batched):
        return f"{tries}, then its failure queue" if isinstance(source, Schedule) else "the caller gets the error"
    parts = [
        f"{tries}, then its dead-letter queue" if source.family == "queue" else f"{tries}, then its failure bucket",
        "FIFO" if consumer.fifo else "",
        f"ignores {', '.join(source.ignore)}" if source.ignore else "",
        "discards unknown keys" if source.on_unknown == "discard" else "",
        f"default key {source.default_key}" if source.default_key else "",
    ]
    return "; ".join(filter(None, parts))


def selector(plan: FunctionPlan, route: RouteInfo) -> str:
    """What picks this route's messages, beyond its key."""
    match route.source:
        case Schedule() if route.key in plan.disabled:
            return "disabled"
        case Schedule(expression, timezone):
            return f"{tidy(expression)} {timezone}"
        case Event(origin, detail_type, bus):
            return f"{detail_type} from {origin} on {bus}"
        case Blob(_, prefix, suffix) if prefix or suffix:
            return f"{prefix}*{suffix}"
    return ""


def route_table(plan: FunctionPlan) -> list[str]:
    """One line a route, not aligned, so that a change to one route changes one line."""
    lines = [plan.name]
    for name, consumer in plan.consumers.items():
        lines.append(f"  {consumer.source.kind} {name}: {policy(consumer)}")
        for route in consumer.routes:
            picked = f" [{text}]" if (text := selector(plan, route)) else ""
            once = ", idempotent" if route.idempotent else ""
            lines.append(f"    {route.key or '*'}{picked} -> {route.handler}({route.model or ''}){once}")
    return lines + [
        f"  publishes {each.key or '*'} ({each.model}) to {each.source.label}" for each in plan.publications
    ]
