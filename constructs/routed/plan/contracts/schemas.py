"""JSON schemas of models, with `x-` notes of all that decides what they accept and JSON Schema cannot say."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, SkipJsonSchema, WithJsonSchema
from pydantic_core import SchemaValidator, to_jsonable_python

from routed.plan.contracts.code import code_in
from routed.plan.contracts.constraints import with_constraints_on_the_type
from routed.plan.manifest import Schema
from routed.registry.layout import FieldPath

Mode = Literal["validation", "serialization"]
CODE, LIMITS, NAMES, FIELD, KEYS = "x-code", "x-limits", "x-also-named", "x-field", "x-keys"
"""The user's code that sees a value; limits with no keyword; a property's other names; its field; a dict's keys."""
PLACES = "x-places"
"""The fields of a named tuple, in order."""
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
_DIGITS = ("max_digits", "decimal_places")
_LIMITS = ("tz_constraint", "now_op", "allowed_schemes", *_DIGITS)
_ONLY_WORDS = ("title", "description", "example", "examples", "deprecated", "readOnly", "externalDocs", "$comment")
_ENCODINGS = {"utf8": "binary", "base64": "base64url", "hex": "hex"}
_TEMPORAL = ("date", "time", "datetime", "timedelta")


class _Whole(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default", "skipped-discriminator"}  # noqa: RUF012

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def field_is_required(self, field: Any, total: bool) -> bool:
        """A field with a default is always sent."""
        if self.mode == "serialization" and field["type"] != "typed-dict-field":
            return not field.get("serialization_exclude_if")
        return super().field_is_required(field, total) or self._refuses_its_default(field["schema"])

    def generate_inner(self, schema: Any) -> Schema:
        schema, unplaced = with_constraints_on_the_type(schema)
        made = super().generate_inner(_undisguised(schema))
        if notes := dict(self._notes(schema, unplaced)):
            # Under its reference, if this node is what made that.
            defined = self.get_schema_from_definitions(made["$ref"]) if "ref" in schema and "$ref" in made else None
            target = dict(made) if defined is None else defined
            code = [each for each in notes.pop(CODE, []) if each not in target.get(CODE, ())] + target.get(CODE, [])
            target |= notes | ({CODE: code} if code else {})
            return target if defined is None else made
        return made

    def decimal_schema(self, schema: Any) -> Schema:
        """Pydantic's own has a pattern that changes with its version."""
        bounds = {keyword: float(schema[name]) for name, keyword in _BOUNDS.items() if name in schema}
        bounds |= {"multipleOf": float(schema["multiple_of"])} if "multiple_of" in schema else {}
        return {"type": ["number", "string"] if self.mode == "validation" else "string", "format": "decimal", **bounds}

    def str_schema(self, schema: Any) -> Schema:
        """Stripping can only refuse a text that must have something left."""
        made = super().str_schema(schema)
        strips = self.mode == "validation" and schema.get("strip_whitespace", self._config.str_strip_whitespace)
        return made | (
            {LIMITS: {"strip_whitespace": True}} if strips and made.keys() & {"minLength", "pattern"} else {}
        )

    def bytes_schema(self, schema: Any) -> Schema:
        encoding = self._config.val_json_bytes if self.mode == "validation" else self._config.ser_json_bytes
        return super().bytes_schema(schema) | {"format": _ENCODINGS[encoding]}

    def dict_schema(self, schema: Any) -> Schema:
        keys = self.generate_inner(schema["keys_schema"]) if "keys_schema" in schema else {}
        made: Schema = {
            "type": "object",
            "additionalProperties": self.generate_inner(schema.get("values_schema", {"type": "any"})),
        }
        self.update_with_validations(made, schema, self.ValidationsMapping.object)
        return made | ({} if keys in ({}, {"type": "string"}) else {KEYS: keys})

    def _notes(self, schema: Any, unplaced: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        if code := code_in(schema, self.mode, self._config, unplaced):
            yield CODE, code
        if limits := self._limits(schema):
            yield LIMITS, to_jsonable_python(limits)
        if names := getattr(schema.get("cls") or schema.get("function"), "_fields", None):
            yield PLACES, list(names)
        if self.mode == "validation" and (alias := schema.get("validation_alias")):
            paths = [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
            yield NAMES, [".".join(map(str, each)) for each in paths]

    def _limits(self, schema: Any) -> dict[str, Any]:
        given = {name: schema.get(name) for name in _LIMITS}
        if schema.get("type") in _TEMPORAL:
            read = SchemaValidator({"type": schema["type"]}).validate_python  # A bound may be given as a number.
            given |= {name: read(schema[name]) for name in _BOUNDS if name in schema}
            given["unit"] = self._unit(schema["type"])
        if self.mode == "validation":
            given["strict"] = schema.get("config", {}).get("strict") or schema.get("strict")
        if None not in (digits := [given[name] for name in _DIGITS]):
            given["whole_digits"] = digits[0] - digits[1]
        return {name: each for name, each in given.items() if each is not None and each is not False}

    def _unit(self, kind: str) -> str | None:
        """Of a time that is a number."""
        settings: Mapping[str, Any] = self._config.config_dict
        if self.mode == "validation":
            unit = settings.get("val_temporal_unit") if kind.startswith("date") else None
        else:
            unit = settings.get("ser_json_temporal") or (
                settings.get("ser_json_timedelta") if kind == "timedelta" else None
            )
        return {"float": "seconds", "seconds": "seconds", "milliseconds": "milliseconds"}.get(str(unit))

    def _refuses_its_default(self, schema: Any) -> bool:
        if schema["type"] == "default" and schema.get("validate_default", self._config.validate_default):
            try:
                default = schema["default"] if "default" in schema else schema["default_factory"]()
                SchemaValidator(schema["schema"]).validate_python(default)
            except Exception as error:  # Any other means that the field cannot be judged alone.
                return isinstance(error, ValidationError)
        return False

    def _named_required_fields_schema(self, named_required_fields: Any) -> Schema:
        if self.mode == "validation" and not self._config.validate_by_alias:
            named_required_fields = [
                (*about, field | {"validation_alias": about[0]}) for *about, field in named_required_fields
            ]
        made = super()._named_required_fields_schema(named_required_fields)
        by_name = self.mode == "validation" and (self._config.validate_by_name or self._config.populate_by_name)
        for (field, _, _), (name, each) in zip(named_required_fields, list(made["properties"].items()), strict=False):
            others = [one for one in (*each.pop(NAMES, ()), *[field] * bool(by_name)) if one != name]
            each |= {NAMES: list(dict.fromkeys(others))} if others else {}
            each |= {FIELD: field} if field != name else {}
        return made


def schema_of(adapter: TypeAdapter[Any] | None, mode: Mode) -> Schema | None:
    try:
        return adapter and adapter.json_schema(mode=mode, schema_generator=_Whole)
    except Exception:  # A model's own schema hooks can raise anything, and none of it matters at run time.
        return None


def schemas_of(adapters: Mapping[Any, TypeAdapter[Any]]) -> tuple[dict[Any, Schema], Schema]:
    """What several models accept, and the definitions that they share."""
    with suppress(Exception):
        inputs: list[tuple[Any, Mode, TypeAdapter[Any]]] = [(key, "validation", each) for key, each in adapters.items()]
        made, shared = TypeAdapter.json_schemas(inputs, schema_generator=_Whole)
        return {key: each for (key, _), each in made.items()}, shared
    return {key: {} for key in adapters}, {}


def schema_within(path: FieldPath, schema: Schema) -> Schema:
    """Of the body that has such a payload at `path`."""
    inner = {name: each for name, each in schema.items() if name != "$defs"}
    for name in reversed(path):
        inner = {"type": "object", "properties": {name: inner}, "required": [name]}
    return inner | ({"$defs": schema["$defs"]} if "$defs" in schema else {})


def _undisguised(schema: Any) -> Any:
    """Without the annotations that hide a type from a schema, or give it another: validation goes on regardless."""
    metadata = dict(schema.get("metadata") or {})
    disguises = (SkipJsonSchema,) if schema.get("type") == "function-plain" else (SkipJsonSchema, WithJsonSchema)
    if hooks := metadata.get(name := "pydantic_js_annotation_functions"):
        metadata[name] = [each for each in hooks if not isinstance(getattr(each, "__self__", None), disguises)]
    if isinstance(extra := metadata.get(name := "pydantic_js_extra"), dict):
        metadata[name] = {word: each for word, each in extra.items() if word in _ONLY_WORDS or word.startswith("x-")}
    return schema | {"metadata": metadata} if metadata else schema
