"""One source's dead letters, in the stream that holds them all."""

from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nats.js.errors import NotFoundError

from routed.dead_letters.model import DeadLetter
from routed.dead_letters.reading import from_record
from routed.dead_letters.redrive import Setback, Way
from routed.registry.layout import Layout
from routed.runtime.aws.client import error_code
from routed.runtime.aws.sending import random_id
from routed.runtime.wires.base import Wire
from routed.work.jetstream import forms
from routed.work.jetstream.connection import DEAD_STREAM, Connection, Outgoing
from routed.work.jetstream.forms import Place


class NatsStore:
    unseen, missed = 0, False

    def __init__(self, connection: Connection, place: Place, wire: type[Wire], layout: Layout) -> None:
        self._connection, self._streams = connection, connection.streams
        self._place, self._wire, self._layout = place, wire, layout

    def count(self) -> int:
        return sum((self._state().subjects or {}).values())

    def read(self, size: int, seconds_each: float | None = None) -> Generator[list[DeadLetter], None, None]:
        start, last = 1, self._state().last_seq
        while messages := self._connection.wait(self._following(start, last, size)):
            start = messages[-1].seq + 1
            yield [*map(self._letter, messages)]

    def remove(self, letters: list[DeadLetter]) -> int:
        return sum(self._connection.wait(self._streams.delete_msg(DEAD_STREAM, each.original.seq)) for each in letters)

    def explain(self, letter: DeadLetter, reason: str) -> None:
        """A message cannot be changed."""

    def way_back(self) -> Way:
        """A topic's other consumers pass over the copy."""

        def attempt(letters: list[DeadLetter]) -> list[Setback | None]:
            copies = [self._copy(each.original) for each in letters]
            errors = self._connection.publish(copies)
            return [Setback(f"its copy was refused: {error_code(each)}") if each else None for each in errors]

        return Way(attempt, 10)

    def _copy(self, message: Any) -> Outgoing:
        headers = forms.lasting(message.headers) | {forms.MESSAGE_ID: random_id()}
        only = {forms.ONLY_FOR: self._place.durable} if self._place.is_fanned_out else {}
        return Outgoing(self._place.subject, message.data or b"", headers | only)

    def _state(self) -> Any:
        return self._connection.wait(self._streams.stream_info(DEAD_STREAM, self._place.dead_subject)).state

    async def _following(self, start: int, last: int, size: int) -> list[Any]:
        found: list[Any] = []
        with suppress(NotFoundError):
            while len(found) < size and start <= last:
                found.append(
                    await self._streams.get_msg(DEAD_STREAM, start, self._place.dead_subject, direct=True, next=True)
                )
                start = found[-1].seq + 1
        return [each for each in found if each.seq <= last]

    def _letter(self, message: Any) -> DeadLetter:
        headers, data = message.headers or {}, message.data or b""
        group = {"MessageGroupId": forms.json_in(headers, forms.GROUP)} if forms.GROUP in headers else {}
        name = str(forms.json_in(headers, forms.WAS) or message.seq)
        record = {"messageId": name, "body": (text := data.decode(errors="replace")), "attributes": group}
        letter = from_record(record | {"messageAttributes": forms.attributes_in(headers)}, self._wire, self._layout)
        reason = forms.json_in(headers, forms.REASON) or "it left no room for a reason, which is in the worker's log"
        return replace(
            letter, reason=str(reason), original=message, body=letter.body if text.encode() == data else data
        )
