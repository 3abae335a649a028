"""Makes a route's payload from a body. A model validates it once, as JSON, whatever carried it."""

import json
import re
from base64 import b64encode
from collections.abc import Container, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import SchemaValidator, from_json

from routed.registry.delivery import rejection
from routed.registry.layout import KEY, FieldPath, value_at
from routed.runtime.body.decoding import (
    MAYBE_ROUNDED,
    Document,
    encoded_mistake,
    may_lose_digits,
    parse,
    parse_exactly,
    text_of,
    within_limits,
)
from routed.runtime.body.keys import TRACE_FIELDS, may_have_field
from routed.runtime.body.schema import Traits, build, rewritten

if TYPE_CHECKING:
    from routed.runtime.body.outline import Outline

MAX_ERRORS = 200_000
"""Pydantic gathers every error, at some 600 bytes each. If a body could have more, each list stops at its first."""
MAX_ERRORS_WITH_INIT = 400_000
"""A model's own `__init__` validates with the class's schema, whose lists do not stop. Only a limit helps there."""
_EXTRA_FIELD_ERRORS = ("extra_forbidden", "unexpected_keyword_argument")
_STRING_FIELD = re.compile(r'"(?P<name>[^"]+)": ?"[^"\\]*"(?P<next>[,}])')
_MARKERS = (
    '"detail-type"',
    '"Records"',
    '"TopicArn"',
    '"requestPayload"',
    '"logEvents"',
    "s3:TestEvent",
    '"eventSource"',
)
_ENVELOPE_FIELDS = """
    version id detail-type source account time region resources detail replay-name Records
    Type MessageId TopicArn Subject Message Timestamp SignatureVersion Signature SigningCertURL UnsubscribeURL
    SubscribeURL Token MessageAttributes SequenceNumber
    timestamp requestContext requestPayload responseContext responsePayload
    messageType owner logGroup logStream subscriptionFilters logEvents policyLevel
    Service Event Time Bucket RequestId HostId
    eventID eventName eventVersion eventSource eventSourceARN awsRegion dynamodb userIdentity recordFormat tableName
    messageId receiptHandle body attributes messageAttributes md5OfBody md5OfMessageAttributes
    kinesisSchemaVersion partitionKey sequenceNumber data approximateArrivalTimestamp invokeIdentityArn encryptionType
"""
"""The fields at the top of the envelopes that `envelope_of` knows."""
_ERRORS_SHOWN = 5


