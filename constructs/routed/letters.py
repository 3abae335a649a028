"""Reads dead letters in every form that they are stored in, for the command line and the test harness."""

import json
from base64 import b64decode, b64encode
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from routed.registry.delivery import Reject
from routed.runtime.decoding import json_or_none, text_of
from routed.runtime.failure_objects import position, sequence_number
from routed.runtime.keys import KEY, key_in, peek
from routed.runtime.queue_calls import REASON, carried_over
from routed.runtime.stream_batch import Aggregate
from routed.runtime.transports.blob import read_notification
from routed.runtime.transports.sqs import open_record
from routed.runtime.transports.stream import split

EXHAUSTED = "its attempts ran out"
UNREADABLE = "unreadable: the object holds no records"
_DELIVERY_NOTES = (
    "RULE_ARN",
    "TARGET_ARN",
    "ERROR_CODE",
    "ERROR_MESSAGE",
    "EXHAUSTED_RETRY_CONDITION",
    "RETRY_ATTEMPTS",
)
_CONDITIONS = {"RetryAttemptsExhausted": EXHAUSTED, "RecordAgeExceeded": "it grew too old before it was handled"}


@dataclass(frozen=True)
class DeadLetter:
    id: str
    key: str | None
    reason: str
    body: str | bytes
    """As the producer sent it, without an SNS envelope. Bytes only where it is not text."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    group: str | None = None
    """The FIFO group or partition key."""
    replay: Any = field(default=None, repr=False, compare=False)
    """The stream record or the event that the function is invoked with to try it again."""

    @property
    def payload(self) -> Any:
        """The body's JSON, or None if it has none."""
        return json_or_none(self.body)


def from_message(message: Mapping[str, Any], kind: str, default_key: str | None = None) -> DeadLetter:
    """From a message of a dead-letter queue, as boto3 receives it."""
    body, opened = open_record(as_record(message))
    attributes, value = dict(opened.attributes), json_or_none(body)
    notes = {name: each.get("StringValue") for name, each in message.get("MessageAttributes", {}).items()}
    undelivered = notes.get("ERROR_CODE") and f"AWS could not deliver it: {notes['ERROR_CODE']}"
    reason = notes.get(REASON) or undelivered or EXHAUSTED
    attributes.pop(REASON, None)
    replay = None
    if kind == "schedule":
        replay, reason = _failed_invocation(value, reason)
        body, value = body if replay is None else json.dumps(replay), replay
    key = _KEY_READERS.get(kind, key_in)(value)
    key = attributes.get(KEY, default_key if key is None else key)
    group = message.get("Attributes", {}).get("MessageGroupId")
    return DeadLetter(
        message["MessageId"], key if isinstance(key, str) else None, reason, body, attributes, group, replay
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


def copy_for_redrive(message: Mapping[str, Any], fifo: bool) -> dict[str, Any]:
    """The entry that sends a dead letter back as it first was. On a FIFO queue, sending it twice makes one message."""
    given = message.get("MessageAttributes", {})
    dropped = (REASON, *_DELIVERY_NOTES) if "RULE_ARN" in given else (REASON,)
    attributes = {
        name: {part: each[part] for part in ("DataType", "StringValue", "BinaryValue") if part in each}
        for name, each in given.items()
        if name not in dropped
    }
    entry = {"MessageBody": message["Body"], "MessageAttributes": attributes}
    return entry | carried_over(message.get("Attributes", {}), message["MessageId"], fifo)


def from_failure_object(name: str, data: bytes, default_key: str | None = None) -> list[DeadLetter]:
    """One dead letter for each record; or, for an object whose records cannot be read, one that cannot be replayed."""
    try:
        stored = json.loads(data)
        condition = stored.get("requestContext", {}).get("condition")
        reason = stored.get("routed", {}).get("reason") or _CONDITIONS.get(condition, str(condition))
        records = [part for record in json.loads(stored["payload"])["Records"] for part in _parts(record)]
        if letters := [_from_record(record, reason, default_key) for record in records]:
            return letters
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    return [DeadLetter(name, None, UNREADABLE, _readable(data))]


def replay_order(letter: DeadLetter) -> Any:
    """Sequence numbers rise within a shard, and from a shard to those that it is split or merged into."""
    return position(letter.replay) if letter.replay else (0, "", 0)


def _parts(record: Any) -> list[Any]:
    try:
        if "kinesis" in record:
            split(record, b64decode(record["kinesis"]["data"]))
    except Aggregate as aggregate:
        return list(aggregate.records)
    return [record]


def _from_record(record: Any, reason: str, default_key: str | None) -> DeadLetter:
    if "kinesis" not in record:
        change = record["dynamodb"]
        group = json.dumps(change.get("Keys"), sort_keys=True)
        return DeadLetter(sequence_number(record), record["eventName"], reason, json.dumps(change), {}, group, record)
    body = _readable(b64decode(record["kinesis"]["data"]))
    key, part = peek(body), position(record)[2]
    identity = sequence_number(record) + (f".{part}" if part >= 0 else "")
    group = record["kinesis"].get("partitionKey")
    return DeadLetter(identity, key if isinstance(key, str) else default_key, reason, body, {}, group, record)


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


def _detail_type(value: Any) -> Any:
    return value.get("detail-type") if isinstance(value, dict) else None


def _blob_key(value: Any) -> Any:
    with suppress(Reject, LookupError, TypeError):
        return read_notification(value["Records"][0])[0]
    return None


_KEY_READERS = {"event": _detail_type, "schedule": _detail_type, "blob": _blob_key}


def _readable(data: bytes) -> str | bytes:
    with suppress(Reject):
        return text_of(data)
    return data
