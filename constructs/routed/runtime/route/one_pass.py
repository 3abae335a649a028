"""Reads a body's key and validates its payload in one pass.

Reading the key first, or cutting out the payload's field first, would parse every body twice. So the models of the
routes are joined into one pydantic schema: a union that is tagged by the key, in which each model stands at the
payload's field.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_core import SchemaValidator, core_schema

from routed.registry.layout import FieldPath, value_at
from routed.runtime.body.decoding import may_lose_digits
from routed.runtime.body.payloads import first_errors, may_be_envelope
from routed.runtime.message import Message
from routed.runtime.route.compiled import CompiledRoute, Tags


class OnePassReader:
    def __init__(
        self, routes: Mapping[Tags, CompiledRoute], key_fields: Sequence[FieldPath], payload_field: FieldPath
    ) -> None:
        # A route without a model, or whose model needs the key removed from the body first, cannot take part.
        self._routes = {
            tags: route
            for tags, route in routes.items()
            if route.reader.validator and not route.reader.forbidden_fields
        }
        self._key_count = len(key_fields)
        self._payload_field = payload_field
        self._depth = len(key_fields) + len(payload_field)
        """How many parts at the start of an error's path are tags or lead to the payload, and are not the model's."""
        readers = [route.reader for route in self._routes.values()]
        self._most_limited_reader = min(readers, key=lambda reader: reader.safe_length, default=None)
        """The reader whose model can make the most errors of a text, and so allows the shortest one unchecked."""
        self._has_decimal = any(reader.traits.has_decimal for reader in readers)
        self._could_pass_envelope = any(reader.could_pass_envelope for reader in readers)
        self._definitions: dict[str, Any] = {}
        union = self._union(self._routes, key_fields) if self._routes else core_schema.none_schema()
        self._validator = SchemaValidator(core_schema.definitions_schema(union, list(self._definitions.values())))

    def read(self, message: Message, text: str) -> CompiledRoute | None:
        """Give the message its payload, and return its route. Raise Reject if the payload is invalid.

        Return None if the body needs the slower way. In that case, none of the user's validators has run.
        """
        if self._needs_more_than_validation(text):
            return None
        route: CompiledRoute | None
        try:
            route, message.payload = self._validator.validate_json(text)
        except ValidationError as error:
            route = self._route_that_refused(error)
            if route is None:
                return None
            if self._key_count:
                message.known_key = route.key
            payload_text = route.reader.text_at(text, self._payload_field) if self._payload_field else text
            message.payload = route.reader.recover_or_reject(payload_text, error, self._depth)
        return route

    def _needs_more_than_validation(self, text: str) -> bool:
        """Return whether the `PayloadReader` of any route would do more with this text than validate it."""
        limited = self._most_limited_reader
        return (
            limited is None
            or (len(text) >= limited.safe_length and limited.could_have_too_many_errors(text))
            or (self._has_decimal and may_lose_digits(text))
            or (self._could_pass_envelope and may_be_envelope(text))
        )

    def _route_that_refused(self, error: ValidationError) -> CompiledRoute | None:
        """Return the route whose model raised the error, or None if validation never got as far as a model."""
        for details in first_errors(error):
            path = details["loc"]
            is_payload_missing = details["type"] == "missing" and len(path) == self._depth
            if len(path) >= self._depth and not is_payload_missing:
                return self._routes.get(path[: self._key_count])
        return None

    def _union(self, routes: Mapping[Tags, CompiledRoute], key_fields: Sequence[FieldPath]) -> Any:
        """Return a union that is tagged by the first key field, with a nested union for each further one."""
        if not key_fields:
            return self._choice(routes[()])
        by_first_tag: dict[str, dict[Tags, CompiledRoute]] = {}
        for tags, route in routes.items():
            by_first_tag.setdefault(tags[0], {})[tags[1:]] = route
        choices: dict[Any, Any] = {tag: self._union(rest, key_fields[1:]) for tag, rest in by_first_tag.items()}
        discriminator: list[str | int] = list(key_fields[0])
        return core_schema.tagged_union_schema(choices, discriminator)

    def _choice(self, route: CompiledRoute) -> Any:
        """Return the schema that validates a body for one route, and whose result is the route and the payload."""
        schema, path = route.reader.schema, self._payload_field
        if schema["type"] == "definitions":  # A schema has one list of them, so those of all models are gathered.
            self._definitions |= {definition["ref"]: definition for definition in schema["definitions"]}
            schema = schema["schema"]
        for name in reversed(path):
            schema = core_schema.typed_dict_schema({name: core_schema.typed_dict_field(schema)})
        return core_schema.no_info_after_validator_function(lambda body: (route, value_at(body, path)), schema)
