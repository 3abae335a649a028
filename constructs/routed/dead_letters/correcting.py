"""Gives a dead letter another body, for a redrive."""

import json
from dataclasses import replace
from typing import Any

from routed.dead_letters.model import DeadLetter
from routed.dead_letters.redrive import RedriveFailure, Redriver
from routed.registry.delivery import rejection
from routed.runtime.aws.failure_objects import ShardRecord
from routed.runtime.aws.sqs import attribute_in_lambda_form
from routed.runtime.body.decoding import parse, text_of
from routed.runtime.provider import id_from
from routed.runtime.queue_wire import SqsWire, sns_envelope
from routed.runtime.record import Record, without_id
from routed.runtime.wire import Wire


def corrected(letter: DeadLetter, body: str) -> DeadLetter:
    """Return the dead letter with another body, and all else as it was. Raise Reject if it cannot have that body."""
    original = letter.original
    if original is None:
        raise rejection("this dead letter holds no message that could be sent again")
    if not isinstance(original, Record):
        return replace(letter, body=body, original=parse(body))
    letter = replace(letter, original_id=None)  # Its copy must not keep that as its stable id.
    if isinstance(original, ShardRecord) or (notification := sns_envelope(original.body)) is None:
        return replace(letter, body=body, original=original.with_body(body))
    # With the old id, an idempotent route would skip each index of an array that it had handled in the old body.
    envelope = notification | {"Message": body, "MessageId": id_from(notification.get("MessageId"), body)}
    if isinstance(attributes := notification.get("MessageAttributes"), dict):
        envelope["MessageAttributes"] = without_id(attributes)
    return replace(letter, body=body, original=original.with_body(json.dumps(envelope)))


def lambda_form(letter: DeadLetter, wire: type[Wire]) -> Any:
    """Return the record or the event in which the function would get the dead letter's message."""
    original = letter.original
    if isinstance(original, ShardRecord):
        return original.raw
    if not issubclass(wire, SqsWire):
        return parse(text_of(letter.body))
    attributes = {name: attribute_in_lambda_form("String", value) for name, value in original.attributes.items()}
    return {"messageId": original.id, "body": original.body, "messageAttributes": attributes}


def sending_instead(sender: Redriver, correction: DeadLetter) -> Redriver:
    """Return a redriver that sends the correction. If that fails, the stored dead letter keeps its own reason."""

    def attempt(letters: list[DeadLetter]) -> list[RedriveFailure | None]:
        [failure] = sender.attempt([correction])
        return [None if failure is None else RedriveFailure(failure.problem)] * len(letters)

    return sender._replace(attempt=attempt)
