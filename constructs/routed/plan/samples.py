"""Validates a message against a route's model, without running the handler."""

from collections.abc import Iterable

from routed.registry.delivery import Reject
from routed.registry.event_registry import EventRegistry
from routed.registry.sources import DEFAULT_QUEUE
from routed.runtime.decoding import parse
from routed.runtime.payloads import Reader


def sample_problem(registries: Iterable[EventRegistry], source: str, key: str | None, body: str) -> str | None:
    """`key` is that of the route, so None for the one that takes every other key."""
    routes = (route for registry in registries for route in registry.routes)
    route = next(each for each in routes if ((each.source or DEFAULT_QUEUE).name, each.key) == (source, key))
    reader = Reader(route.event_model, route.adapter)
    if reader.raw:
        return None
    try:
        document = parse(body)
        whole = reader.takes_list or not isinstance(document.value, list)
        for part in [document] if whole else map(document.part, document.value):
            reader.read(part)
    except Reject as rejected:
        return rejected.reason
    return None
