"""Messages that producers send to a queue."""

from collections.abc import Callable, Sequence
from typing import Any

from routed.registry.sources import Source
from routed.runtime.calls import Bound, finish
from routed.runtime.cursor import Cursor
from routed.runtime.keys import KEY
from routed.runtime.shortcuts import Shortcut, by_body, by_key, decline
from routed.runtime.transports.sqs import SqsTransport

_MOST_UNROUTED_KEYS = 100
"""Producers choose the keys that reach a catch-all route, so only so many get a shortcut."""


class QueueTransport(SqsTransport):
    def __init__(self, source: Source, routes: Sequence[Bound]) -> None:
        super().__init__(source, routes)
        self._by_key: dict[str, Shortcut] = {}
        self._by_body: Callable[[str, Cursor], bool] | None = None

    def handle(self, record: Any, cursor: Cursor) -> Any:
        try:
            attributes = record["messageAttributes"]
            if KEY in attributes:
                key = cursor.key = attributes[KEY]["stringValue"]
                validate, call = self._by_key.get(key) or self._learn(key)
                payload = cursor.payload = validate(record["body"])
            else:
                call = None
        except Exception:
            pass
        else:
            if call is not None:
                result = call(payload)
                return result if result is None else finish(result)
            self._by_body = self._by_body or by_body(self.table, str, may_be_wrapped=True)
            if self._by_body(record["body"], cursor):
                return None
        return super().handle(record, cursor)

    def _learn(self, key: str) -> Shortcut:
        shortcut = by_key(self.table, key, may_be_wrapped=True) or (decline, decline)
        if key in self.table.routes or len(self._by_key) < _MOST_UNROUTED_KEYS:
            self._by_key[key] = shortcut
        return shortcut
