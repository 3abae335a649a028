"""Fast ways to run a well-formed object through a bare route, parsing it once.

A shortcut only ever succeeds or declines. What it declines goes to the `Table`, which alone decides what a failure is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, AnyStr

from pydantic_core import SchemaValidator, core_schema

from routed.runtime.calls import Bound, direct, finish
from routed.runtime.cursor import Cursor
from routed.runtime.decoding import may_lose_digits
from routed.runtime.keys import KEY
from routed.runtime.table import Table
from routed.runtime.transports.sqs import ENVELOPE_SIGN

Validate = Callable[[Any], Any]
Shortcut = tuple[Validate, Callable[[Any], Any]]


def by_key(table: Table, key: str | None, may_be_wrapped: bool) -> Shortcut | None:
    """The validator and call for a key that is known before the body is read."""
    bound = table.claimant(key)
    if bound is None or bound.route.adapter is None or not _qualifies(bound):
        return None
    validate = _exact(bound.route.adapter.validator.validate_json, bound.reader.has_decimal)
    return _unwrapped(validate) if may_be_wrapped and _might_accept_an_envelope(bound) else validate, direct(bound)


def decline(body: Any) -> Any:
    """A validator for where there is no shortcut."""
    raise LookupError


def by_body(table: Table, encode: Callable[[str], AnyStr], may_be_wrapped: bool) -> Callable[[AnyStr, Cursor], bool]:
    """Return `attempt(body, cursor)`, for bodies whose key is inside them, if anywhere."""
    keyed = [bound for key, bound in table.routes.items() if key not in table.ignored and _qualifies(bound)]
    choose = _exact(_union(keyed), any(bound.reader.has_decimal for bound in keyed)) if keyed else decline
    only = (keyed[0].route.key, direct(keyed[0])) if len(keyed) == 1 else None

    def attempt_keyed(body: AnyStr, cursor: Cursor) -> bool:
        try:
            if only:
                cursor.key, call = only
                payload = choose(body)
            else:
                cursor.key = None
                cursor.key, call, payload = choose(body)
        except Exception:
            return False
        cursor.payload = payload
        if (result := call(payload)) is not None:
            finish(result)
        return True

    if (keyless := by_key(table, table.default_key, may_be_wrapped)) is None:
        return attempt_keyed
    validate, call = keyless
    key_matters = bool(table.routes or table.ignored)
    key = table.default_key if key_matters else None
    signs = [encode(KEY), encode("\\u00")] * key_matters

    def attempt(body: AnyStr, cursor: Cursor) -> bool:
        for sign in signs:
            if body.find(sign) >= 0:
                return attempt_keyed(body, cursor)
        cursor.key, cursor.unread = key, body
        try:
            payload = cursor.payload = validate(body)
        except Exception:
            return False
        if (result := call(payload)) is not None:
            finish(result)
        return True

    return attempt


def _qualifies(bound: Bound) -> bool:
    return bound.bare and bound.reader.is_object


def _might_accept_an_envelope(bound: Bound) -> bool:
    """A required field in lower case rules that out, since every field of an SNS envelope is capitalized."""
    model = bound.route.event_model
    names = (field.validation_alias or name for name, field in model.model_fields.items() if field.is_required())
    return bool(model.__pydantic_decorators__.model_validators) or not any(str(name)[:1].islower() for name in names)


def _unwrapped(validate: Validate) -> Validate:
    return lambda body: decline(body) if ENVELOPE_SIGN in body else validate(body)


def _union(routes: list[Bound]) -> Validate:
    """One validator that reads the key, validates against that key's model and, among several, says which it was."""
    choices: dict[Any, Any] = {}
    definitions: dict[str, Any] = {}
    for bound in routes:
        assert bound.route.adapter is not None
        schema: Any = bound.route.adapter.core_schema
        if schema["type"] == "definitions":
            definitions.update((each["ref"], each) for each in schema["definitions"])
            schema = schema["schema"]
        tag = partial(_tagged, bound.route.key, direct(bound))
        choices[bound.route.key] = core_schema.no_info_after_validator_function(tag, schema) if routes[1:] else schema
    union = core_schema.tagged_union_schema(choices, KEY)
    return SchemaValidator(core_schema.definitions_schema(union, list(definitions.values()))).validate_json


def _tagged(key: str | None, call: Any, payload: Any) -> tuple[Any, Any, Any]:
    return key, call, payload


def _exact(validate: Validate, has_decimal: bool) -> Validate:
    """Pydantic reads a JSON number as a float before it makes a Decimal, so decline where that could lose digits."""

    def checked(body: str | bytes) -> Any:
        if may_lose_digits(body.encode() if isinstance(body, str) else body):
            raise ValueError
        return validate(body)

    return checked if has_decimal else validate
