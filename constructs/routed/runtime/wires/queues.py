"""The wire of every queue-backed kind: SQS records, and the SNS envelope that may be inside."""

from collections.abc import Mapping, Sequence
from typing import Any

from routed.registry.delivery import Reject
from routed.registry.source import Source
from routed.runtime.aws.inbox import SqsInbox
from routed.runtime.aws.provider import AwsProvider
from routed.runtime.aws.sqs import REASON, any_redelivered, attribute_value, binary, group_of
from routed.runtime.aws.wiring import Wiring
from routed.runtime.context import Invocation, Message
from routed.runtime.route.compiled import CompiledRoute, Pending
from routed.runtime.route.decoding import as_parsed_by_lambda, json_or_none, text_of
from routed.runtime.route.serializing import with_key
from routed.runtime.settle.per_item import PerItem
from routed.runtime.wires.base import Saved, Wire, detail_type, records_in

_NONE: dict[str, Any] = {}


class SqsWire(Wire):
    origin = "aws:sqs"

    def __init__(self, source: Source, routes: Sequence[CompiledRoute], wiring: Wiring | None, reports: bool) -> None:
        super().__init__(source, routes, wiring, reports)
        self._attribute = self.layout.attribute or ""

    def answer(self, event: Any, origin: str | None, invocation: Invocation, provider: AwsProvider | None) -> Any:
        if origin != self.origin:
            return super().answer(event, origin, invocation, provider)
        records = event["Records"]
        arn = records[0].get("eventSourceARN") or ""
        fifo = arn.endswith(".fifo") or self.source.ordered  # Not MessageGroupId: fair queues carry one too.
        inbox = invocation.inbox or (SqsInbox(provider, arn, fifo) if provider else None)
        batch = PerItem(invocation, records, inbox, group_of if fifo else None, goes_on=self.reports)
        redelivered = inbox is not None and any_redelivered(records)  # Only an inbox has a use for it.
        return self.report(invocation, batch.settle(self.receive, any_redelivered=redelivered))

    def direct_records(self, event: Any, request_id: str) -> list[Any]:
        """As they would have come through the queue."""
        notified = [(raw, {"Type": "Notification"} | raw["Sns"]) for raw in event.get("Records", ()) if "Sns" in raw]
        return [
            {
                "messageId": each.get("MessageId") or each.get("id") or request_id,
                "body": as_parsed_by_lambda(each),
                "raw": raw,
            }
            for raw, each in notified or [(event, event)]
        ]

    def receive(self, message: Message) -> Pending:
        record = message.record
        body = message.body = record["body"]
        key: Any = (record.get("messageAttributes") or _NONE).get(self._attribute)
        if key is not None:
            key = key.get("stringValue") or attribute_value(key)
        try:  # No field of an envelope is in lower case, so most bodies need not be searched.
            is_object = '{"a' <= body < '{"{'
        except TypeError:  # Bytes, which a broker other than SQS can carry.
            return self._receive_bytes(message, key)
        if not is_object and '"TopicArn"' in body and (envelope := sns_envelope(body)):
            message.notification = envelope
            body = message.body = envelope["Message"]
            is_object = body[:1] == "{"
            key = _sns_attribute(envelope, self._attribute) or key
        message.known_key = key
        if is_object and (run := self.router.for_objects.get(key)):
            return run(message, body)
        return self.router.deliver(message, body, key)

    def _receive_bytes(self, message: Message, key: Any) -> Pending:
        message.known_key = key
        try:
            text = text_of(message.body)
        except Reject as problem:
            return self.router.deliver_unreadable(message, problem, key)
        return self.router.deliver(message, text, key)

    def sample(self, body: str, key: str | None) -> Any:
        if not self._attribute:
            return {"messageId": "sample", "body": with_key(body, self.layout.field, key)}
        attributes = {self._attribute: {"stringValue": key}} if key else {}
        return {"messageId": "sample", "body": body, "messageAttributes": attributes}

    @classmethod
    def saved(cls, text: str) -> list[Saved]:
        found = []
        for record in records_in(text, "aws:sqs", "body") or records_in(text, "aws:sns", "Sns"):
            envelope = record.get("Sns") or sns_envelope(str(record["body"]))
            attributes = {name: each for name, each in attributes_of(record, envelope).items() if name != REASON}
            found.append(
                Saved(str(envelope.get("Message") if envelope else record["body"]), attributes, group_of(record))
            )
        return found

    def group(self, record: Any) -> str | None:
        return group_of(record)

    def raw(self, record: Any) -> Any:
        return record.get("raw", record)

    def envelope(self, message: Message) -> Any:
        if message.notification:
            return message.notification
        text = message.record["body"]
        body = json_or_none(text) if isinstance(text, str) and '"detail-type"' in text else None
        return body if body and detail_type(body) and "detail" in body else super().envelope(message)

    def attempt(self, record: Any) -> int:
        return int((record.get("attributes") or _NONE).get("ApproximateReceiveCount", 1))

    def sent_at(self, record: Any) -> float | None:
        sent = (record.get("attributes") or _NONE).get("SentTimestamp")
        return None if sent is None else int(sent) / 1000

    def message_id(self, message: Message) -> str:
        return str(message.notification.get("MessageId") if message.notification else message.record["messageId"])

    def attributes(self, message: Message) -> Mapping[str, Any]:
        return {**super().attributes(message), **attributes_of(message.record, message.notification)}


def sns_envelope(body: str) -> Any:
    value = json_or_none(body)
    if isinstance(value, dict) and value.get("Type") == "Notification" and "TopicArn" in value:
        return value if isinstance(value.get("Message"), str) else None
    return None


def attributes_of(record: Any, envelope: Any) -> dict[str, Any]:
    outer = {name: attribute_value(each) for name, each in (record.get("messageAttributes") or _NONE).items()}
    names = envelope.get("MessageAttributes") if envelope else None
    inner = {name: _sns_attribute(envelope, name) for name in (names if isinstance(names, dict) else ())}
    return outer | {name: value for name, value in inner.items() if value is not None}


def _sns_attribute(envelope: Any, name: str) -> str | bytes | None:
    """None if it is missing, or is not as SNS writes one."""
    try:
        attribute = envelope["MessageAttributes"][name]
        value = attribute["Value"]
        return binary(value) if attribute.get("Type", "").startswith("Binary") else str(value)
    except (LookupError, TypeError, ValueError, AttributeError):
        return None
