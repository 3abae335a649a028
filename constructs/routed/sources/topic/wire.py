"""SNS messages, from the buffer queue or delivered directly."""

from typing import Any

from routed.runtime.aws.sending import SqsSender
from routed.runtime.aws.sqs import numbered, results
from routed.runtime.aws.wiring import resource_name
from routed.runtime.provider import Outgoing
from routed.runtime.queue_wire import SqsWire
from routed.runtime.wire import Match

_LARGEST_POSSIBLE_BYTES = 1024 * 1024


class TopicSender(SqsSender):
    max_call_bytes = max_message_bytes = 256 * 1024
    body_field = "Message"

    def size_limit(self, largest: int) -> int:
        """A topic may be set to allow more than the usual limit. Such a message goes in a call of its own."""
        if largest <= self.max_message_bytes:
            return self.max_message_bytes
        try:
            settings = self.call("sns", "get_topic_attributes", self.region, TopicArn=self.arn)["Attributes"]
        except Exception:  # SNS itself will refuse the message if it is too large.
            return _LARGEST_POSSIBLE_BYTES
        return int(settings.get("MaximumMessageSize", self.max_message_bytes))

    def send(self, messages: list[Outgoing]) -> list[str | None]:
        entries = numbered(map(self.entry, messages))
        answer = self.call("sns", "publish_batch", self.region, TopicArn=self.arn, PublishBatchRequestEntries=entries)
        return [result.get("Code") for result in results(answer, len(entries))]


class TopicWire(SqsWire):
    sender_class = TopicSender

    def match_call(self, event: Any, origin: str | None) -> Match:
        if origin != "aws:sns":
            return Match.NO
        topic = resource_name(event["Records"][0].get("Sns", {}).get("TopicArn", ""))
        return self.match_name(topic, otherwise=Match.LIKELY)
