"""What all queue-backed kinds share: reading an SQS record, and the SNS envelope that may be inside."""

from binascii import a2b_base64
from typing import Any

from routed.runtime.calls import Message
from routed.runtime.cursor import Cursor
from routed.runtime.decoding import json_or_none
from routed.runtime.transports import Transport

ENVELOPE_SIGN = '"TopicArn"'


class SqsTransport(Transport):
    origin = "aws:sqs"

    def identify(self, record: Any) -> str:
        return str(record["messageId"])

    def body_of(self, record: Any) -> str:
        return open_record(record)[0]

    def handle(self, record: Any, cursor: Cursor) -> Any:
        cursor.key = cursor.unread = cursor.payload = None
        return self.deliver(*open_record(record), cursor)

    def deliver(self, body: str, message: Message, cursor: Cursor) -> Any:
        return self.table.deliver(body, message, cursor)


def open_record(record: Any) -> tuple[str, Message]:
    attempt = receive_count(record)
    body = record["body"]
    attributes = {name: attribute_value(each) for name, each in (record.get("messageAttributes") or {}).items()}
    if ENVELOPE_SIGN in body and (envelope := _envelope(body)):
        body, inner = open_notification(envelope, attempt)
        return body, inner._replace(attributes={**attributes, **inner.attributes})
    return body, Message(record["messageId"], record["messageId"], attributes, attempt)


def open_notification(notification: Any, attempt: int = 1) -> tuple[str, Message]:
    given = notification.get("MessageAttributes") or {}
    attributes = {
        name: _binary(each["Value"]) if each.get("Type", "").startswith("Binary") else each["Value"]
        for name, each in given.items()
    }
    identity = str(notification.get("MessageId"))
    return notification["Message"], Message(identity, identity, attributes, attempt)


def receive_count(record: Any) -> int:
    return int((record.get("attributes") or {}).get("ApproximateReceiveCount", 1))


def attribute_value(attribute: Any) -> str | bytes:
    text: str | None = attribute.get("stringValue")
    return _binary(attribute.get("binaryValue") or "") if text is None else text


def _binary(text: str) -> bytes:
    return a2b_base64(text + "==")


def _envelope(body: str) -> Any:
    value = json_or_none(body)
    if isinstance(value, dict) and value.get("Type") == "Notification" and "TopicArn" in value:
        return value if isinstance(value.get("Message"), str) else None
    return None
