"""A registry as data, for programs that must not import the function's code."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import to_jsonable_python

from routed.plan.errors import SynthError
from routed.registry.layout import place_as_json, place_from_json
from routed.registry.source import Source, kind_class

Schema = dict[str, Any]


@dataclass(frozen=True)
class RouteInfo:
    key: str | None
    source: Source | None
    handler: str
    model: str | None
    schema: Schema | None
    """The JSON that the model accepts."""
    where: str
    idempotent: bool = False
    takes_nothing: bool = False
    facts: dict[str, Any] = field(default_factory=dict)
    """From the wires of the kinds that it may be on."""
    enabled: bool = True
    response: Schema | None = None
    """On a source that answers."""
    doc: str = ""
    takes_batch: bool = False
    scoped: list[str] = field(default_factory=list)
    """Its services that do not live as long as the process, in words."""

    @property
    def takes(self) -> str | None:
        return f"Batch[{self.model or 'Any'}]" if self.takes_batch else self.model


@dataclass(frozen=True)
class Publication:
    key: str | None
    source: Source
    model: str
    schema: Schema | None
    where: str


@dataclass(frozen=True)
class Manifest:
    routes: list[RouteInfo] = field(default_factory=list)
    publications: list[Publication] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    wrappers: list[str] = field(default_factory=list)

    def declarations(self) -> list[tuple[Source, str]]:
        entries: list[RouteInfo | Publication] = [*self.routes, *self.publications]
        return [(each.source, each.where) for each in entries if each.source]

    def dump(self) -> dict[str, Any]:
        return vars(self) | {
            "routes": [_dump_entry(each) for each in self.routes],
            "publications": [_dump_entry(each) for each in self.publications],
        }

    @classmethod
    def load(cls, data: dict[str, Any]) -> "Manifest":
        routes = [RouteInfo(**_load_entry(each)) for each in data["routes"]]
        publications = [Publication(**_load_entry(each)) for each in data["publications"]]
        return cls(routes, publications, data["problems"], data["warnings"], data["wrappers"])

    def without_places(self) -> dict[str, Any]:
        """All that the template can depend on: not the lines, nor the docstrings."""
        routes = [replace(each, where="", doc="") for each in self.routes]
        return replace(self, routes=routes, publications=[replace(each, where="") for each in self.publications]).dump()

    def relocated(self, move: Callable[[str], str]) -> "Manifest":
        """With `move` applied to every text that names a file."""
        return Manifest(
            [replace(each, where=move(each.where)) for each in self.routes],
            [replace(each, where=move(each.where)) for each in self.publications],
            [*map(move, self.problems)],
            [*map(move, self.warnings)],
            self.wrappers,
        )


def dump_source(source: Source) -> list[Any]:
    return [source.package, source.kind, to_jsonable_python(source.values(), fallback=place_as_json)]


def load_source(data: list[Any], where: str) -> Source:
    package, kind, values = data
    try:
        source: Source = kind_class(package, kind)(**{name: place_from_json(each) for name, each in values.items()})
    except ImportError:
        raise SynthError(
            f'{where}: the kind "{kind}" comes from {package}, which cannot be imported here. '
            "Install it, or put its folder on PYTHONPATH."
        ) from None
    return source


def _dump_entry(entry: RouteInfo | Publication) -> dict[str, Any]:
    return vars(entry) | {"source": entry.source and dump_source(entry.source)}


def _load_entry(data: dict[str, Any]) -> dict[str, Any]:
    return data | {"source": data["source"] and load_source(data["source"], data["where"])}
