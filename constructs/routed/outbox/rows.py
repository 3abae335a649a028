"""A message as an outbox stores it. Deployed tables hold these rows, so a change to them needs a new version."""

import json
from base64 import b64decode, b64encode
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from routed.registry.errors import PublishError
from routed.registry.publisher import SendOptions
from routed.registry.source import Source
from routed.runtime.aws.wiring import address_of
from routed.runtime.parcel import serials
from routed.runtime.provider import Outgoing, TypedValue

VERSION = 1
SECOND = 1_000_000
"""Rows count time in whole microseconds since 1970."""
MAX_NAME_LENGTH = 200
_LATEST_SECONDS = 253_402_300_799  # The end of the year 9999.


class Row(NamedTuple):
    """It holds the finished body, so it depends on no model and on no function."""

    id: str
    """The message's id, by which a FIFO destination drops a repeat."""
    destination: str
    name: str | None
    ordered_group: str | None
    due_at: int
    serial: int
    """Rows are in the order of `due_at`, and then of this number."""
    version: int
    envelope: str
    """JSON with all else that a send needs: the key, the group, the attributes, and whether the body is text."""
    body: bytes

    @property
    def place(self) -> tuple[int, int]:
        return self.due_at, self.serial

    @property
    def size(self) -> int:
        return len(self.body) + len(self.envelope)

    def is_left_to_sweep(self, now: int) -> bool:
        """That is so if it has a name, or is not due yet."""
        return self.name is not None or self.due_at > now

    def __repr__(self) -> str:
        return f"<Row {self.id}>"  # The body must not reach a log.


class Cancellation(NamedTuple):
    destination: str
    name: str


Change = Row | Cancellation


def microseconds(seconds: float) -> int:
    return round(seconds * SECOND)


def row_of(message: Outgoing, options: SendOptions, now: float) -> Row:
    attributes = {
        name: [data_type, value if isinstance(value, str) else b64encode(value).decode()]
        for name, (data_type, value) in message.attributes.items()
    }
    body = message.body
    envelope = {"key": message.key, "group": message.group, "attributes": attributes, "text": isinstance(body, str)}
    return Row(
        id=message.id,
        destination=address_of(message.destination),
        name=None if options.name is None else _checked_name(message.destination, options.name),
        ordered_group=message.ordered_group,
        due_at=microseconds(_due_at(message.destination, options, now)),
        serial=next(serials),
        version=VERSION,
        envelope=json.dumps(envelope, separators=(",", ":")),
        body=body.encode() if isinstance(body, str) else body,
    )


def cancellation_of(destination: Source, name: str) -> Cancellation:
    return Cancellation(address_of(destination), _checked_name(destination, name))


def message_in(row: Row, destination: Source) -> Outgoing | None:
    """Return None for a row that a later version wrote, or that is damaged."""
    if row.version != VERSION:
        return None
    try:
        envelope = json.loads(row.envelope)
        attributes = {
            name: TypedValue(data_type, b64decode(value) if data_type == "Binary" else value)
            for name, (data_type, value) in envelope["attributes"].items()
        }
        body = row.body.decode() if envelope["text"] else row.body
        return Outgoing(row.id, destination, envelope["key"], body, attributes, envelope["group"], delay_seconds=0)
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def _checked_name(destination: Source, name: Any) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise PublishError(
            f"{destination.label}: a timer's name is a string of 1 to {MAX_NAME_LENGTH} printable characters."
        )
    return name


def _due_at(destination: Source, options: SendOptions, now: float) -> float:
    """A time in the past means now. So the row is not overdue, and does not overtake the others of its group."""
    at, delay = options.at, options.delay
    if at is not None and delay is not None:
        raise PublishError(f"{destination.label}: give delay= or at=, and not both.")
    if at is not None:
        if not isinstance(at, datetime) or at.utcoffset() is None:
            raise PublishError(f"{destination.label}: at= needs a datetime with a time zone, such as tzinfo=UTC.")
        return min(max(at.timestamp(), now), _LATEST_SECONDS)
    seconds = delay.total_seconds() if isinstance(delay, timedelta) else delay or 0
    if type(seconds) not in (int, float) or not 0 <= seconds <= _LATEST_SECONDS - now:
        raise PublishError(f"{destination.label}: delay= needs seconds or a timedelta, from zero up to the year 9999.")
    return now + seconds