class PayloadReader:
    """Reads payloads of one model.

    The key and the trace can be fields of a body. These are its "transport fields". A model need not declare them, so
    they are removed where the model would refuse them.
    """

    def __init__(
        self, model: Any, adapter: TypeAdapter[Any] | None, key: FieldPath = (KEY,), *, takes_envelopes: bool = True
    ) -> None:
        """`key` is the path of the key within the payload, and is empty if it is elsewhere.

        `takes_envelopes` says that a body may rightly be one of AWS's envelopes, whatever the model.
        """
        self.raw_type = model if model in (str, bytes) else None
        self.validator: Any = adapter.validator if adapter and not self.raw_type else None
        self.schema: Any = adapter.core_schema if adapter else {"type": "any"}
        self.traits = Traits(self.schema)
        self.takes_array = bool(self.raw_type) or self.traits.takes_array
        self.safe_length = MAX_ERRORS // self.traits.errors_per_object
        """A shorter text cannot have too many errors."""
        self._refuses_envelopes = bool(self.traits.top_names) and not takes_envelopes
        self.could_pass_envelope = self._refuses_envelopes and not self.traits.requires_field_outside(
            _ENVELOPE_FIELDS.split()
        )
        """Whether a body must be searched for envelopes first. Otherwise that waits until validation has failed."""
        self._key = key
        self._transport_fields: dict[Any, FieldPath] = {name: (name,) for name in TRACE_FIELDS}
        self._transport_fields |= {name: key[: index + 1] for index, name in enumerate(key)}
        self.forbidden_fields = [
            path for path in self._transport_fields.values() if len(path) == 1 and self.traits.refuses_field(path[0])
        ]
        """The transport fields that the model is known to refuse."""

    def read(self, text: str, body: str | bytes | None = None) -> Any:
        """Return the payload for `text`, or raise Reject. A handler that takes bytes gets `body`, if that is given."""
        if self.validator is None:
            return self._raw_payload(text if body is None else body) if self.raw_type else parse(text)
        if self.forbidden_fields:
            text = self._without(self.forbidden_fields, text)
        if self.could_pass_envelope:
            self._refuse_envelope(text)
        validator = self.validator
        if len(text) >= self.safe_length and self.could_have_too_many_errors(text):
            validator = self._validator_for_large(within_limits(text))
        try:
            if self.traits.has_decimal and may_lose_digits(text):
                return self._read_exactly(text, validator)
            return validator.validate_json(text)
        except ValidationError as error:
            return self.recover_or_reject(text, error)

    def could_have_too_many_errors(self, text: str) -> bool:
        return self._most_errors(text) > MAX_ERRORS

    def _most_errors(self, text: str) -> int:
        return text.count(",") + text.count("[") + text.count("{") * self.traits.errors_per_object

    def _validator_for_large(self, text: str) -> Any:
        if self.traits.has_own_init_around_many and self._most_errors(text) > MAX_ERRORS_WITH_INIT:
            raise rejection(
                f"the body could have over {MAX_ERRORS_WITH_INIT:,} errors, which is the limit for a model that has "
                "its own __init__ and holds a list. Use a validator in place of __init__"
            )
        return self._stopping_validator

    def recover_or_reject(self, text: str, error: ValidationError, depth: int = 0) -> Any:
        """If transport fields caused a validation error, read the text again without them. Otherwise raise Reject.

        They are not removed beforehand, because a `before` validator may want them. The first `depth` parts of the
        error's paths are not the model's.
        """
        errors = first_errors(error, depth)
        if any(details["type"] == "json_invalid" and not details["loc"] for details in errors):
            parse(text)  # It raises a rejection that names the cause.
        if self._refuses_envelopes:
            self._refuse_envelope(text)
        refused_fields = set()
        for details in errors:
            name = details["loc"][-1] if details["loc"] else None
            is_unknown_to_model = details["type"] in _EXTRA_FIELD_ERRORS or name not in self.traits.names
            if name in self._transport_fields and is_unknown_to_model:
                refused_fields.add(self._transport_fields[name])
        shorter = self._without(refused_fields, text)
        if shorter != text:
            return self.read(shorter)
        reason = encoded_mistake(text) or explain(error, self.traits.names, self.validator.title, depth)
        raise rejection(reason, error) from None

    def convert(self, value: Any) -> Any:
        """Return the payload for Python values that the source has typed already, or raise Reject."""
        if self.validator is None:
            return self._raw_payload(json.dumps(value, default=_as_json)) if self.raw_type else value
        try:
            return self.validator.validate_python(value, strict=False)
        except ValidationError as error:
            raise rejection(explain(error, self.traits.names)) from None

    def text_at(self, text: str, path: FieldPath) -> str:
        """Return the JSON of one field of a body. A handler that takes text gets a string without JSON's quotes."""
        document = self._parse(text)
        parent = value_at(document.value, path[:-1])
        if not isinstance(parent, dict) or path[-1] not in parent:
            missing = f'the body has no "{".".join(path)}", which is to hold its payload'
            raise rejection(encoded_mistake(text) or missing)
        value = parent[path[-1]]
        return value if self.raw_type and isinstance(value, str) else document.json(value)

    def _parse(self, text: str) -> Document:
        return parse_exactly(text) if self.traits.has_decimal or self.raw_type else Document(parse(text))

    def _raw_payload(self, body: str | bytes) -> str | bytes:
        if self.raw_type is str:
            return text_of(body)
        return body.encode() if isinstance(body, str) else body

    def _without(self, paths: Iterable[FieldPath], text: str) -> str:
        for path in paths:
            if may_have_field(path[-1], text):
                text = _cut_from_either_end(path, text) or self._parse_and_remove(path, text)
        return text

    def _parse_and_remove(self, path: FieldPath, text: str) -> str:
        """Remove a transport field from the body, or from each element of an array."""
        document, name, is_changed = self._parse(text), path[-1], False
        for element in document.value if isinstance(document.value, list) else [document.value]:
            parent = value_at(element, path[:-1])
            if isinstance(parent, dict) and name in parent and self._holds_no_data(parent[name], path):
                del parent[name]
                is_changed = True
        return document.json(document.value) if is_changed else text

    def _holds_no_data(self, value: Any, path: FieldPath) -> bool:
        """An object on the way to a nested key may be removed only if it holds nothing but the key."""
        if path != self._key[: len(path)]:
            return True
        for name in self._key[len(path) :]:
            if not (isinstance(value, dict) and value.keys() == {name}):
                return False
            value = value[name]
        return True

    def _refuse_envelope(self, text: str) -> None:
        """A model that shares a field with an envelope, such as `id`, would pass on it and miss the real payload."""
        value = parse(text) if may_be_envelope(text) else None
        for element in value if isinstance(value, list) else [value]:
            envelope = envelope_of(element)
            if envelope and set(envelope.fields).isdisjoint(self.traits.top_names or ()):
                raise rejection(
                    f"the body is {envelope.name}, from which {self.validator.title} would read nothing of the "
                    f"payload. {envelope.remedy}"
                )

    def _read_exactly(self, text: str, validator: Any) -> Any:
        """Validate a text that has long numbers, for a model that has a Decimal.

        Pydantic reads a JSON number as a float before it makes a Decimal of it, but it reads a string exactly. So the
        numbers that go to a Decimal are written as strings. Where that is unknown, the parsed values are validated.
        """
        document = parse_exactly(text)
        are_all_placed = not document.long_numbers or self._outline.quote_decimals(document.value)
        for number in document.long_numbers:
            if number.literal.endswith(MAYBE_ROUNDED) and (number.quoted or not are_all_placed):
                raise rejection(
                    "Lambda may have rounded a number of over 15 digits that is for a Decimal. Send it as a string"
                )
        if are_all_placed:
            return validator.validate_json(document.json(document.value))
        self._outline.check(text)  # Only validation of JSON knows what `strict` means for a date or a UUID.
        return validator.validate_python(document.value, strict=False)

    @cached_property
    def _stopping_validator(self) -> SchemaValidator:
        """The model's own validator, except that every collection stops at its first invalid item."""
        return build(SchemaValidator, rewritten(self.schema, lambda node: node | {"fail_fast": True}))

    @cached_property
    def _outline(self) -> "Outline":
        from routed.runtime.body.outline import Outline

        return Outline(self.schema)


