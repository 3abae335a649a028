"""JSON schemas of models, and whether what one model writes is plainly rejected by another."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from routed.plan.manifest import Schema
from routed.registry.layout import KEY, FieldPath

_MAX_PAIRS = 10_000


class _Certain(GenerateJsonSchema):
    """Says nothing where a validator or an alias could make a model accept more than its types suggest."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default", "skipped-discriminator"}  # noqa: RUF012

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}

    def function_before_schema(self, schema: Any) -> Schema:
        return {} if self.mode == "validation" else super().function_before_schema(schema)

    def function_wrap_schema(self, schema: Any) -> Schema:
        return {} if self.mode == "validation" else super().function_wrap_schema(schema)

    def decimal_schema(self, schema: Any) -> Schema:
        return {"type": ["number", "string"], "format": "decimal"}

    def model_schema(self, schema: Any) -> Schema:
        result, model = super().model_schema(schema), schema["cls"]
        by_name = model.model_config.get("populate_by_name") or model.model_config.get("validate_by_name")
        aliases = [field.validation_alias for field in model.model_fields.values() if field.validation_alias]
        if self.mode == "validation" and any(by_name or not isinstance(alias, str) for alias in aliases):
            certain = {name for name, field in model.model_fields.items() if not field.validation_alias}
            result["required"] = [name for name in result.get("required", ()) if name in certain]
            result["properties"] = {
                name: each for name, each in result.get("properties", {}).items() if name in certain
            }
            result.pop("additionalProperties", None)
        return result


def schema_of(adapter: TypeAdapter[Any] | None, mode: Literal["validation", "serialization"]) -> Schema | None:
    try:
        return adapter and adapter.json_schema(mode=mode, schema_generator=_Certain)
    except Exception:  # A model's own schema hooks can raise anything, and none of it matters at run time.
        return None


def within(path: FieldPath, schema: Schema) -> Schema:
    """Of the body that has such a payload at `path`."""
    inner = {name: each for name, each in schema.items() if name != "$defs"}
    for name in reversed(path):
        inner = {"type": "object", "properties": {name: inner}, "required": [name]}
    return inner | {"$defs": schema.get("$defs", {})}


def mismatches(sent: Schema, wanted: Schema, riders: FieldPath = (), key: FieldPath = (KEY,)) -> list[str]:
    """Why no message of `sent` fits `wanted`. `riders` are fields that the transport adds, and `key` any may have."""
    comparison = _Comparison(sent, wanted, riders, key)
    top, accepted = comparison.resolve(sent, sent), comparison.resolve(wanted, wanted)
    if top.get("type") == "array" and accepted.get("type") == "object":
        top = top.get("items", {})  # An array is dispatched element by element.
    return comparison.compare(top, accepted, "")


class _Comparison:
    def __init__(self, sent: Schema, wanted: Schema, riders: FieldPath, key: FieldPath) -> None:
        self._sent, self._wanted, self._riders, self._key = sent, wanted, riders, key
        self._known: dict[tuple[int, int], list[str]] = {}

    def resolve(self, node: Any, root: Schema) -> Schema:
        if isinstance(node, dict) and "$ref" in node:
            node = root.get("$defs", {}).get(node["$ref"].rpartition("/")[2])
        return node if isinstance(node, dict) else {}

    def compare(self, sent: Any, wanted: Any, path: str) -> list[str]:
        sent, wanted = self.resolve(sent, self._sent), self.resolve(wanted, self._wanted)
        pair = id(sent), id(wanted)
        if not sent or not wanted or len(self._known) > _MAX_PAIRS:
            return []
        if pair not in self._known:
            self._known[pair] = []  # Ends the walk of a recursive model.
            self._known[pair] = self._compare(sent, wanted, path)
        return self._known[pair]

    def _compare(self, sent: Schema, wanted: Schema, path: str) -> list[str]:
        offered, accepted = _choices(sent), _choices(wanted)
        if offered != [sent] or accepted != [wanted]:
            results = [self.compare(one, other, path) for one in offered for other in accepted]
            return results[0] if all(results) else []
        subject = f'"{path}"' if path else "the payload"
        if not _converts(sent, wanted):
            return [f"{subject} is sent as {'/'.join(_types(sent))} but must be {'/'.join(_types(wanted))}"]
        values, allowed = _values(sent), _values(wanted)
        if values and allowed and not any(value in allowed for value in values):
            return [f"{subject} is sent as one of {values} but must be one of {allowed}"]
        if "items" in sent and "items" in wanted:
            return self.compare(sent["items"], wanted["items"], f"{path}[]")
        return list(self._compare_fields(sent, wanted, path)) if "properties" in sent else []

    def _compare_fields(self, sent: Schema, wanted: Schema, path: str) -> Iterator[str]:
        prefix, riders = (f"{path}.", ()) if path else ("", self._riders)
        known = wanted.get("properties", {})
        for name in wanted.get("required", ()):
            if name not in sent["properties"] and name not in riders and not sent.get("additionalProperties"):
                yield f'the required field "{prefix}{name}" is not sent'
        unsent = {_spelling(name): name for name in known if name not in sent["properties"]}
        for name, field in sent["properties"].items():
            if name in known:
                yield from self.compare(field, known[name], prefix + name)
            elif (meant := unsent.get(_spelling(name))) and meant not in wanted.get("required", ()):
                yield f'"{prefix}{name}" is sent but is read as "{meant}", so its value would be lost'
            elif wanted.get("additionalProperties") is False and (path or name not in self._key):
                yield f'"{prefix}{name}" is sent, but extra fields are forbidden'


def _spelling(name: str) -> str:
    return name.casefold().replace("_", "").replace("-", "")


def _choices(schema: Schema) -> list[Schema]:
    return list(schema.get("anyOf") or schema.get("oneOf") or [schema])


def _values(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def _types(schema: Schema) -> list[str]:
    given = schema.get("type", [])
    return [given] if isinstance(given, str) else list(given)


def _converts(sent: Schema, wanted: Schema) -> bool:
    offered, accepted = set(_types(sent)), set(_types(wanted))
    if "number" in accepted or wanted.get("format") in ("date-time", "date", "time", "duration"):
        accepted |= {"integer", "number"}
    if "integer" in accepted:
        accepted.add("boolean")
    return not offered or not accepted or bool(offered & accepted)
