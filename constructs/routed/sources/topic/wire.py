"""SNS messages, from the buffer queue or delivered directly."""

import json
from typing import Any

from routed.runtime.aws.sending import SqsSender
from routed.runtime.aws.sqs import Entry, numbered, results
from routed.runtime.aws.wiring import resource_name
from routed.runtime.wires.base import Match
from routed.runtime.wires.queues import SqsWire

_LARGEST = 1024 * 1024


class TopicSender(SqsSender):
    max_call_bytes = max_message_bytes = 256 * 1024
    body_field = "Message"
    honours = ("group", "attributes")
    max_attributes = 100

    def limit(self, largest: int) -> int:
        """A topic may allow more than the usual. A larger message goes in a call of its own."""
        if largest <= self.max_message_bytes:
            return self.max_message_bytes
        try:
            settings = self.call("sns", "get_topic_attributes", self.region, TopicArn=self.arn)["Attributes"]
        except Exception:  # SNS will judge.
            return _LARGEST
        return int(settings.get("MaximumMessageSize", self.max_message_bytes))

    def attribute(self, value: Any) -> dict[str, Any] | None:
        if isinstance(value, list | tuple) and all(isinstance(each, str | int | float) for each in value):
            return {"DataType": "String.Array", "StringValue": json.dumps(value)}
        return super().attribute(value)

    def send(self, entries: list[Entry]) -> list[str | None]:
        batch = {"TopicArn": self.arn, "PublishBatchRequestEntries": numbered(entries)}
        answer = self.call("sns", "publish_batch", self.region, **batch)
        return [each.get("Code") for each in results(answer, len(entries))]


class TopicWire(SqsWire):
    sender = TopicSender

    def match_direct(self, event: Any, origin: str | None) -> Match:
        if origin != "aws:sns":
            return Match.NO
        return self.match_name(resource_name(event["Records"][0].get("Sns", {}).get("TopicArn", "")), Match.LIKELY)
