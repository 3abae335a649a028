"""A table's change feed in the harness."""

import json
from base64 import b64encode
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from pydantic_core import to_jsonable_python

from routed.offline import REGION
from routed.sources.change import Change, RowChange
from routed.testing.addressing import choose
from routed.testing.chain import START
from routed.testing.clock import Clock
from routed.testing.errors import HarnessError
from routed.testing.fakes import Send, ShardedFake


class ChangeFake(ShardedFake):
    service, resource_prefix = "dynamodb", "table/"

    def send(self, send: Send, payload: Any) -> None:
        recipient = send.found[0]
        if isinstance(payload, str | bytes):
            raise HarnessError(f"{recipient.source.label} carries only rows. To test bad input, send a dict.")
        key, change = _as_change(send, payload)
        if any(each.route.key in (key, None) for each in send.found):  # To refuse a row of another model.
            choose([*map(_by_row, send.found)], change.get("new") or change.get("old") or {}, key)
        for poller in self.listeners(recipient):
            if key in poller.consumer.subscribed_keys():
                table = self.cloud.arn(recipient.function, recipient.source)
                poller.append(0, _record(table, key, change, self.clock), START)

    def carried(self, send: Send, payload: Any) -> str:
        record = _record("", *_as_change(send, payload), self.clock)
        return json.dumps({name: record[name] for name in record if name != "eventSourceARN"})


def _as_change(send: Send, payload: Any) -> tuple[str, Mapping[str, Any]]:
    """The key, and the fields of a RowChange."""
    change = vars(payload) if isinstance(payload, RowChange) else payload
    if not (isinstance(change, dict) and "keys" in change and change.keys() <= RowChange.model_fields.keys()):
        key = send.fixed_key("INSERT")
        return key, {"old": None if key == "INSERT" else payload, "new": None if key == "REMOVE" else payload}
    old, new, expired = change.get("old"), change.get("new"), change.get("expired")
    implied = "REMOVE" if expired or (old and not new) else "MODIFY" if old else "INSERT" if new else None
    return send._replace(key=send.key or implied).fixed_key("INSERT", Change.fixed_keys), change


def _by_row(recipient: Any) -> Any:
    model = recipient.route.event_model
    if isinstance(model, type) and issubclass(model, RowChange):
        model = next(iter(model.__pydantic_generic_metadata__["args"]), None)
    return recipient._replace(route=recipient.route._replace(event_model=model))


def _record(table_arn: str, key: str, change: Mapping[str, Any], clock: Clock) -> dict[str, Any]:
    parts = {"Keys": change.get("keys") or {}, "OldImage": change.get("old"), "NewImage": change.get("new")}
    about: dict[str, Any] = {name: _typed(item)["M"] for name, item in parts.items() if item is not None}
    about |= {"SequenceNumber": f"1{clock.serial():020}", "ApproximateCreationDateTime": clock.seconds}
    expiry = {"userIdentity": {"type": "Service", "principalId": "dynamodb.amazonaws.com"}}
    return {
        "eventID": clock.new_id().replace("-", ""),
        "eventName": key,
        "eventSource": "aws:dynamodb",
        "awsRegion": REGION,
        "dynamodb": about | {"StreamViewType": "NEW_AND_OLD_IMAGES"},
        "eventSourceARN": f"{table_arn}/stream/2026-01-01T00:00:00.000",
        **(expiry if change.get("expired") else {}),
    }


def _typed(value: Any) -> dict[str, Any]:
    if value is None or isinstance(value, bool):
        return {"NULL": True} if value is None else {"BOOL": value}
    if type(value) in (int, float, Decimal):
        return {"N": str(value)}
    if isinstance(value, bytes):
        return {"B": b64encode(value).decode()}
    if isinstance(value, Mapping):
        return {"M": {name: _typed(item) for name, item in value.items()}}
    if isinstance(value, set | frozenset) and value:
        members = sorted(next(iter(_typed(item).items())) for item in value)
        return {f"{members[0][0]}S": [text for _, text in members]}
    if isinstance(value, list | tuple | set | frozenset):
        return {"L": [_typed(item) for item in value]}
    if hasattr(value, "model_dump"):
        return _typed(value.model_dump(by_alias=True))
    return {"S": value} if type(value) is str else _typed(to_jsonable_python(value))
