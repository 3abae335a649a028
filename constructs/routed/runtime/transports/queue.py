"""Messages that producers send to a queue."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from routed.registry.sources import Source
from routed.runtime.calls import Bound, finish
from routed.runtime.cursor import Cursor
from routed.runtime.keys import KEY
from routed.runtime.shortcuts import ByKey, by_body
from routed.runtime.transports.sqs import ENVELOPE_SIGN, SqsTransport


class QueueTransport(SqsTransport):
    def __init__(self, source: Source, routes: Sequence[Bound]) -> None:
        super().__init__(source, routes)
        self._by_key = ByKey(self.table)

    @cached_property
    def _by_body(self) -> Callable[[str, Cursor], bool]:
        return by_body(self.table, str, ENVELOPE_SIGN)

    def handle(self, record: Any, cursor: Cursor) -> Any:
        try:
            attributes = record["messageAttributes"]
            if KEY in attributes:
                key = cursor.key = attributes[KEY]["stringValue"]
                validate, call = self._by_key[key]  # type: ignore[misc]  # None declines, by raising.
                payload = cursor.payload = validate(record["body"])
            else:
                call = None
        except Exception:
            pass
        else:
            if call is not None:
                result = call(payload)
                return result if result is None else finish(result)
            if self._by_body(record["body"], cursor):
                return None
        return super().handle(record, cursor)
