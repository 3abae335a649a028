"""A plan in words, for the route-table snapshot and the command line."""

from routed.plan.consumer import Consumer
from routed.plan.function import FunctionPlan
from routed.plan.manifest import RouteInfo
from routed.registry.layout import KEY, place_from_json
from routed.registry.source import Batched, Keyed


def policy(consumer: Consumer) -> str:
    """What a failure means on this source."""
    source, attempts = consumer.source, consumer.max_attempts
    seconds = consumer.retry_for
    wait = f"{seconds / 3600:g} h" if seconds >= 3600 else f"{seconds:g} s"
    kept = f"{attempts} attempt{'s' * (attempts != 1)}{f' and {wait}' if seconds else ''}, then its {source.store}"
    if not isinstance(source, Batched):
        return kept if source.store else "the caller gets the error"
    parts = [
        kept,
        "FIFO" if source.ordered else "",
        f"ignores {', '.join(source.ignore)}" if source.ignore else "",
        "discards unknown keys" if source.on_unknown == "discard" else "",
        f"default key {source.default_key}" if source.default_key else "",
    ]
    return "; ".join(filter(None, parts))


def settings(consumer: Consumer) -> str:
    """Where its key and payload are, if not in the usual places, and what `options=` sets."""
    source, shown = consumer.source, dict(consumer.overrides)
    if isinstance(source, Keyed):
        shown |= {"key_from": source.key_from} if source.key_from != KEY else {}
        shown |= {"payload_from": source.payload_from} if source.payload_from else {}
    return ", ".join(f"{name}={place_from_json(value)!r}" for name, value in sorted(shown.items()))


def selector(route: RouteInfo) -> str:
    """What picks this route's messages, beyond its key."""
    return "disabled" if not route.enabled else route.source.selector() if route.source else ""


def route_table(plan: FunctionPlan) -> list[str]:
    """One line a route, not aligned, so that a change to one route changes one line."""
    lines = [plan.name, *(f"  wrapped in {each}" for each in plan.wrappers)]
    for name, consumer in plan.consumers.items():
        lines.append(f"  {consumer.source.kind} {name}: {policy(consumer)}")
        lines += [f"    with {text}"] if (text := settings(consumer)) else []
        for route in consumer.routes:
            picked = f" [{text}]" if (text := selector(route)) else ""
            notes = "".join(f", {each}" for each in ["idempotent"] * route.idempotent + route.scoped)
            lines.append(f"    {route.key or '*'}{picked} -> {route.handler}({route.takes or ''}){notes}")
    return lines + [
        f"  publishes {each.key or '*'} ({each.model}) to {each.source.label}" for each in plan.publications
    ]
