"""Schedule ticks, whose `detail-type` is the key."""

import json
from collections.abc import Container
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from routed.registry.delivery import Reject
from routed.registry.layout import Layout
from routed.registry.routes import Route
from routed.runtime.context import Message
from routed.runtime.route.compiled import Pending
from routed.runtime.route.payloads import PayloadReader
from routed.runtime.wires.base import Match, Wire, detail_type

BY_HAND = "fired-"
"""Starts the id of a tick that a person or a test asked for, which is never a repeat of another."""


class ScheduleWire(Wire):
    def match_direct(self, event: Any, origin: str | None) -> Match:
        if origin or (key := detail_type(event)) is None:
            return Match.NO
        return Match.BY_KEY if self.router.claimant(key) else Match.LAST_RESORT

    def direct_records(self, event: Any, request_id: str) -> list[Any]:
        # Emulators leave Scheduler's placeholders as they are.
        stand_ins = {"id": request_id, "time": now()}
        event = event | {name: value for name, value in stand_ins.items() if str(event.get(name)).startswith("<aws.")}
        return super().direct_records(event, str(event.get("id") or request_id))

    def receive(self, message: Message) -> Pending:
        event = message.record["body"]
        route = self.router.find(message, event["detail-type"])
        assert route is not None
        arn = str(getattr(message.lane.invocation.context, "invoked_function_arn", ""))
        whole = _completed(event, route.reader.traits.names, arn)
        message.body = json.dumps(whole if _detail(route.route) is None else event.get("detail"))
        return route.run(message, message.body)

    def identity(self, message: Message) -> str:
        """The id changes with each of Scheduler's attempts; the scheduled time does not."""
        return message.id if message.id.startswith(BY_HAND) else str(message.record["body"].get("time") or message.id)

    def sent_at(self, record: Any) -> float | None:
        with suppress(ValueError):
            return datetime.fromisoformat(str(record["body"].get("time"))).timestamp()
        return None

    def envelope(self, message: Message) -> Any:
        return message.record["body"]

    @staticmethod
    def stored_key(value: Any, layout: Layout) -> Any:
        return detail_type(value)

    @staticmethod
    def facts(route: Route) -> dict[str, Any]:
        return {"tick_problem": _tick_problem(route)}


def tick(key: str, detail: Any, tick_id: str, time: str) -> dict[str, Any]:
    """The event that a schedule sends."""
    detail = {} if detail is None else detail
    return {"id": tick_id, "source": "aws.scheduler", "detail-type": key, "time": time, "detail": detail}


def now() -> str:
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


def _completed(event: dict[str, Any], named: Container[str], function_arn: str) -> dict[str, Any]:
    """With those other fields of an EventBridge event that the model names, as one written for a rule does."""
    region, account = (*function_arn.split(":")[3:5], "", "")[:2]
    usual = {"version": "0", "account": account, "region": region, "resources": []}
    return {name: value for name, value in usual.items() if name in named} | event


def _detail(route: Route) -> Any:
    return getattr(route.source, "detail", None)


def _tick_problem(route: Route) -> str | None:
    """Why the route's model would reject every tick."""
    detail, reader = _detail(route), PayloadReader(route.event_model, route.adapter)
    try:
        event = tick(route.key or "", None, "0", "2030-01-01T00:00:00Z")
        event = _completed(event, reader.traits.names, f"arn:aws:lambda:us-east-1:{'0' * 12}")
        text = json.dumps(event if detail is None else to_jsonable_python(detail), allow_nan=False)
    except (PydanticSerializationError, ValueError):
        return "its detail cannot be written as JSON. Use plain values or a pydantic model"
    try:
        reader.read(text)
    except Reject as rejected:
        given = "its detail" if detail is not None else "a tick's id, source, detail-type, time and detail"
        return f"the model would reject {given} on every run ({rejected.reason}). Give a detail= that fits"
    except Exception:  # A validator that needs something which only the deployed function has.
        return None
    return None
