"""Messages that producers send to a queue."""

from typing import Any

from routed.runtime.aws.sending import SqsSender
from routed.runtime.queue_wire import SqsWire
from routed.runtime.wire import Match


class QueueWire(SqsWire):
    sender_class = SqsSender
    match_of_other_name = Match.LIKELY

    def match_call(self, event: Any, origin: str | None) -> Match:
        """Routes that name no source also answer a topic to which the function itself is subscribed."""
        return Match.LAST_RESORT if origin == "aws:sns" and self.source.private else Match.NO
