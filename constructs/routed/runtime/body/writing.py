"""Validates what a handler publishes or returns, and writes it as JSON. Every way out follows the same two rules:

- An instance of a model is valid already, so the model's validators do not run on it again.
- A Decimal that no annotation describes, as in a row from DynamoDB, is written as a number with all its digits.
"""

import json
import re
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from decimal import Decimal
from functools import cache
from os import urandom
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, SchemaSerializer, SchemaValidator, core_schema, to_json

from routed.runtime.body.schema import build, rewritten

_NUMBER_MARK = urandom(16).hex()
"""Pydantic cannot write an exact number. It writes a string that starts with this, which then loses its quotes."""


class PayloadWriter:
    """Writes payloads of one model."""

    def __init__(self, adapter: TypeAdapter[Any]) -> None:
        schema = adapter.core_schema
        for_validating = rewritten(schema, _pass_instances)
        self._validator: Any = adapter.validator if for_validating == schema else build(SchemaValidator, for_validating)
        self._serializer = _serializer_for(schema, adapter.serializer)
        self._schema = schema
        self._has_converted_defaults = False

    def validate(self, value: Any, from_attributes: bool | None = None) -> Any:
        """The function's own code may use a field's name where a sender must use its alias."""
        return self._validator.validate_python(value, from_attributes=from_attributes, by_alias=True, by_name=True)

    def json(self, valid: Any, **options: Any) -> str:
        return _unmark_numbers(self._serializer.to_json(valid, by_alias=True, **options).decode())

    def checked_json(self, valid: Any) -> str:
        """Raise PydanticSerializationError for a value of the wrong type, since all that it holds would be written.

        A model's own default may be of the wrong type. Few are, so they are looked for only after the first error.
        """
        try:
            return _unmark_numbers(self._serializer.to_json(valid, by_alias=True, warnings="error").decode())
        except PydanticSerializationError:
            if self._has_converted_defaults:
                raise

        self._serializer = build(
            SchemaSerializer, with_converted_defaults(rewritten(self._schema, _mark_untyped_numbers))
        )
        self._has_converted_defaults = True
        return self.checked_json(valid)


def untyped_json(value: Any, *, round_trip: bool = False, **options: Any) -> str:
    """Write a value that has no model."""
    marked = _mark_numbers(value, round_trip)
    return _unmark_numbers(to_json(marked, by_alias=True, round_trip=round_trip, **options).decode())


def json_value(value: Any, writer: PayloadWriter | None = None) -> Any:
    """Return a result as dicts, lists and leaves, for Lambda to write. Lambda writes a Decimal as an exact number.

    The result is not validated. If it does not fit the writer's model, it is written as if it had none.
    """
    if writer is not None:
        with suppress(PydanticSerializationError):
            return read_json_value(writer.checked_json(value))
    return read_json_value(untyped_json(value))


def read_json_value(text: str) -> Any:
    """A number that a float cannot hold becomes a Decimal."""

    def read_number(literal: str) -> float | Decimal:
        rounded, exact = float(literal), Decimal(literal)
        return rounded if Decimal(repr(rounded)) == exact else exact

    return json.loads(text, parse_float=read_number)


def _pass_instances(node: dict[str, Any]) -> Any:
    """Pydantic skips the fields of an instance, but runs its model's `after` and `wrap` validators once more."""
    if node["type"] not in ("function-after", "function-wrap") or "schema" not in node:
        return node
    model_node = node
    while model_node["type"].startswith("function-") and "schema" in model_node:
        model_node = model_node["schema"]
    model: Any = model_node.get("cls")
    decorators = getattr(model, "__pydantic_decorators__", None)
    own_validators = [validator.func for validator in decorators.model_validators.values()] if decorators else []
    is_revalidated = model_node.get("config", {}).get("revalidate_instances") == "always"
    if node["function"]["function"] not in own_validators or is_revalidated:
        return node
    inner = {name: part for name, part in node.items() if name != "ref"}
    return core_schema.no_info_wrap_validator_function(
        lambda value, validate: value if isinstance(value, model) else validate(value), inner, ref=node.get("ref")
    )


def _serializer_for(schema: Any, usual: Any) -> Any:
    changed = rewritten(schema, _mark_untyped_numbers)
    return usual if changed == schema else build(SchemaSerializer, changed)


@cache
def _marking_serializer(model: type) -> Any:
    """Return the serializer for a model or a dataclass that has untyped parts. For any other, return None."""
    try:
        return _serializer_for(TypeAdapter(model).core_schema, None)
    except PydanticUserError:  # It is a dataclass whose annotations pydantic cannot use, and so ignores.
        return None


