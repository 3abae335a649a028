"""Publishes payloads: all are checked first, then sent in batches, with failed entries retried."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from math import isfinite
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from routed.registry.errors import PublishError
from routed.registry.publisher import Publisher
from routed.registry.routes import model_name
from routed.runtime.aws import error_code
from routed.runtime.batching import batches
from routed.runtime.keys import KEY
from routed.runtime.payloads import explain
from routed.runtime.senders import SENDERS, Entry, Sender
from routed.runtime.values import plain

if TYPE_CHECKING:
    from routed.runtime.invocation import Invocation

RETRY_PAUSES = (0.05, 0.2, 0.8)
outgoing_trace: ContextVar[Callable[[], dict[str, str]]] = ContextVar("routed_trace", default=dict)


def publish(
    invocation: "Invocation", arn: str, publisher: Publisher[Any], payloads: Sequence[Any], group: str | None
) -> None:
    sender = SENDERS[publisher.source.kind](invocation.call, publisher.source, arn, group)
    bodies = [_serialize(publisher, payload) for payload in payloads]
    send_all(sender, entries_for(sender, publisher.key, bodies), invocation.aws.pause)


def entries_for(sender: Sender, key: str | None, bodies: Sequence[str | bytes]) -> list[Entry]:
    """Raises PublishError if the destination would refuse any."""
    label = sender.source.label
    if sender.group is not None and not (isinstance(sender.group, str) and sender.group):
        raise PublishError(f"{label}: group must be a string that is not empty.")
    fields = ({} if key is None else {KEY: key}) | outgoing_trace.get()()
    entries = [sender.entry(body, fields) for body in bodies]
    for index, entry in enumerate(entries):
        if (size := sender.size(entry)) > sender.max_message_bytes:
            raise PublishError(
                f"{label}: message {index + 1} of {len(entries)} is {size:,} bytes, and the limit is "
                f"{sender.max_message_bytes:,}. Nothing was sent. Store the data in S3 and send its key."
            )
    return entries


def send_all(sender: Sender, entries: list[Entry], pause: Callable[[float], None]) -> None:
    label, sent = sender.source.label, 0
    for batch in batches(entries, 1 if sender.ordered else sender.max_entries, sender.max_call_bytes, sender.size):
        if refused := _send(sender, batch, pause):
            sent += len(batch) - len(refused)
            raise PublishError(f"{label}: only {sent} of {len(entries)} messages were accepted: {refused[0]}.")
        sent += len(batch)


def _send(sender: Sender, entries: list[Entry], pause: Callable[[float], None]) -> list[str]:
    """The error codes of the entries that were never accepted."""
    for wait in (*RETRY_PAUSES, None):
        try:
            codes = sender.send(entries)
        except Exception as error:  # botocore has retried the call as a whole.
            return [error_code(error)] * len(entries)
        entries = [entry for entry, code in zip(entries, codes, strict=True) if code]
        if not entries or wait is None:
            break
        pause(wait)
    return [code for code in codes if code]


def _serialize(publisher: Publisher[Any], payload: Any) -> str | bytes:
    try:
        valid = publisher.adapter.validate_python(payload)
    except ValidationError as error:
        raise PublishError(
            f"{publisher.source.label} takes {model_name(publisher.model)}, and was given "
            f"{type(payload).__name__} ({explain(error, ())})."
        ) from None
    if isinstance(valid, str | bytes) and publisher.model in (str, bytes):
        return valid
    text = publisher.adapter.dump_json(valid, by_alias=True, round_trip=True).decode()
    if "null" in text and _has_no_json(plain(valid)):
        raise PublishError(f"{publisher.source.label}: a float is infinite or not a number, and would arrive as null.")
    return text


def _has_no_json(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_no_json, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) and not isfinite(value)
