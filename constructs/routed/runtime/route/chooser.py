"""Reads a body's key and validates its payload in one pass. Reading the key first would parse the body twice."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_core import SchemaValidator, core_schema

from routed.registry.layout import FieldPath, at
from routed.runtime.route.compiled import CompiledRoute
from routed.runtime.route.invalid import first_errors

Tags = tuple[str, ...]


class Chooser:
    """`routes` are by the values of `key_fields`. The payload is the body, or what it has at `payload`."""

    def __init__(self, routes: Mapping[Tags, CompiledRoute], key_fields: Sequence[FieldPath], payload: FieldPath):
        self.routes = {tags: route for tags, route in routes.items() if route.reader.takes_text_as_it_is}
        self._width, self._payload = len(key_fields), payload
        self.depth = self._width + len(payload)
        """How many parts of an error's path are not the model's."""
        readers = [route.reader for route in self.routes.values()]
        self._widest = min(readers, key=lambda reader: reader.large, default=None)
        self._looks = {look for reader in readers for look in reader.looks}
        self.suits_below = self._widest.large if self._widest and not self._looks else 0
        """A shorter text needs no call of `suits`."""
        self._definitions: dict[str, Any] = {}
        union = self._union(self.routes, key_fields) if self.routes else core_schema.none_schema()
        self.choose = SchemaValidator(
            core_schema.definitions_schema(union, [*self._definitions.values()])
        ).validate_json
        """Gives the route and the payload."""

    def suits(self, text: str) -> bool:
        """Whether no route's reader would want to see this text first."""
        widest = self._widest
        if widest is None or (len(text) >= widest.large and widest.could_overwhelm(text)):
            return False
        return not any(look(text) for look in self._looks)

    def blamed(self, error: ValidationError) -> CompiledRoute | None:
        """The route whose model refused the payload. None means that no validator has run."""
        for first in first_errors(error):
            if len(first["loc"]) >= self.depth + (first["type"] == "missing"):
                return self.routes.get(first["loc"][: self._width])
        return None

    def _union(self, routes: Mapping[Tags, CompiledRoute], key_fields: Sequence[FieldPath]) -> Any:
        if not key_fields:
            return self._choice(routes[()])
        grouped: dict[str, dict[Tags, CompiledRoute]] = {}
        for tags, route in routes.items():
            grouped.setdefault(tags[0], {})[tags[1:]] = route
        choices: dict[Any, Any] = {tag: self._union(each, key_fields[1:]) for tag, each in grouped.items()}
        path: list[str | int] = [*key_fields[0]]
        return core_schema.tagged_union_schema(choices, path)

    def _choice(self, route: CompiledRoute) -> Any:
        schema = route.reader.schema
        if schema["type"] == "definitions":
            self._definitions |= {each["ref"]: each for each in schema["definitions"]}
            schema = schema["schema"]
        if not (path := self._payload):
            return core_schema.no_info_after_validator_function(lambda payload: (route, payload), schema)
        for name in reversed(path):
            schema = core_schema.typed_dict_schema({name: core_schema.typed_dict_field(schema)})
        if len(path) == 1:
            return core_schema.no_info_after_validator_function(lambda body: (route, body[name]), schema)
        return core_schema.no_info_after_validator_function(lambda body: (route, at(body, path)), schema)
