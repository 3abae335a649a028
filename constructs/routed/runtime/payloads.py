"""Makes a route's payload from a decoded body."""

import json
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from routed.registry.delivery import Reject
from routed.runtime.decoding import Document, may_lose_digits
from routed.runtime.keys import RIDERS

_SEQUENCES = {"list", "tuple", "named-tuple", "set", "frozenset", "deque", "generator"}
_NOT_SCHEMA = {"metadata", "serialization", "default", "expected"}


class Reader:
    def __init__(self, model: Any, adapter: TypeAdapter[Any] | None) -> None:
        self.raw = model if model in (str, bytes) else None
        self.adapter = adapter
        nodes = list(_nodes(self.adapter.core_schema)) if self.adapter else []
        self.has_decimal = any(node.get("type") == "decimal" for node in nodes)
        self.takes_list = self.adapter is not None and _is_sequence(self.adapter.core_schema, nodes)
        self.is_object = isinstance(model, type) and issubclass(model, BaseModel) and not model.__pydantic_root_model__
        self._strict = any(node.get("strict") is True for node in nodes)
        self._names = {name for node in nodes for name in _field_names(node)}

    def read(self, document: Document) -> Any:
        """The payload for a JSON document; Reject if it does not fit."""
        if self.adapter is None:
            return json.loads(document.json()) if document.precise else document.value
        if self.raw:
            return document.json() if self.raw is str else document.json().encode()
        try:
            return self._validate(document)
        except ValidationError as error:
            blamed = {each["loc"][:1] for each in error.errors(include_input=False)}
            riders = {name for name in RIDERS if (name,) in blamed and name not in self._names}
            if not (riders and isinstance(document.value, dict)):
                raise self._invalid(error) from None
        return self.read(document.part({name: item for name, item in document.value.items() if name not in riders}))

    def at_once(self, body: str) -> Any:
        """The payload for a well-formed object, without decoding it first; None if `read` has to decide."""
        try:
            if self.adapter and self.is_object and not (self.has_decimal and may_lose_digits(body.encode())):
                return self.adapter.validator.validate_json(body)
        except Exception:
            pass
        return None

    def convert(self, value: Any) -> Any:
        """The payload for Python values that AWS has typed already."""
        if self.adapter is None or self.raw:
            return self.read(Document(value, json.dumps(value, default=str))) if self.raw else value
        try:
            return self.adapter.validate_python(value, strict=False)
        except ValidationError as error:
            raise self._invalid(error) from None

    def _validate(self, document: Document) -> Any:
        assert self.adapter is not None
        validate_json: Callable[[str], Any] = self.adapter.validator.validate_json
        if not (document.precise and self.has_decimal):
            return validate_json(document.json())
        if self._strict:
            validate_json(document.json())  # Only the JSON path knows what strict means for a date or a UUID.
        return self.adapter.validate_python(document.value, strict=False)

    def _invalid(self, error: ValidationError) -> Reject:
        return Reject(explain(error, self._names))


def explain(error: ValidationError, fields: Container[str]) -> str:
    """A validation error as field names and error codes.

    Pydantic's messages quote input, and its paths hold the input's dict keys, so a part of a path is shown only if
    it is an index or is known to be the name of a field.
    """
    problems = []
    for each in error.errors(include_url=False, include_context=False, include_input=False)[:5]:
        known = fields or _guess_fields(error.title, each["loc"], each["type"])
        path = ".".join(str(part) if _is_index(part) or part in known else "*" for part in each["loc"])
        problems.append(f"{path or 'the body'}: {each['type']}")
    more = f"; and {error.error_count() - 5} more" if error.error_count() > 5 else ""
    return f"invalid {error.title}: {'; '.join(problems)}{more}"


def _is_index(part: object) -> bool:
    return isinstance(part, int) and part < 100_000


def _guess_fields(title: str, path: tuple[int | str, ...], code: str) -> set[int | str]:
    """The fields of the models named `title`, for an error that a handler's own validation raised."""
    models, names = [BaseModel], set(path[-1:] if code == "missing" else ())
    while models:
        model = models.pop()
        models += model.__subclasses__()
        if model.__name__ == title:
            names.update(model.model_fields)
    return names


def _nodes(schema: Any) -> Iterator[Mapping[str, Any]]:
    pending = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            is_schema = isinstance(node.get("type"), str)
            yield node
            pending += [item for name, item in node.items() if not (is_schema and name in _NOT_SCHEMA)]
        elif isinstance(node, list | tuple):
            pending += node


def _field_names(node: Mapping[str, Any]) -> Iterator[str]:
    if not isinstance(node.get("type"), str):
        return
    if isinstance(node.get("fields"), dict):
        yield from node["fields"]
    yield from (name for name in (node.get("name"), node.get("validation_alias")) if isinstance(name, str))


def _is_sequence(schema: Mapping[str, Any], nodes: list[Mapping[str, Any]]) -> bool:
    """Whether the outermost type, under its wrappers, takes a JSON array."""
    if schema["type"] == "definition-ref":
        return _is_sequence(next(node for node in nodes if node.get("ref") == schema["schema_ref"]), nodes)
    if schema["type"] == "union":
        return any(_is_sequence(each[0] if isinstance(each, tuple) else each, nodes) for each in schema["choices"])
    inner = schema.get("schema") or schema.get("json_schema") or schema.get("lax_schema")
    return schema["type"] in _SEQUENCES or (inner is not None and _is_sequence(inner, nodes))
