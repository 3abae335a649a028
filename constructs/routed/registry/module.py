"""Finds the registries that a function's `registry.py` exposes."""

from collections.abc import Callable
from copy import copy
from types import ModuleType

from routed.registry.errors import refuse
from routed.registry.event_registry import EventRegistry, as_registry
from routed.registry.sources import UNSCHEDULED, Schedule

NAMES = ("event_registry", "scheduled_registry")


def registries_of(module: ModuleType, locate: Callable[[str, object], str] | None = None) -> list[EventRegistry]:
    """`locate(name, key)` gives the place of a plain dict's entry, which Python does not record."""
    found = []
    for name in NAMES:
        if hasattr(module, name):

            def where(key: object, name: str = name) -> str:
                return locate(name, key) if locate else str(module.__file__)

            registry = as_registry(getattr(module, name), where)
            found.append(_scheduled(registry) if name == "scheduled_registry" else registry)
    if not found:
        refuse(f"{module.__file__}:1", "it exposes no registry. Add event_registry = EventRegistry().")
    return found


def _scheduled(registry: EventRegistry) -> EventRegistry:
    scheduled = copy(registry)
    scheduled.routes = []
    for route in registry.routes:
        if route.key is None or not isinstance(route.source, Schedule | None):
            refuse(route.where, f"{route.handler.name} needs a key and a Schedule here. Move it to event_registry.")
        else:
            scheduled.routes.append(route._replace(source=route.source or UNSCHEDULED))
    return scheduled
