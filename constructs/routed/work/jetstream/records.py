"""JetStream's messages as records."""

import time
from collections.abc import Mapping
from typing import Any

from nats.aio.msg import Msg

from routed.runtime.aws.sqs import SqsRecord, attribute_in_lambda_form
from routed.runtime.record import Record, without_id
from routed.work.jetstream.headers import GROUP, TYPED_ATTRIBUTES, attributes_in, is_reserved, json_in


class NatsRecord(Record):
    """A message in a stream. Its `raw` is the client's object, which has `data` and `headers`."""

    def __init__(self, raw: Any, record_id: str) -> None:
        super().__init__(raw)
        self._id = record_id
        self.headers: Mapping[str, str] = raw.headers or {}
        self.data: bytes = raw.data or b""

    @property
    def id(self) -> str:
        return self._id

    @property
    def body(self) -> str | bytes:
        """Unlike SQS, NATS can carry bytes that are not text."""
        try:
            return self.data.decode()
        except UnicodeDecodeError:
            return self.data

    @property
    def attributes(self) -> Mapping[str, str | bytes]:
        return {name: typed.value for name, typed in attributes_in(self.headers).items()}

    def attribute(self, name: str) -> str | bytes | None:
        if TYPED_ATTRIBUTES in self.headers or is_reserved(name):
            return self.attributes.get(name)
        return self.headers.get(name)

    @property
    def group(self) -> str | None:
        return str(json_in(self.headers, GROUP)) if GROUP in self.headers else None

    def with_body(self, body: str) -> "NatsRecord":
        record = NatsRecord(self.raw, self.id)
        record.data, record.headers = body.encode(), without_id(self.headers)
        return record


class DeliveredRecord(NatsRecord):
    """A message that a consumer has delivered. The subject for its acknowledgement tells the rest about it."""

    free_deliveries = 0
    """The deliveries on which it was given back before it ran. They are not counted."""
    first_retry_at: float | None = None

    def __init__(self, raw: Msg, source: str) -> None:
        # The subject is $JS.ACK.stream.consumer and these four, or has a domain and an account before the stream.
        tokens = raw.reply.split(".")
        deliveries, self._sequence, _, self._nanoseconds = tokens[4:8] if len(tokens) == 9 else tokens[6:10]
        self.server_deliveries = int(deliveries)
        super().__init__(raw, f"{source}-{self._sequence}")

    @property
    def id_suffix(self) -> str:
        """Every server, and every stream that is made anew, counts its sequence from the start."""
        return f"-{self._nanoseconds}"

    @property
    def deliveries(self) -> int:
        return max(self.server_deliveries - self.free_deliveries, 1)

    @property
    def sent_at(self) -> float:
        return self.sent_at_ms / 1000

    @property
    def first_delivered_at(self) -> float:
        """JetStream does not tell. The time of the first retry is noted instead, so a healthy message needs no note."""
        return self.first_retry_at or time.time()

    @property
    def sent_at_ms(self) -> int:
        return int(self._nanoseconds) // 1_000_000

    @property
    def note_name(self) -> str:
        """It has the time too, since a stream that is made anew counts its sequence from the start."""
        return f"{self._sequence}-{self._nanoseconds}"

    def lambda_form(self) -> dict[str, Any]:
        """Code that reads a Lambda event knows the fields of a queue's record, so this has the same ones."""
        system = {"ApproximateReceiveCount": str(self.deliveries), "SentTimestamp": str(self.sent_at_ms)}
        if self.group is not None:
            system["MessageGroupId"] = self.group
        attributes = {name: attribute_in_lambda_form(*typed) for name, typed in attributes_in(self.headers).items()}
        return {
            "messageId": self.id,
            "receiptHandle": self.raw.reply,
            "body": self.body,
            "attributes": system,
            "messageAttributes": attributes,
            "headers": dict(self.headers),
            "eventSource": "nats",
            "eventSourceARN": self.raw.subject,
        }

    def from_lambda_form(self, raw: Any) -> Record:
        return SqsRecord(raw)
