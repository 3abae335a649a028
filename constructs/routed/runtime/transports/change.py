"""DynamoDB stream records."""

from binascii import a2b_base64
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from routed.registry.delivery import Reject
from routed.registry.models import takes_both_images
from routed.runtime.calls import Message
from routed.runtime.cursor import Cursor
from routed.runtime.transports import Transport


class ChangeTransport(Transport):
    origin = "aws:dynamodb"

    def identify(self, record: Any) -> str:
        return str(record["dynamodb"]["SequenceNumber"])

    def handle(self, record: Any, cursor: Cursor) -> None:
        key = cursor.key = record["eventName"]
        cursor.payload = None
        if (bound := self.table.claimant(key)) is None:
            if key not in self.source.fixed_keys:
                self.table.find(key, cursor)
            return  # Not subscribed to: the mapping's filter normally drops it first.
        change = cursor.payload = read_change(record)
        value = change if takes_both_images(bound.route.event_model) else change["old" if key == "REMOVE" else "new"]
        if value is None:
            raise Reject("the record has no image of the row: widen the stream's view type, or take a RowChange")
        sequence = self.identify(record)
        bound.run(bound.reader.convert(value), key, Message(sequence, f"{record.get('eventID')}/{sequence}"), cursor)


def read_change(record: Any) -> dict[str, Any]:
    """The fields of a RowChange."""
    change, identity = record["dynamodb"], record.get("userIdentity") or {}
    try:
        keys, old, new = (_item(change[name]) if name in change else None for name in ("Keys", "OldImage", "NewImage"))
    except (LookupError, ValueError, TypeError, ArithmeticError, AttributeError):
        raise Reject("the record holds a value that is not in DynamoDB's format") from None
    return {"keys": keys, "old": old, "new": new, "expired": identity.get("principalId") == "dynamodb.amazonaws.com"}


# boto3's TypeDeserializer raises on 39 digits that end in zeros, and would add boto3 to the cold start.
def _item(item: Any) -> dict[str, Any]:
    return {name: _value(typed) for name, typed in item.items()}


def _value(typed: Any) -> Any:
    [(kind, value)] = typed.items()
    return _READERS[kind](value)


_READERS: dict[str, Callable[[Any], Any]] = {
    "S": str,
    "N": Decimal,
    "B": a2b_base64,
    "BOOL": bool,
    "NULL": lambda _: None,
    "M": _item,
    "L": lambda values: [_value(each) for each in values],
    "SS": set,
    "NS": lambda values: set(map(Decimal, values)),
    "BS": lambda values: set(map(a2b_base64, values)),
}
