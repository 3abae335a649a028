"""How a message's attributes and options stand in NATS headers. Deployed servers hold these, so never change one."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from routed.runtime.aws.sqs import attribute_in_lambda_form, attribute_value
from routed.runtime.provider import Outgoing, TypedValue

MESSAGE_ID = "Nats-Msg-Id"
"""The server drops a message whose id it has seen lately."""
GROUP, NOT_BEFORE = "Routed-Group", "Routed-Not-Before"
TYPED_ATTRIBUTES = "Routed-Attributes"
"""JSON with the attributes that a header of their own cannot hold, such as numbers, bytes and non-ASCII text."""
ONLY_FOR = "Routed-For"
"""On a topic's redriven message: the one consumer that is to handle it."""
REASON, ORIGINAL_ID, DETAILS = "Routed-Reason", "Routed-Was", "Routed-Failure"
"""On a dead letter: its reason, the id under which it was logged, and what else is known about its failure."""
FIRST_RETRY = "Routed-First-Retry"
"""On the note of a message that has failed: when it was first delivered again, in seconds since 1970."""


def is_reserved(name: str) -> bool:
    """Return whether a header of this name is the server's or ours, and so is no attribute."""
    return name.startswith(("Nats-", "Routed-"))


def headers_of(message: Outgoing) -> dict[str, str]:
    headers, typed = {MESSAGE_ID: message.id}, {}
    for name, (data_type, value) in message.attributes.items():
        is_plain_text = isinstance(value, str) and re.fullmatch(r"[!-~]([ -~]*[!-~])?", value)
        if data_type == "String" and is_plain_text and not is_reserved(name):
            headers[name] = str(value)
        else:
            typed[name] = attribute_in_lambda_form(data_type, value)
    if typed:
        headers[TYPED_ATTRIBUTES] = json.dumps(typed)
    if message.group is not None:
        headers[GROUP] = json.dumps(message.group)
    if message.delay_seconds:
        headers[NOT_BEFORE] = f"{time.time() + message.delay_seconds:.3f}"
    return headers


def attributes_in(headers: Mapping[str, str]) -> dict[str, TypedValue]:
    """Any client may have written the headers, so an attribute that is malformed is left out."""
    attributes = {name: TypedValue("String", value) for name, value in headers.items() if not is_reserved(name)}
    typed = json_in(headers, TYPED_ATTRIBUTES)
    if isinstance(typed, dict):
        for name, fields in typed.items():
            with suppress(LookupError, ValueError, TypeError, AttributeError):
                attributes[name] = TypedValue(fields["dataType"], attribute_value(fields))
    return attributes


def json_in(headers: Mapping[str, str], name: str) -> Any:
    """Return the value of a header that holds JSON, or None if it is missing or malformed."""
    if name in headers:
        with suppress(ValueError, RecursionError):
            return json.loads(headers[name])
    return None


def headers_for_copy(headers: Mapping[str, str]) -> dict[str, str]:
    """Return the headers without those that are about one delivery or one dead letter."""
    dropped = (REASON, ORIGINAL_ID, DETAILS, ONLY_FOR, NOT_BEFORE)
    return {name: value for name, value in headers.items() if name not in dropped and not name.startswith("Nats-")}