def _cut_from_either_end(path: FieldPath, text: str) -> str | None:
    """Remove a field without parsing, if it is the first or last of the text and holds a string. Else return None.

    Producers put the key there. Anywhere else, only parsing can tell that a field is not part of a nested object.
    """
    start = text.find(path[0]) - 1
    field = _STRING_FIELD.match(text, start)
    if len(path) > 1 or field is None or field["name"] != path[0]:
        return None
    if start == 1 and field["next"] == ",":
        return "{" + text[field.end() :]
    if field.end() == len(text) and text[start - 1] == ",":
        return text[: start - 1] + field["next"]
    return None


def _as_json(value: Any) -> Any:
    if isinstance(value, set):
        return sorted(value)
    return b64encode(value).decode() if isinstance(value, bytes) else str(value)


class Envelope(NamedTuple):
    name: str
    fields: tuple[str, ...]
    """A model that has one of these fields is a model of the envelope."""
    remedy: str


def may_be_envelope(text: str) -> bool:
    """Return False, quickly, for most texts that `envelope_of` would not recognize."""
    return any(marker in text for marker in _MARKERS)


def envelope_of(value: Any) -> Envelope | None:
    match value:
        case {"detail-type": str(), "detail": detail, "source": origin}:
            if origin in ("aws.events", "aws.scheduler") and not detail:  # A tick holds nothing that could be missed.
                return None
            remedy = 'Use Event(), or payload_from="detail"'
            return Envelope("an EventBridge event", ("detail", "detail-type"), remedy)
        case {"Records": [{"eventSource": str(origin)} | {"EventSource": str(origin)}, *_]} if origin[:4] == "aws:":
            return Envelope("a notification with Records", ("Records",), "Use its own source, or take a BlobEvent")
        case {"Type": "SubscriptionConfirmation" | "UnsubscribeConfirmation", "TopicArn": str()}:
            remedy = "Confirm the subscription if it is meant, and purge this"
            return Envelope("a confirmation from SNS", ("SubscribeURL", "Token", "TopicArn"), remedy)
        case {"Type": "Notification", "TopicArn": str(), "Message": _}:
            return Envelope("a notification from SNS", ("Message", "TopicArn"), "Send only its Message")
        case {"requestContext": dict(), "requestPayload": _}:
            fields = "requestContext", "requestPayload", "responsePayload"
            return Envelope("a record from a Lambda destination", fields, 'Use payload_from="responsePayload"')
        case {"messageType": str(), "logGroup": str(), "logEvents": list()}:
            return Envelope("a batch from CloudWatch Logs", ("logEvents", "logGroup"), "Give the model logEvents")
        case {"Service": "Amazon S3", "Event": "s3:TestEvent"}:
            return Envelope("a test event from S3", ("Event", "Records"), "Take a BlobEvent, or purge this")
        case {"eventSource": "aws:dynamodb", "dynamodb": dict()}:
            return Envelope("a change from DynamoDB", ("dynamodb", "eventName"), "Take a RowChange")
        case {"eventSource": "aws:sqs" | "aws:kinesis"}:
            return Envelope("a record from a pipe", ("body", "data", "eventSource"), "Give the pipe an input template")
    return None


