"""How each kind of destination takes messages: its entries, its limits and its way of failing one."""

import json
from collections.abc import Callable, Mapping
from typing import Any, ClassVar
from uuid import uuid4

from routed.registry.errors import PublishError
from routed.registry.sources import Event, Source
from routed.runtime.batching import SQS_BYTES, SQS_ENTRIES, entry_size
from routed.runtime.keys import KEY
from routed.runtime.wiring import queue_url, region_of

Entry = dict[str, Any]
CallAws = Callable[..., Any]
"""`call(service, operation, region, **params)`."""


class Sender:
    """Makes and sends the entries of one `send_many`."""

    max_entries: ClassVar[int]
    max_call_bytes: ClassVar[int]
    max_message_bytes: ClassVar[int]

    def __init__(self, call: CallAws, source: Source, arn: str, group: str | None) -> None:
        self.call, self.source, self.arn, self.group = call, source, arn, group
        self.region = region_of(arn)
        self.ordered = False
        """Whether entries go one at a time: in a batch, a failed entry is overtaken by those after it."""

    def entry(self, body: str | bytes, fields: Mapping[str, str]) -> Entry:
        """`fields` are the key and the trace."""
        raise NotImplementedError

    def size(self, entry: Entry) -> int:
        raise NotImplementedError

    def send(self, entries: list[Entry]) -> list[str | None]:
        """The error code of each entry, or None where it was accepted."""
        raise NotImplementedError


class QueueSender(Sender):
    max_entries, max_call_bytes, max_message_bytes = SQS_ENTRIES, SQS_BYTES, SQS_BYTES
    body_field = "MessageBody"

    def __init__(self, call: CallAws, source: Source, arn: str, group: str | None) -> None:
        super().__init__(call, source, arn, group)
        self.ordered = arn.endswith(".fifo") or getattr(source, "ordered", False)

    def entry(self, body: str | bytes, fields: Mapping[str, str]) -> Entry:
        attributes = {name: {"DataType": "String", "StringValue": value} for name, value in fields.items()}
        entry: Entry = {self.body_field: _text(body), "MessageAttributes": attributes}
        if self.ordered:
            # A new id for each message: deduplication by content would drop equal bodies with different keys.
            entry |= {"MessageGroupId": "default", "MessageDeduplicationId": uuid4().hex}
        return entry if self.group is None else entry | {"MessageGroupId": self.group}

    def size(self, entry: Entry) -> int:
        return entry_size(entry, self.body_field)

    def send(self, entries: list[Entry]) -> list[str | None]:
        answer = self._send([entry | {"Id": str(index)} for index, entry in enumerate(entries)])
        codes = {each["Id"]: each.get("Code") or "Failed" for each in answer.get("Failed", ())}
        codes |= dict.fromkeys(each["Id"] for each in answer.get("Successful", ()))
        return [codes.get(str(index), "Unanswered") for index in range(len(entries))]

    def _send(self, entries: list[Entry]) -> Any:
        return self.call("sqs", "send_message_batch", self.region, QueueUrl=queue_url(self.arn), Entries=entries)


class TopicSender(QueueSender):
    max_call_bytes = max_message_bytes = 256 * 1024
    body_field = "Message"

    def _send(self, entries: list[Entry]) -> Any:
        return self.call("sns", "publish_batch", self.region, TopicArn=self.arn, PublishBatchRequestEntries=entries)


class StreamSender(Sender):
    max_entries, max_call_bytes, max_message_bytes = 500, 5 * 1024 * 1024, 1024 * 1024

    def __init__(self, call: CallAws, source: Source, arn: str, group: str | None) -> None:
        super().__init__(call, source, arn, group)
        self.ordered = group is not None
        self._after: dict[str, str] = {}

    def entry(self, body: str | bytes, fields: Mapping[str, str]) -> Entry:
        data = with_fields(body, fields)
        return {"Data": data.encode() if isinstance(data, str) else data, "PartitionKey": self.group or uuid4().hex}

    def size(self, entry: Entry) -> int:
        return len(entry["Data"]) + len(entry["PartitionKey"].encode())

    def send(self, entries: list[Entry]) -> list[str | None]:
        if self.ordered:  # Only PutRecord promises rising sequence numbers.
            answer = self.call("kinesis", "put_record", self.region, StreamARN=self.arn, **entries[0], **self._after)
            self._after = {"SequenceNumberForOrdering": answer["SequenceNumber"]}
            return [None]
        answer = self.call("kinesis", "put_records", self.region, StreamARN=self.arn, Records=entries)
        return [each.get("ErrorCode") for each in answer["Records"]]


class EventSender(Sender):
    max_entries = 10
    max_call_bytes = max_message_bytes = 999_999

    def entry(self, body: str | bytes, fields: Mapping[str, str]) -> Entry:
        assert isinstance(self.source, Event)
        if self.group is not None:
            raise PublishError(f"{self.source.label}: EventBridge keeps no order, so it takes no group.")
        if not _text(body).lstrip().startswith("{"):
            raise PublishError(f"{self.source.label}: an event's detail must be a JSON object.")
        detail = with_fields(body, {name: value for name, value in fields.items() if name != KEY})
        about = {"Source": self.source.source, "DetailType": self.source.detail_type}
        return about | {"Detail": _text(detail), "EventBusName": self.arn}

    def size(self, entry: Entry) -> int:
        return sum(len(entry[name].encode()) for name in ("Source", "DetailType", "Detail"))

    def send(self, entries: list[Entry]) -> list[str | None]:
        answer = self.call("events", "put_events", self.region, Entries=entries)
        return [each.get("ErrorCode") for each in answer["Entries"]]


SENDERS: dict[str, type[Sender]] = {
    "queue": QueueSender,
    "topic": TopicSender,
    "stream": StreamSender,
    "event": EventSender,
}


def _text(body: str | bytes) -> str:
    try:
        return body if isinstance(body, str) else body.decode()
    except UnicodeDecodeError:
        raise PublishError("only a stream takes bytes that are not UTF-8 text") from None


def with_fields(body: str | bytes, fields: Mapping[str, str]) -> str | bytes:
    """Put fields into a JSON object's text, which is otherwise left as it is, digit for digit."""
    if not fields:
        return body
    try:
        value = json.loads(body.removeprefix("\ufeff") if isinstance(body, str) else body)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        if KEY in fields:
            raise PublishError(
                "here the key goes in the body, which must be a JSON object. Give each element of an array its own."
            )
        return body
    if KEY in fields and value.get(KEY, fields[KEY]) != fields[KEY]:
        raise PublishError(f'the payload\'s own {KEY} differs from its key, "{fields[KEY]}"')
    if not (added := {name: text for name, text in fields.items() if name not in value}):
        return body
    return json.dumps(added, separators=(",", ":"))[:-1] + ("," if value else "") + _text(body).partition("{")[2]
