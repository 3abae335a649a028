"""One kind's messages on another kind's source, as S3's are on a topic: opened for the handlers that ask for them."""

from collections.abc import Hashable, Sequence
from typing import Any

from routed.registry.source import kind_class
from routed.runtime.route.compiled import CompiledRoute
from routed.runtime.route.decoding import json_or_none


class Carried:
    """A model asks by naming its kind in `__routed_kind__`. That kind's wire has `carried` and `values_for`."""

    def __init__(self, kind: tuple[str, str], routes: list[CompiledRoute]) -> None:
        self.wire, self._routes = kind_class(*kind, "wire"), routes
        fixed = kind_class(*kind).fixed_keys
        self._sole = routes[0] if len(routes) == 1 and routes[0].key not in fixed else None

    def opened(self, text: str) -> list[tuple[str, Any]] | None:
        """The key and the values of each thing in a body, if it is of this kind."""
        found: list[tuple[str, Any]] | None = None
        if any(mark in text for mark in self.wire.marks):
            found = self.wire.carried(json_or_none(text))
        return found

    def route(self, *keys: Hashable) -> CompiledRoute | None:
        """The asking route with the first of these keys. Where only one asks, its key need not be any of them."""
        return next((each for key in keys for each in self._routes if each.key == key), self._sole)


def carried_for(routes: Sequence[CompiledRoute]) -> list[Carried]:
    asking: dict[tuple[str, str], list[CompiledRoute]] = {}
    for each in routes:
        if kind := getattr(each.route.event_model, "__routed_kind__", None):
            asking.setdefault(kind, []).append(each)
    return [Carried(*each) for each in asking.items()]