def _mark_untyped_numbers(node: dict[str, Any]) -> Any:
    if node["type"] == "any" and "serialization" not in node:
        marking = core_schema.plain_serializer_function_ser_schema(
            lambda value, info: _mark_numbers(value, info.round_trip), info_arg=True
        )
        return node | {"serialization": marking}
    if _is_users_untyped_serializer(node):  # A Decimal that it returns by itself is still the field's own value.
        marking = core_schema.plain_serializer_function_ser_schema(
            lambda value, info: value if isinstance(value, Decimal) else _mark_numbers(value, info.round_trip),
            info_arg=True,
        )
        return node | {"return_schema": core_schema.any_schema(serialization=marking)}
    keeps_extra_fields = node["type"] == "model" and node.get("config", {}).get("extra_fields_behavior") == "allow"
    if keeps_extra_fields and node["schema"]["type"] == "model-fields":
        return node | {"schema": {"extras_schema": _mark_untyped_numbers({"type": "any"})} | node["schema"]}
    return node


def _is_users_untyped_serializer(node: dict[str, Any]) -> bool:
    function = node.get("function")
    is_users = callable(function) and not str(getattr(function, "__module__", "")).startswith("pydantic")
    return is_users and "return_schema" not in node


def _mark_numbers(value: Any, round_trip: bool) -> Any:
    if type(value) in (str, int, float):  # Most values are these, and the checks below are much slower.
        return value
    if isinstance(value, dict):
        return {name: _mark_numbers(item, round_trip) for name, item in value.items()}
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        return [_mark_numbers(item, round_trip) for item in value]
    if isinstance(value, Decimal) and value.is_finite():
        return f"{_NUMBER_MARK}{value}"
    is_model = isinstance(value, BaseModel) or (is_dataclass(value) and not isinstance(value, type))
    model: Any = type(value)
    if is_model and (serializer := _marking_serializer(model)):
        return serializer.to_python(value, mode="json", by_alias=True, round_trip=round_trip)
    return value


def _unmark_numbers(text: str) -> str:
    return re.sub(f'"{_NUMBER_MARK}([^"]+)"', r"\1", text) if _NUMBER_MARK in text else text


def with_converted_defaults(schema: Any) -> Any:
    """Return a schema that writes such a default as its field's type. One that is invalid is written as it is."""
    definitions = schema.get("definitions", [])

    def convert(node: dict[str, Any]) -> Any:
        if node["type"] != "default" or node.get("default_factory_takes_data"):
            return node
        if node["schema"].get("serialization", {}).get("is_field_serializer"):  # The model writes this field itself.
            return node
        default = node["default_factory"]() if "default_factory" in node else node.get("default")
        field_schema = core_schema.definitions_schema(node["schema"], definitions)
        if _fits(default, field_schema):
            return node
        validator = SchemaValidator(rewritten(field_schema, _without_validator))

        def write(value: Any, write_as_field: Any) -> Any:
            if type(value) is type(default):
                try:
                    value = validator.validate_python(value, strict=False)
                except ValidationError:
                    if value == default:
                        return value
            return write_as_field(value)

        serialization = core_schema.wrap_serializer_function_ser_schema(write, schema=node["schema"])
        return node | {"schema": core_schema.any_schema(serialization=serialization)}

    return rewritten(schema, convert)


def _without_validator(node: dict[str, Any]) -> Any:
    """Only the type of a default is converted. The user's validators could change its value."""
    if node["type"] in ("function-before", "function-after") and "ref" not in node:
        return node["schema"]
    return node


def _fits(value: Any, schema: Any) -> bool:
    try:
        SchemaSerializer(schema).to_json(value, warnings="error")
    except PydanticSerializationError:
        return False
    return True


def plain(value: Any, parents: frozenset[int] = frozenset()) -> Any:
    """Return all of a value's data. Pydantic's own dump writes each secret as asterisks, and drops excluded fields."""
    if isinstance(value, str | int | float):
        return value
    if id(value) in parents:  # A handler has made the value contain itself.
        return None
    parents |= {id(value)}
    if isinstance(value, BaseModel):
        value = vars(value) | (value.model_extra or {})
    elif is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    elif hasattr(type(value), "get_secret_value"):
        value = value.get_secret_value()
    if isinstance(value, Mapping):
        return {name: plain(item, parents) for name, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted((plain(item, parents) for item in value), key=repr)
    return [plain(item, parents) for item in value] if isinstance(value, list | tuple | deque) else value
