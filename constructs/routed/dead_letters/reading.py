"""Reads dead letters in every form that they are stored in."""

import json
from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from routed.dead_letters.model import DeadLetter
from routed.registry.delivery import Reject
from routed.registry.layout import USUAL, Layout
from routed.runtime.aws.sqs import MAX_ATTRIBUTES, REASON, group_of
from routed.runtime.route.decoding import json_or_none, text_of
from routed.runtime.route.keys import key_in
from routed.runtime.settle.attempts import EXHAUSTED
from routed.runtime.wires.base import Wire
from routed.runtime.wires.queues import SqsWire, attributes_of, sns_envelope
from routed.runtime.wires.shards import ShardWire

UNREADABLE = "unreadable: the object holds no records"
_NO_ROOM = "its attributes left no room for a reason, which is in the function's log"
_CONDITIONS = {"RetryAttemptsExhausted": EXHAUSTED, "RecordAgeExceeded": "it grew too old before it was handled"}


def from_message(message: Mapping[str, Any], wire: type[Wire], layout: Layout = USUAL) -> DeadLetter:
    """From a message of a dead-letter queue or a failure queue, as boto3 receives it."""
    return from_record(as_record(message), wire, layout)


def from_record(record: Any, wire: type[Wire], layout: Layout) -> DeadLetter:
    original = record
    envelope = sns_envelope(record["body"])
    body = envelope["Message"] if envelope else record["body"]
    attributes, value = attributes_of(record, envelope), json_or_none(body)
    undelivered = attributes.get("ERROR_CODE") and f"AWS could not deliver it: {attributes['ERROR_CODE']}"
    failed_call = None if issubclass(wire, SqsWire) else attributes.get("ErrorMessage")
    is_full = len(record["messageAttributes"]) >= MAX_ATTRIBUTES
    reason = str(attributes.pop(REASON, None) or undelivered or failed_call or (_NO_ROOM if is_full else EXHAUSTED))
    if not issubclass(wire, SqsWire):
        original, reason = _failed_invocation(value, reason)
        body, value = body if original is None else json.dumps(original), original
    own = wire.stored_key(value, layout) or key_in(value, layout.field)
    key = attributes.get(layout.attribute or "", layout.default_key if own is None else own)
    return DeadLetter(
        record["messageId"], key if isinstance(key, str) else None, reason, body, attributes, group_of(record), original
    )


def as_record(message: Mapping[str, Any]) -> dict[str, Any]:
    """A message as boto3 receives it, in the form in which Lambda delivers it."""
    attributes = {
        name: {"stringListValues": [], "binaryListValues": [], "dataType": each["DataType"]}
        | (
            {"stringValue": each["StringValue"]}
            if "StringValue" in each
            else {"binaryValue": b64encode(each["BinaryValue"]).decode()}
        )
        for name, each in message.get("MessageAttributes", {}).items()
    }
    return {
        "messageId": message["MessageId"],
        "receiptHandle": message.get("ReceiptHandle"),
        "body": message["Body"],
        "attributes": message.get("Attributes", {}),
        "messageAttributes": attributes,
    }


def from_failure_object(name: str, data: bytes, wire: type[ShardWire], layout: Layout = USUAL) -> list[DeadLetter]:
    """One dead letter for each record; or, for an object whose records cannot be read, one that cannot be replayed."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        stored = json.loads(data)
        condition = stored.get("requestContext", {}).get("condition")
        reason = stored.get("routed", {}).get("reason") or _CONDITIONS.get(condition, str(condition))
        event = json.loads(stored["payload"]) if isinstance(stored["payload"], str) else stored["payload"]
        records = wire.unpacked(event["Records"])
        if letters := [_from_shard(record, reason, wire, layout) for record in records]:
            return letters
    return [DeadLetter(name, None, UNREADABLE, _readable(data))]


def _from_shard(record: Any, reason: str, wire: type[ShardWire], layout: Layout) -> DeadLetter:
    place, (key, body, group) = wire.position(record), wire.stored(record, layout)
    identity = place.sequence + (f".{place.part}" if place.part >= 0 else "")
    return DeadLetter(
        identity, key if isinstance(key, str) else layout.default_key, reason, _readable(body), {}, group, record
    )


def _failed_invocation(value: Any, reason: str) -> tuple[Any, str]:
    """The event and the reason in what Lambda, or Scheduler, put on a failure queue."""
    match value:
        case {"requestPayload": event, "responsePayload": {"errorMessage": text} as error}:
            return event, f"{error.get('errorType', 'Error')}: {text}"
        case {"requestPayload": event}:
            return event, reason
        case {"FunctionName": _, "Payload": str(text)}:
            return json_or_none(text), reason
    return value, reason


def _readable(data: str | bytes) -> str | bytes:
    with suppress(Reject):
        return text_of(data)
    return data
