"""Makes the body of a payload that is to be published."""

import json
from collections.abc import Iterable, Mapping
from math import isfinite
from typing import Any

from pydantic import ValidationError

from routed.registry.errors import PublishError
from routed.registry.handlers import model_name
from routed.registry.layout import FieldPath, at
from routed.registry.publisher import Publisher
from routed.registry.source import Source
from routed.runtime.route.decoding import parse_exactly
from routed.runtime.route.invalid import explain
from routed.runtime.values import plain


def bodies_of(publisher: Publisher[Any], source: Source, payloads: Iterable[Any]) -> list[str | bytes]:
    """`source` is the publisher's, with a stage's options."""
    path = source.layout.payload
    return [within(path, _serialized(publisher, each), is_json=not publisher.is_raw) for each in payloads]


def _serialized(publisher: Publisher[Any], payload: Any) -> str | bytes:
    try:
        valid = publisher.adapter.validate_python(payload)
    except ValidationError as error:
        raise PublishError(
            f"{publisher.source.label} takes {model_name(publisher.model)}, and was given "
            f"{type(payload).__name__} ({explain(error)})."
        ) from None
    if isinstance(valid, str | bytes) and publisher.is_raw:
        return valid
    text = publisher.adapter.dump_json(valid, by_alias=True, round_trip=True).decode()
    if "null" in text and _has_no_json(plain(valid)):
        raise PublishError(f"{publisher.source.label}: a float is infinite or not a number, and would arrive as null.")
    return text


def within(path: FieldPath, payload: str | bytes, *, is_json: bool = True) -> str | bytes:
    """The body that has a payload at `path`."""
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
    if key is None:
        return body
    if (value := _object_in(body)) is None:
        raise PublishError(
            "here the key goes in the body, which must be a JSON object. Give each element of an array its own."
        )
    if (own := at(value, field)) is not None and own != key:
        raise PublishError(f'the payload\'s own {".".join(field)} differs from its key, "{key}"')
    if own is not None:
        return body
    if field[0] not in value:
        return _prefixed(as_text(within(field, json.dumps(key))), body, value)
    document = parse_exactly(as_text(body).removeprefix("\ufeff"))
    holder = document.value
    for name in field[:-1]:
        holder[name] = {} if holder.get(name) is None else holder[name]
        if not isinstance(holder := holder[name], dict):
            raise PublishError(f'the key goes in {".".join(field)}, but the payload\'s "{name}" is no object')
    holder[field[-1]] = key
    return document.json(document.value)


def with_fields(body: str | bytes, fields: Mapping[str, str]) -> str | bytes:
    """Add those that a JSON object lacks. Any other body stays as it is."""
    if not fields or (value := _object_in(body)) is None:
        return body
    added = {name: text for name, text in fields.items() if name not in value}
    return _prefixed(json.dumps(added, separators=(",", ":")), body, value) if added else body


def _object_in(body: str | bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(body.removeprefix("\ufeff") if isinstance(body, str) else body)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _prefixed(fields: str, body: str | bytes, value: dict[str, Any]) -> str:
    """The body is otherwise left as it is, digit for digit."""
    return fields[:-1] + ("," if value else "") + as_text(body).partition("{")[2]


def _has_no_json(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_no_json, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) and not isfinite(value)
