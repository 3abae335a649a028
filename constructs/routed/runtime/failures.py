"""Turns an exception into a log line and a reason that hold no payload value."""

import re
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from routed.registry.delivery import Reject, Retry
from routed.registry.errors import DispatchError
from routed.runtime.cursor import Cursor, log
from routed.runtime.keys import KEY
from routed.runtime.payloads import explain

MAX_REASON = 900
_SHORTEST_SECRET = 3


class Failure(NamedTuple):
    id: str | None
    key: str | None
    error: Exception
    reason: str
    leaks: bool
    """Whether the text of `error`, or of one that it came from, holds payload values."""

    @property
    def permanent(self) -> bool:
        return isinstance(self.error, Reject)

    def raisable(self) -> Exception:
        """The handler's own exception if Lambda may log it as it is; else one with its traceback and the reason."""
        if not self.leaks:
            return self.error
        safe = Reject(self.reason) if self.permanent else DispatchError(self.reason)
        safe.__suppress_context__ = True
        return safe.with_traceback(self.error.__traceback__)


def note(cursor: Cursor, error: Exception) -> Failure:
    chain = list(_chain(error))
    texts = _redacted(chain, cursor.payload)
    deliberate = isinstance(error, Reject | Retry)
    reason = _printable(texts[0] if deliberate else f"{type(error).__name__}: {texts[0]}")
    leaks = any(text != _text(each) for each, text in zip(chain, texts, strict=True))
    failure = Failure(cursor.message_id(), cursor.message_key(), error, reason, leaks)

    extra = {"reason": reason}
    if failure.permanent:
        log.error("Message %s is rejected: %s", failure.id, reason, extra=extra)
    elif deliberate:
        log.warning("Message %s is to be retried: %s", failure.id, reason, extra=extra)
    else:
        trace = "\nwhich led to\n".join(
            "".join(traceback.format_tb(each.__traceback__)) + f"{type(each).__name__}: {text[:MAX_REASON]}"
            for each, text in reversed(list(zip(chain, texts, strict=True)))
        )
        log.error("Message %s failed: %s\n%s", failure.id, reason, trace, extra=extra)
    return failure


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The exception, and those that a traceback would show with it."""
    pending = [error]
    seen: set[int] = set()
    while pending and len(seen) < 20:
        each = pending.pop()
        if id(each) not in seen:
            seen.add(id(each))
            yield each
            earlier = each.__cause__ or (None if each.__suppress_context__ else each.__context__)
            pending += [earlier] if earlier else []
            pending += each.exceptions if isinstance(each, BaseExceptionGroup) else []


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its text cannot be shown)"


def _redacted(chain: list[BaseException], payload: Any) -> list[str]:
    # A `raise ... from None` hides a ValidationError from the traceback, but its text may have been copied.
    related = (*chain, *(each.__context__ for each in chain))
    invalid = {str(each): explain(each, ()) for each in related if isinstance(each, ValidationError)}
    values: list[str] | None = None
    texts = []
    for each in chain:
        text = _text(each)
        for original, safe in invalid.items():
            text = text.replace(original, safe)
        if not isinstance(each, Reject | Retry | ValidationError):  # A reason is what its author chose to keep.
            values = _values(payload) if values is None else values
            text = _mask(text, values)
        texts.append(text)
    return texts


def _mask(text: str, values: list[str]) -> str:
    head = masked = text[: 4 * MAX_REASON]
    for value in values:
        for form in {value, repr(value)[1:-1], value[:60]}:  # Exceptions quote with repr, and some cut it short.
            if form in masked:
                masked = re.sub(rf"(?<![^\W_]){re.escape(form)}" + r"(?![^\W_])" * (len(form) < 60), "***", masked)
    return head if masked == head and len(text) > len(head) else masked


def _values(payload: Any) -> list[str]:
    """The payload's strings and numbers, and keys that are no identifiers, longest first."""
    try:
        pending = [payload, to_jsonable_python(payload, fallback=repr, bytes_mode="base64")]
    except Exception:
        pending = [payload]
    found, seen = set(), set()
    while pending:
        value = pending.pop()
        if isinstance(value, str | bytes | int | float):
            if not isinstance(value, bool):
                found.add(value.decode(errors="replace") if isinstance(value, bytes) else str(value))
        elif id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, dict):
                pending += [item for name, item in value.items() if name != KEY]
                pending += [name for name in value if not str(name).isidentifier()]
            elif isinstance(value, list | tuple | set):
                pending += value
    return sorted((value for value in found if len(value) >= _SHORTEST_SECRET), key=len, reverse=True)


def _printable(text: str) -> str:
    """One short line that SQS accepts as an attribute."""
    return "".join(char if char.isprintable() else " " for char in text[:MAX_REASON]).strip() or "no reason given"
