"""Works out which source and key a test means, and refuses what it cannot have meant."""

from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from typing import Any, NamedTuple, get_args

from pydantic import BaseModel

from routed.plan.consumer import Consumer
from routed.registry.errors import nearest, quoted
from routed.registry.models import RowChange
from routed.registry.routes import Route, model_name
from routed.registry.sources import DEFAULT_QUEUE, Event, Source
from routed.runtime.keys import KEY
from routed.testing.errors import HarnessError
from routed.testing.function import Function


class Target(NamedTuple):
    function: Function
    consumer: Consumer
    route: Route

    @property
    def source(self) -> Source:
        return self.route.source or self.consumer.source


def targets(functions: Sequence[Function], source: str | Source) -> list[Target]:
    """Every route of the source, in any function."""
    found = [each for each in _all(functions) if means(source, each.source)]
    if not found:
        raise unknown_source(source, [each.source for each in _all(functions)])
    return found


def means(given: str | Source, source: Source) -> bool:
    if isinstance(given, Event):
        return isinstance(source, Event) and (given.slot(None), given.bus) == (source.slot(None), source.bus)
    if isinstance(given, Source):
        return (given.kind, given.name) == (source.kind, source.name)
    return given == source.name or (
        isinstance(source, Event) and given in {source.bus, source.detail_type} - {"default"}
    )


def unknown_source(given: str | Source, known: Sequence[Source]) -> HarnessError:
    names = sorted({each.label if isinstance(given, Source) else each.name for each in known})
    name = given.label if isinstance(given, Source) else given
    return HarnessError(f'There is no such source: "{name}".{nearest(name, names)}')


def choose(found: list[Target], payload: Any, key: str | None) -> tuple[Target, str | None]:
    """The route that a payload is meant for, and the key to send it with."""
    source, raw = found[0].consumer.source, isinstance(payload, str | bytes)
    typed = isinstance(payload, BaseModel) or is_dataclass(payload)
    own_key = payload.get(KEY) if isinstance(payload, dict) else getattr(payload, KEY, None)
    if key is not None:
        keyed = _keyed(found, key)
        if not (keyed or raw or any(each.consumer.ignores(key) for each in found)):
            keys = sorted({each.route.key for each in found if each.route.key})
            raise HarnessError(
                f'{source.label} has no key "{key}".{nearest(key, keys)} To test an unknown key, send a str.'
            )
        if typed and keyed and not any(_takes(each.route, payload) for each in keyed):
            raise _wrong_model(payload, keyed, f'"{key}" of {source.label}')
        return (keyed or found)[0], key
    if own_key is not None or (raw and not isinstance(source, Event)):
        return (_keyed(found, own_key) or found)[0], None

    candidates = found
    if typed:
        exact = [each for each in found if each.route.event_model and _takes(each.route, payload)]
        candidates = exact or [each for each in found if _takes(each.route, payload)]
        if not candidates:
            raise _wrong_model(payload, found, source.label)
    by_key = {each.route.key: each for each in candidates}
    for default in (getattr(source, "default_key", None), None):
        if len(by_key) > 1 and default in by_key and not (typed and default is None):
            return by_key[default], default
    if len(by_key) > 1 and isinstance(payload, list):
        return found[0], None
    if len(by_key) > 1:
        raise HarnessError(f"Several routes of {source.label} could take this payload: {quoted(by_key)}. Pass key=.")
    [(only, target)] = by_key.items()
    return target, only


def same_class(one: Any, other: Any) -> bool:
    """By name too, since a function's modules are imported apart from the test's."""
    return bool(one == other) or (isinstance(one, type) and isinstance(other, type) and one.__name__ == other.__name__)


def _all(functions: Sequence[Function]) -> Iterator[Target]:
    for function in functions:
        for route in (route for registry in function.registries for route in registry.routes):
            consumer = function.plan.consumers.get((route.source or DEFAULT_QUEUE).name)
            if consumer and any(each.key == route.key for each in consumer.routes):
                yield Target(function, consumer, route)


def _keyed(found: list[Target], key: Any) -> list[Target]:
    return [each for each in found if each.route.key == key] or [each for each in found if each.route.key is None]


def _takes(route: Route, payload: Any) -> bool:
    if isinstance(payload, RowChange):
        row = payload.new or payload.old
        return not isinstance(row, BaseModel) or _takes(route, row)
    classes = list(_classes(route.event_model))
    return not classes or any(same_class(wanted, given) for wanted in classes for given in type(payload).__mro__)


def _classes(model: Any) -> Iterator[type]:
    """The models in an annotation: in its unions and lists, and the row of a RowChange."""
    if isinstance(model, type) and issubclass(model, RowChange):
        inner = model.__pydantic_generic_metadata__["args"]
    elif isinstance(model, type) and (issubclass(model, BaseModel) or is_dataclass(model)):
        yield model
        return
    else:
        inner = get_args(model)
    for each in inner:
        yield from _classes(each)


def _wrong_model(payload: Any, found: list[Target], subject: str) -> HarnessError:
    wanted = sorted({model_name(each.route.event_model) for each in found})
    return HarnessError(f"{subject} takes {' or '.join(wanted)}, not {type(payload).__name__}.")
