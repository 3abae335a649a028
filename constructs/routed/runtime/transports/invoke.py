"""Direct calls, whose result goes back to the caller."""

from typing import Any

from pydantic_core import to_jsonable_python

from routed.runtime.calls import Message
from routed.runtime.cursor import Cursor
from routed.runtime.decoding import Document
from routed.runtime.transports import Transport


class InvokeTransport(Transport):
    def receive(self, event: Any, cursor: Cursor) -> Any:
        request_id = cursor.invocation.request_id
        message = Message(request_id, request_id)
        body = event if isinstance(event, str) else None
        return to_jsonable_python(self.table.deliver_document(Document(event), message, cursor, body))
