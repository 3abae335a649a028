"""EventBridge events, from the buffer queue or delivered directly."""

from collections.abc import Sequence
from typing import Any

from routed.registry.delivery import Reject
from routed.registry.sources import Event, Source
from routed.runtime.calls import Bound, Message
from routed.runtime.cursor import Cursor
from routed.runtime.decoding import Document, parse
from routed.runtime.table import run_document
from routed.runtime.transports.sqs import SqsTransport


class EventTransport(SqsTransport):
    def __init__(self, source: Source, routes: Sequence[Bound]) -> None:
        super().__init__(source, routes)
        self.table.routes = {
            _pattern(declared.source, declared.detail_type): bound
            for bound in routes
            if isinstance(declared := bound.route.source, Event)
        }

    def claims(self, event: Any) -> bool:
        return _pattern(event.get("source"), event["detail-type"]) in self.table.routes

    def deliver(self, body: str, message: Message, cursor: Cursor) -> Any:
        return self._route(parse(body), message, cursor)

    def receive(self, event: Any, cursor: Cursor) -> Any:
        return self._route(Document(event), Message(str(cursor.message_id()), str(cursor.message_id())), cursor)

    def _route(self, document: Document, message: Message, cursor: Cursor) -> Any:
        event = document.value
        if not (isinstance(event, dict) and isinstance(event.get("detail-type"), str) and "detail" in event):
            raise Reject("the body is no EventBridge event: it lacks detail-type or detail")
        if event["detail-type"] in self.table.ignored:
            return None
        if (bound := self.table.find(_pattern(event.get("source"), event["detail-type"]), cursor)) is None:
            return None
        cursor.key = bound.route.key
        identity = str(event.get("id", message.id))
        return run_document(
            bound, document.part(event["detail"]), message._replace(id=identity, identity=identity), cursor
        )


def _pattern(source: object, detail_type: object) -> str:
    return f"{detail_type} from {source}"
