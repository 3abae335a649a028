"""Direct calls, whose result goes back to the caller."""

import json
from typing import Any

from pydantic_core import to_jsonable_python

from routed.registry.routes import Route
from routed.runtime.context import Message
from routed.runtime.route.decoding import as_parsed_by_lambda, parse
from routed.runtime.route.serializing import as_text, with_key
from routed.runtime.wires.base import Match, Wire, detail_type


class InvokeWire(Wire):
    takes_callers = True

    def match_direct(self, event: Any, origin: str | None) -> Match:
        is_event = detail_type(event) is not None and "source" in event
        if is_event and self.layout.field == ("detail-type",):  # It was asked to take these, if no other source does.
            return Match.POSSIBLE if self.router.claimant(detail_type(event)) else Match.NO
        return Match.NO if origin or is_event else Match.LIKELY

    async def receive(self, message: Message) -> None:
        request = message.record["body"]
        # A handler that takes text gets a string without JSON's quotes.
        message.body = request if isinstance(request, str) else json.dumps(request)
        if pending := self.router.deliver(message, as_parsed_by_lambda(request)):
            await pending
        message.lane.invocation.response = to_jsonable_python(message.result)

    @staticmethod
    def facts(route: Route) -> dict[str, Any]:
        return {"returns": route.handler.returns()}

    def sample(self, body: str, key: str | None) -> Any:
        return {"messageId": "sample", "body": parse(as_text(with_key(body, self.layout.field, key)))}
