"""SNS messages, in their envelope from the buffer queue or delivered directly."""

from typing import Any

from routed.runtime.cursor import Cursor
from routed.runtime.transports.queue import QueueTransport
from routed.runtime.transports.sqs import open_notification


class TopicTransport(QueueTransport):
    def receive(self, event: Any, cursor: Cursor) -> Any:
        return self.deliver(*open_notification(event["Sns"]), cursor)
