"""Schedule ticks, whose `detail-type` is the key."""

from datetime import UTC, datetime
from typing import Any

from routed.runtime.calls import Message
from routed.runtime.cursor import Cursor
from routed.runtime.decoding import Document
from routed.runtime.table import run_document
from routed.runtime.transports import Transport

ORIGIN = "aws.scheduler"
BY_HAND = "fired-"
"""Starts the id of a tick that a person or a test asked for, which is never a repeat of another."""


class ScheduleTransport(Transport):
    def claims(self, event: Any) -> bool:
        return self.table.claimant(event["detail-type"]) is not None

    def receive(self, event: Any, cursor: Cursor) -> None:
        bound = self.table.find(event["detail-type"], cursor)
        assert bound is not None
        # Emulators leave Scheduler's placeholders as they are.
        stand_ins = {"id": cursor.invocation.request_id, "time": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"}
        event = event | {name: value for name, value in stand_ins.items() if str(event.get(name)).startswith("<aws.")}
        has_detail = getattr(bound.route.source, "detail", None) is not None
        # The id changes with each of Scheduler's attempts; the scheduled time does not.
        tick_id = str(event.get("id") or stand_ins["id"])
        message = Message(tick_id, tick_id if tick_id.startswith(BY_HAND) else str(event.get("time") or tick_id))
        run_document(bound, Document(event.get("detail") if has_detail else event), message, cursor)


def tick(key: str, detail: Any, tick_id: str, time: str) -> dict[str, Any]:
    """The event that a schedule sends."""
    return {
        "id": tick_id,
        "source": ORIGIN,
        "detail-type": key,
        "time": time,
        "detail": {} if detail is None else detail,
    }
