"""An app's contract as a list of terms: one for each route, and one for each publication."""

from collections.abc import Iterator, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any

from routed.plan.description import Described
from routed.plan.manifest import Schema, dump_source, load_source
from routed.registry.source import Source
from routed.runtime.aws.wiring import destination_id

OURS = "x-routed"
"""In a document: what `check` needs and the standard has no place for."""
_TUNING = (
    "batch_size",
    "batch_window",
    "max_attempts",
    "retry_for",
    "max_concurrency",
    "concurrency",
    "shards",
    "expression",
    "timezone",
    "detail",
)
"""Options that no sender or reader can notice."""


@dataclass(frozen=True)
class Term:
    stack: str
    function: str
    is_received: bool
    source: Source
    key: str | None
    resource: str | None
    """Equal as long as the resource behind the source is the same one."""
    schema: Schema
    response: Schema | None = None
    handler: str = ""
    doc: str = ""
    where: str = ""
    raw: str | None = None
    """"str" or "bytes", for a payload that is the body as it is."""

    def about(self) -> dict[str, Any]:
        package, kind, values = dump_source(self.source)
        usual = {each.name: each.default for each in fields(self.source)}
        own = self.source.values()
        # A field that has no default is kept with an empty value, so that the declaration can be made again.
        kept = {
            name: "" if name in _TUNING else value
            for name, value in values.items()
            if usual[name] is MISSING or (name not in _TUNING and own[name] != usual[name])
        }
        about = {"stack": self.stack, "function": self.function, "key": self.key, "resource": self.resource}
        return about | {"package": package, "kind": kind, "source": kept} | ({"raw": self.raw} if self.raw else {})

    @classmethod
    def of(cls, about: dict[str, Any], *, is_received: bool, schema: Schema, response: Schema | None) -> "Term":
        source = load_source([about["package"], about["kind"], about["source"]], "the contract")
        place = about["stack"], about["function"], is_received, source, about["key"], about["resource"]
        return cls(*place, schema, response, raw=about.get("raw"))


def terms_of(functions: Sequence[Described]) -> list[Term]:
    return [term for each in sorted(functions, key=lambda each: (each.stack, each.plan.name)) for term in _terms(each)]


def _terms(function: Described) -> Iterator[Term]:
    def term(source: Source, key: str | None, schema: Schema | None, model: str | None, where: str) -> Term:
        resource = function.identities.get(destination_id(source))
        about = function.stack, function.plan.name, True, source, key, resource
        return Term(*about, schema or {}, where=where, raw=model if model in ("str", "bytes") else None)

    for route in function.plan.routes:
        assert route.source is not None
        made = term(route.source, route.key, route.schema, route.model, route.where)
        yield replace(made, response=route.response, handler=route.handler, doc=route.doc)
    for each in function.plan.publications:
        yield replace(term(each.source, each.key, each.schema, each.model, each.where), is_received=False)
