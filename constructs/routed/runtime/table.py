"""One source's routes: finds the route for a body and runs it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from routed.registry.delivery import Reject
from routed.registry.sources import Source
from routed.runtime.calls import Bound, Message
from routed.runtime.cursor import Cursor, log
from routed.runtime.decoding import Document, parse, text_of
from routed.runtime.keys import KEY, TRACE_FIELDS, key_in, showable, unroutable


class Table:
    def __init__(self, source: Source, routes: Sequence[Bound]) -> None:
        self.routes = {bound.route.key: bound for bound in routes if bound.route.key is not None}
        self.catch_all = next((bound for bound in routes if bound.route.key is None), None)
        self.default_key: str | None = getattr(source, "default_key", None)
        self.ignored = frozenset(getattr(source, "ignore", ()))
        self._discards = getattr(source, "on_unknown", None) == "discard"

    @cached_property
    def _slips(self) -> set[str]:
        """A key that is empty, or differs only by case or spaces, is a producer's slip, not one to discard."""
        return {"", *(key.strip().casefold() for key in self.routes)}

    def claimant(self, key: Any) -> Bound | None:
        """The route that takes a key, if any."""
        if not isinstance(key, str):
            return self.catch_all
        return None if key in self.ignored else self.routes.get(key, self.catch_all)

    def find(self, key: Any, cursor: Cursor) -> Bound | None:
        """The route for a key; None where the user chose to drop it; otherwise Reject."""
        cursor.key = key if isinstance(key, str) else None
        if (bound := self.claimant(key)) or cursor.key in self.ignored:
            return bound
        if self._discards and isinstance(key, str) and key.strip().casefold() not in self._slips:
            log.warning('Discarded a message with the unknown key "%s".', showable(key))
            return None
        raise unroutable(key, self.routes)

    def deliver(self, body: str | bytes, message: Message, cursor: Cursor) -> Any:
        """Route a body that has not been decoded."""
        cursor.key = cursor.unread = cursor.payload = None
        attribute = message.attributes.get(KEY)
        bound = None if attribute is None else self.claimant(attribute)
        if bound and bound.reader.raw:
            return self._deliver_raw(body, attribute, message, cursor)
        if bound and isinstance(body, str) and TRACE_FIELDS[0] not in body:
            cursor.key = attribute
            if (payload := bound.reader.at_once(body)) is not None:
                return bound.run(payload, attribute, message, cursor)
        try:
            document = parse(body)
        except Reject:
            key = self.default_key if attribute is None else attribute
            if attribute is None and not self.claimant(key):  # Its own key cannot be read, so nobody chose to drop it.
                raise
            if (bound := self.find(key, cursor)) and not bound.reader.raw:
                raise
        else:
            return self.deliver_document(document, message, cursor, body)
        return self._deliver_raw(body, key, message, cursor)

    def deliver_document(
        self, document: Document, message: Message, cursor: Cursor, body: str | bytes | None = None
    ) -> Any:
        attribute = message.attributes.get(KEY)
        if not isinstance(document.value, list):
            key = _first(attribute, key_in(document.value), self.default_key)
            return self._deliver_one(document, key, message, cursor, body)

        keys = [_first(key_in(element), attribute, self.default_key) for element in document.value]
        whole = _first(attribute, keys[0] if keys else None, self.default_key)
        bound = self.claimant(whole)
        takes_all = bound and (bound.reader.takes_list or bound.reader.raw)
        if takes_all and (attribute is not None or all(self.claimant(key) is bound for key in keys)):
            return self._deliver_one(document, whole, message, cursor, body)
        results = []
        for index, (element, key) in enumerate(zip(document.value, keys, strict=True)):
            part = message._replace(identity=f"{message.identity}[{index}]")
            taker = self.claimant(key)
            value = [element] if taker and taker.reader.takes_list and not isinstance(element, list) else element
            results.append(self._deliver_one(document.part(value), key, part, cursor, None))
        return results

    def _deliver_one(
        self, document: Document, key: Any, message: Message, cursor: Cursor, body: str | bytes | None
    ) -> Any:
        cursor.payload = document.value
        if (bound := self.find(key, cursor)) is None:
            return None
        if bound.reader.raw and body is not None:
            return self._deliver_raw(body, key, message, cursor)
        return run_document(bound, document, message, cursor)

    def _deliver_raw(self, body: str | bytes, key: Any, message: Message, cursor: Cursor) -> Any:
        if (bound := self.find(key, cursor)) is None:
            return None
        if bound.reader.raw is str:
            return bound.run(text_of(body), cursor.key, message, cursor)
        return bound.run(body.encode() if isinstance(body, str) else body, cursor.key, message, cursor)


def run_document(bound: Bound, document: Document, message: Message, cursor: Cursor) -> Any:
    value = cursor.payload = document.value
    if isinstance(value, dict) and TRACE_FIELDS[0] in value:
        trace = {name: value[name] for name in TRACE_FIELDS if isinstance(value.get(name), str)}
        message = message._replace(attributes={**trace, **message.attributes})
    return bound.run(bound.reader.read(document), cursor.key, message, cursor)


def _first(*keys: Any) -> Any:
    return next((key for key in keys if key is not None), None)
