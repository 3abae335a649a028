"""A registry as data, for programs that must not import the function's code."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import to_jsonable_python

from routed.registry.sources import KINDS, Source

Schema = dict[str, Any]


@dataclass(frozen=True)
class RouteInfo:
    key: str | None
    source: Source | None
    handler: str
    model: str | None
    schema: Schema | None
    """The JSON that the model accepts, leaving out whatever a validator might convert."""
    where: str
    idempotent: bool = False
    takes_nothing: bool = False
    needs_image: bool = False
    tick_problem: str | None = None
    """Why the model would reject the tick, if this route were scheduled."""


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

    def dump(self) -> dict[str, Any]:
        return vars(self) | {
            "routes": [dump_entry(each) for each in self.routes],
            "publications": [dump_entry(each) for each in self.publications],
        }

    @classmethod
    def load(cls, data: dict[str, Any]) -> "Manifest":
        routes = [RouteInfo(**_load_entry(each)) for each in data["routes"]]
        publications = [Publication(**_load_entry(each)) for each in data["publications"]]
        return cls(routes, publications, data["problems"], data["warnings"])

    def relocated(self, move: Callable[[str], str]) -> "Manifest":
        """With `move` applied to every text that names a file."""
        return Manifest(
            [replace(each, where=move(each.where)) for each in self.routes],
            [replace(each, where=move(each.where)) for each in self.publications],
            [*map(move, self.problems)],
            [*map(move, self.warnings)],
        )


def dump_entry(entry: RouteInfo | Publication) -> dict[str, Any]:
    source = entry.source and {"kind": entry.source.kind, **to_jsonable_python(entry.source.values(), fallback=repr)}
    return vars(entry) | {"source": source}


def _load_entry(data: dict[str, Any]) -> dict[str, Any]:
    values = dict(data["source"] or {})
    return data | {"source": KINDS[values.pop("kind")](**values) if values else None}