def explain(error: ValidationError, fields: Container[str] = (), title: str | None = None, depth: int = 0) -> str:
    """Return a validation error as paths of fields and error codes.

    Pydantic's messages quote the input, and its paths hold the keys of the input's dicts. So a part of a path is shown
    only if it is an index or one of `fields`. The first `depth` parts of each path are left out.
    """
    problems = []
    for details in first_errors(error, depth):
        known = fields or _fields_of_models_named(title or error.title, details)
        path = ".".join(str(part) if _is_index(part) or part in known else "*" for part in details["loc"])
        problems.append(f"{path or 'the body'}: {details['type']}")
    if error.error_count() > _ERRORS_SHOWN:
        problems.append(f"and {error.error_count() - _ERRORS_SHOWN} more")
    return f"invalid {title or error.title}: {'; '.join(problems)}"


def first_errors(error: ValidationError, depth: int = 0, most: int = _ERRORS_SHOWN) -> list[Any]:
    """Return the details of the first few errors, without the first `depth` parts of their paths."""
    brief: dict[str, Any] = {"include_url": False, "include_context": False, "include_input": False}
    if error.error_count() < 1000:
        errors = error.errors(**brief)
    else:  # As dicts, a great many errors would take more memory than the function has. The last one here is cut off.
        errors = from_json(error.json(**brief)[:20_000], allow_partial=True)[:-1]
    return [details | {"loc": tuple(details["loc"][depth:])} for details in errors[:most]]


def _is_index(part: object) -> bool:
    """A larger number is more likely to be a dict's key, such as an account number."""
    return isinstance(part, int) and part < 100_000


def _fields_of_models_named(title: str, details: Any) -> set[int | str]:
    """Return the names that are safe to show for an error whose model is not known, as when a handler validates."""
    names = set(details["loc"][-1:]) if details["type"] == "missing" else set()
    models = [BaseModel]
    while models:
        model = models.pop()
        models += model.__subclasses__()
        if model.__name__ == title:
            names.update(model.model_fields)
    return names
