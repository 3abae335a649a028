"""Reads and writes the key in a body, and words the reason for a key that has no route."""

import json
import re
from collections.abc import Collection, Hashable, Mapping
from functools import cache
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import SchemaValidator, core_schema

from routed.registry.delivery import Reject, rejection
from routed.registry.errors import PublishError, nearest, quoted
from routed.registry.layout import FieldPath, Layout, value_at
from routed.runtime.body.decoding import parse_exactly, text_of, within_limits
from routed.runtime.record import ID_ATTRIBUTE

TRACE_FIELDS = ("traceparent", "tracestate")
"""They are attributes of a message, or fields of its body where the source has no attributes."""
REASON_ATTRIBUTE = "routed_reason"
"""The attribute of a dead letter that holds its reason."""
DETAILS_ATTRIBUTE = "routed_failure"
"""The attribute of a dead letter that holds, as JSON, what else is known about its failure."""
DEAD_LETTER_ATTRIBUTES = (REASON_ATTRIBUTE, DETAILS_ATTRIBUTE)
RESERVED_ATTRIBUTES = (ID_ATTRIBUTE, *DEAD_LETTER_ATTRIBUTES)


class NotAString(NamedTuple):
    """A value of another type that a body has in the place of its key."""

    type: str
    text: str


def key_in(value: Any, field: FieldPath) -> Hashable:
    """Return the key in a parsed body: a string, a NotAString, or None if there is none."""
    key = value_at(value, field) if field else None
    if key is None or isinstance(key, str):
        return key
    return NotAString(type(key).__name__, str(key)[:256])


def key_in_body(body: str | bytes, field: FieldPath) -> Hashable:
    """Do the same for a body that is not parsed. A body that is no JSON object has no key."""
    if not field:
        return None
    try:
        return key_in(_reader_of_one_field(field[0]).validate_json(within_limits(text_of(body))), field)
    except (Reject, ValidationError):
        return None


def may_have_field(name: str, text: str) -> bool:
    """Return False only if a JSON text is certain to have no field of this name. This is much quicker than parsing."""
    if name in text:
        return True
    if "\\" not in text:
        return False
    # JSON can spell any character as an escape. For plain ASCII, such an escape starts with \u002 to \u007.
    return not name.isascii() or "/" in name or re.search(r"\\u00[2-7]", text) is not None


def showable(key: Any) -> str | None:
    """Return the key, unless it looks like personal data or JSON that was put in its place by mistake."""
    if not isinstance(key, str) or len(key) > 256:
        return None
    without_path_parameters = re.sub(r"/\{\w+\+?}", "", key)
    return None if re.search(r"[@{}\n]|\d{12}", without_path_parameters) else key


def no_route(key: Hashable, known: Collection[str], layout: Layout) -> Reject:
    """Return the rejection of a message whose key is missing, unknown or not a string."""
    if key is None:
        problem = f"missing key: there is no {layout.key_place}, and the source has no default_key."
    elif not isinstance(key, str):
        kind, text = key if isinstance(key, NotAString) else (type(key).__name__, key)
        problem = f"invalid key: {layout.key_name} is of type {kind}, not a string.{nearest(text, known, or_all=False)}"
    else:
        name = f' "{key}"' if showable(key) else ""
        problem = f"unknown key{name}.{nearest(key, known, or_all=False)}"
    return rejection(f"{problem} Registered: {quoted(known)}.")


@cache
def _reader_of_one_field(name: str) -> SchemaValidator:
    """Return a validator that makes Python objects of only one field of a JSON object."""
    field = core_schema.typed_dict_field(core_schema.any_schema(), required=False)
    return SchemaValidator(core_schema.typed_dict_schema({name: field}))


def within(path: FieldPath, payload: str | bytes, *, is_json: bool = True) -> str | bytes:
    """Return the body that has a payload at `path`."""
    if not path:
        return payload
    text = as_text(payload) if is_json else json.dumps(as_text(payload))
    return "".join(f"{{{json.dumps(name)}:" for name in path) + text + "}" * len(path)


def as_text(body: str | bytes) -> str:
    try:
        return body if isinstance(body, str) else body.decode()
    except UnicodeDecodeError:
        raise PublishError("only a stream takes bytes that are not UTF-8 text") from None


def with_key(body: str | bytes, field: FieldPath, key: str | None) -> str | bytes:
    """Return the body with the key at `field`. Raise PublishError if it has no place for it, or has another key."""
    if key is None:
        return body
    value = _object_in(body)
    if value is None:
        raise PublishError(
            "here the key goes in the body, which must be a JSON object. Give each element of an array its own."
        )
    own_key = value_at(value, field)
    if own_key == key:
        return body
    if own_key is not None:
        raise PublishError(f'the payload\'s own {".".join(field)} differs from its key, "{key}"')
    if field[0] not in value:
        return _merged(as_text(within(field, json.dumps(key))), body, is_empty=not value)
    document = parse_exactly(as_text(body).removeprefix("\ufeff"))
    parent = document.value
    for name in field[:-1]:
        if parent.get(name) is None:
            parent[name] = {}
        parent = parent[name]
        if not isinstance(parent, dict):
            raise PublishError(f'the key goes in {".".join(field)}, but the payload\'s "{name}" is no object')
    parent[field[-1]] = key
    return document.json(document.value)


def with_fields(body: str | bytes, fields: Mapping[str, str]) -> str | bytes:
    """Add the fields that a JSON object lacks. Any other body stays as it is."""
    value = _object_in(body) if fields else None
    if value is None:
        return body
    added = {name: text for name, text in fields.items() if name not in value}
    return _merged(json.dumps(added, separators=(",", ":")), body, is_empty=not value) if added else body


def _object_in(body: str | bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(body.removeprefix("\ufeff") if isinstance(body, str) else body)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _merged(first: str, body: str | bytes, *, is_empty: bool) -> str:
    """Join the texts of two JSON objects. The body is not parsed and written again, so it keeps every digit."""
    return first.removesuffix("}") + ("" if is_empty else ",") + as_text(body).partition("{")[2]
