"""The names of streams and subjects, and a message's headers. Deployed brokers hold these: never change one."""

import json
import re
import time
from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from nats.js.api import RetentionPolicy

from routed.runtime.aws.sending import random_id
from routed.work.jetstream.connection import DEAD_SUBJECTS, NOTES_SUBJECTS, Outgoing

MESSAGE_ID, REASON, ONLY_FOR = "Nats-Msg-Id", "Routed-Reason", "Routed-For"
GROUP, NOT_BEFORE, TYPED = "Routed-Group", "Routed-Not-Before", "Routed-Attributes"
WAS = "Routed-Was"
"""Of a dead letter: the id under which it was logged."""
_NOT_ATTRIBUTES = ("Nats-", "Routed-")


class Place(NamedTuple):
    """A source, as one function sees it."""

    kind: str
    source: str
    function: str
    is_private: bool

    @property
    def subject(self) -> str:
        return ".".join(["routed", self.kind, *map(token, [self.function] * self.is_private + [self.source])])

    @property
    def stream(self) -> str:
        return self.subject.replace(".", "=")

    @property
    def is_fanned_out(self) -> bool:
        return self.kind == "topic"

    @property
    def retention(self) -> RetentionPolicy:
        return RetentionPolicy.INTEREST if self.is_fanned_out else RetentionPolicy.WORK_QUEUE

    @property
    def durable(self) -> str:
        return token(self.function) if self.is_fanned_out else "workers"

    @property
    def dead_subject(self) -> str:
        """A queue's dead letters stay with it, whichever function reads it."""
        owner = [token(self.function)] * self.is_fanned_out
        return ".".join([DEAD_SUBJECTS, self.subject.removeprefix("routed."), *owner])

    def note_subject(self, name: object) -> str:
        return f"{NOTES_SUBJECTS}.{self.stream}.{self.durable}.{token(str(name))}"


def token(name: str) -> str:
    """Distinct for distinct names, and plain for plain ones."""
    return re.sub(r"[^A-Za-z0-9_-]", lambda found: "".join(f"%{each:02X}" for each in found[0].encode()), name)


def outgoing(subject: str, body: str, entry: Mapping[str, Any]) -> Outgoing:
    """From an entry as SQS takes it. An attribute that a header cannot hold as it is goes in one of JSON."""
    headers, typed = {MESSAGE_ID: random_id()}, {}
    for name, each in entry["MessageAttributes"].items():
        value = each.get("StringValue")
        if (
            each["DataType"] == "String"
            and re.fullmatch(r"[!-~]([ -~]*[!-~])?", value)
            and not name.startswith(_NOT_ATTRIBUTES)
        ):
            headers[name] = value
        else:
            given = (
                {"binaryValue": b64encode(each["BinaryValue"]).decode()} if value is None else {"stringValue": value}
            )
            typed[name] = {"dataType": each["DataType"], **given}
    headers |= {TYPED: json.dumps(typed)} if typed else {}
    headers |= {GROUP: json.dumps(entry["MessageGroupId"])} if "MessageGroupId" in entry else {}
    headers |= {NOT_BEFORE: f"{time.time() + entry['DelaySeconds']:.3f}"} if "DelaySeconds" in entry else {}
    return Outgoing(subject, body.encode(), headers)


def attributes_in(headers: Mapping[str, str]) -> dict[str, Any]:
    """As Lambda delivers SQS's."""
    plain = {
        name: {"stringValue": value, "dataType": "String"}
        for name, value in headers.items()
        if not name.startswith(_NOT_ATTRIBUTES)
    }
    if TYPED in headers and isinstance(typed := json_in(headers, TYPED), dict):
        plain |= {name: each for name, each in typed.items() if isinstance(each, dict)}
    return plain


def json_in(headers: Mapping[str, str], name: str) -> Any:
    with suppress(KeyError, ValueError, RecursionError):
        return json.loads(headers[name])
    return None


def lasting(headers: Mapping[str, str] | None) -> dict[str, str]:
    """Those that a copy keeps."""
    passing = (REASON, WAS, ONLY_FOR, NOT_BEFORE)
    return {
        name: value for name, value in (headers or {}).items() if name not in passing and not name.startswith("Nats-")
    }
