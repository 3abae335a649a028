"""Plays the producer of each kind of source."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from pydantic_core import to_json

from routed.registry.errors import PublishError
from routed.registry.models import BlobEvent, RowChange
from routed.registry.sources import Blob
from routed.runtime.keys import KEY
from routed.runtime.senders import SENDERS
from routed.runtime.values import plain
from routed.testing import shapes
from routed.testing.addressing import Target, choose
from routed.testing.cloud import Cloud
from routed.testing.errors import HarnessError

_ANYTHING: TypeAdapter[Any] = TypeAdapter(Any)


class Send(NamedTuple):
    cloud: Cloud
    found: list[Target]
    key: str | None
    group: str | None
    deduplication_id: str | None

    def listeners(self, target: Target) -> list[Any]:
        return self.cloud.listeners(self.cloud.arn(target.function, target.source))


def _body(payload: Any) -> str | bytes:
    if isinstance(payload, str | bytes):
        return payload
    text = to_json(payload, by_alias=True, round_trip=True).decode()
    if "**********" in text:  # A secret, which a real producer would send as it is.
        text = to_json(plain(_ANYTHING.dump_python(payload, by_alias=True, round_trip=True))).decode()
    return text


def _message(send: Send, payload: Any) -> None:
    """Through the code that real publishers use, which applies AWS's limits."""
    target, key = choose(send.found, payload, send.key)

    def call(service: str, operation: str, region: str, /, **params: Any) -> Any:
        return send.cloud.aws.call(service, operation, params, region, 0)

    sender = SENDERS[target.source.kind](
        call, target.source, send.cloud.arn(target.function, target.source), send.group
    )
    body, entry = _body(payload), None
    if isinstance(payload, list) and key is not None and target.source.kind == "stream":
        body, key = json.dumps([{KEY: key} | each for each in json.loads(body)]), None
    with suppress(
        *[PublishError] if isinstance(payload, str | bytes) else []
    ):  # Bad input may have no place for a key.
        entry = sender.entry(body, {} if key is None else {KEY: key})
    entry = entry or sender.entry(body, {})
    if sender.size(entry) > sender.max_message_bytes:
        raise HarnessError(f"{target.source.label} would refuse {sender.size(entry):,} bytes.")
    sender.send([entry | ({"MessageDeduplicationId": send.deduplication_id} if send.deduplication_id else {})])


def _event(send: Send, payload: Any) -> None:
    if not isinstance(payload, str | bytes):
        return _message(send, payload)
    text = payload if isinstance(payload, str) else payload.decode()
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(text.removeprefix("\ufeff")), dict):
            return _message(send, text.removeprefix("\ufeff"))
    # EventBridge would refuse it, so it goes straight to the buffer queue.
    consumers = [each.consumer for each in send.found]
    for poller in (each for each in send.cloud.pollers if any(each.consumer is one for one in consumers)):
        poller.queue.send({"MessageBody": text})  # type: ignore[union-attr]
    return None


def _blob(send: Send, payload: Any) -> None:
    target = send.found[0]
    if isinstance(payload, bytes):
        for poller in send.listeners(target):
            poller.queue.send({"MessageBody": payload.decode()})
        return
    if not isinstance(payload, str | dict | BlobEvent):
        raise HarnessError(f"{target.source.label} takes an object's key or a BlobEvent, not {type(payload).__name__}.")
    fields = {"key": payload} if isinstance(payload, str) else dict(payload)
    blob = BlobEvent.model_validate({"bucket": target.source.name} | fields)
    key = _fixed_key(send, "created")
    body = shapes.s3_notification(key, blob, send.cloud.clock)
    for poller in send.listeners(target):
        if any(each == key and Blob("", *parts).matches(blob.key) for each, *parts in poller.consumer.blob_filters()):
            poller.queue.send({"MessageBody": body})


def _change(send: Send, payload: Any) -> None:
    target = send.found[0]
    if isinstance(payload, str | bytes):
        raise HarnessError(f"{target.source.label} carries only rows. To test bad input, send a dict.")
    whole = isinstance(payload, RowChange) or (
        isinstance(payload, dict) and "keys" in payload and payload.keys() <= RowChange.model_fields.keys()
    )
    if whole:
        change = payload if isinstance(payload, dict) else vars(payload)
        old, new = change.get("old"), change.get("new")
        implied = "REMOVE" if change.get("expired") or (old and not new) else "MODIFY" if old else "INSERT"
        key = _fixed_key(
            send._replace(key=send.key or (implied if old or new or change.get("expired") else None)), implied
        )
    else:
        key = _fixed_key(send, "INSERT")
        change = {"old": None if key == "INSERT" else payload, "new": None if key == "REMOVE" else payload}
    if any(each.route.key in (key, None) for each in send.found):
        choose(send.found, payload, key)
    for poller in send.listeners(target):
        if key in poller.consumer.subscribed_keys():
            table = send.cloud.arn(target.function, target.source).rpartition("/")[2]
            poller.append(0, shapes.change_record(table, key, change, send.cloud.clock), 0)


def _fixed_key(send: Send, usual: str) -> str:
    routed = {each.route.key for each in send.found}
    only = next(iter(routed)) if len(routed) == 1 else None
    return send.found[0].source.route_key(send.key) or only or usual


def _invoke(send: Send, payload: Any) -> Any:
    target, key = choose(send.found, payload, send.key)
    try:
        request = json.loads(_body(payload))
    except ValueError:
        raise HarnessError("Lambda refuses a request that is not JSON.") from None
    response, error = target.function.invoke(request | {KEY: key} if key and isinstance(request, dict) else request)
    return {"errorType": type(error).__name__, "errorMessage": str(error)} if error else response


def _schedule(send: Send, payload: Any) -> None:
    raise HarnessError("A schedule takes no payload. Use fire(key) or advance(time).")


PRODUCERS: dict[str, Callable[[Send, Any], Any]] = {
    **dict.fromkeys(("queue", "topic", "stream"), _message),
    "event": _event,
    "blob": _blob,
    "change": _change,
    "invoke": _invoke,
    "schedule": _schedule,
}
