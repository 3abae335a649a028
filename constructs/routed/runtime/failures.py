"""Turns an exception into a `Failure`, with a log line, a reason and a cause that hold no payload value."""

import re
import traceback
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import ValidationError

from routed.registry.delivery import Reject, Retry
from routed.registry.errors import DispatchError, RoutedError
from routed.runtime.body.keys import showable
from routed.runtime.body.payloads import explain
from routed.runtime.errors import MASK, MAX_REASON, chain_of, first_line, is_literal, text_of_error, trace_of
from routed.runtime.invocation import Invocation
from routed.runtime.logs import log
from routed.runtime.message import Message
from routed.runtime.provider import Failure
from routed.runtime.record import Record

if TYPE_CHECKING:
    from routed.runtime.masking import Masker

_MAX_LENGTH = 200
_LIBRARY_FILE = r"^<|^/opt/python/|^/var/runtime/|/(site|dist)-packages/|/lib/python3[.\d]*/|/Lib/"
_OWN_RUNTIME = "/routed/runtime/"


class Redactor:
    def __init__(self, messages: Iterable[Message], more_values: Any = None) -> None:
        """`messages` are all whose values an error could quote. They are not read until an error needs masking."""
        self._messages = messages
        self._more_values = more_values

    def texts(self, chain: Sequence[BaseException]) -> list[str]:
        """Return the text to show for each exception. If masking fails, nothing is shown."""
        try:
            # `raise ... from None` hides a ValidationError from the traceback, but its text may have been copied.
            related = (*chain, *(link.__context__ for link in chain))
            explained = {str(error): explain(error) for error in related if isinstance(error, ValidationError)}
            return [self._text(link, explained) for link in chain]
        except Exception:
            return [MASK] * len(chain)

    def _text(self, error: BaseException, explained: dict[str, str]) -> str:
        """`explained` maps the text of each ValidationError to a text that names only fields."""
        text = text_of_error(error)
        if text in explained:
            return explained[text]
        if is_safe(error):
            return first_line(text)
        for original, explanation in explained.items():
            text = text.replace(original, explanation)
        return self._masker.masked_first_line(text, is_literal=is_literal(error), keep=_aws_codes(error))

    @cached_property
    def _masker(self) -> "Masker":
        from routed.runtime.masking import Masker

        messages = self._messages = list(self._messages)
        wholes = dict.fromkeys(message.whole or message for message in messages)
        sent = [(whole.sent_value or whole.body, list(whole.attributes.values())) for whole in wholes]
        public = {showable(message.key) for message in messages}
        if messages:
            public.update(messages[0].source.layout.field)
        return Masker([message.payload for message in messages], [sent, self._more_values], public)


def is_safe(error: BaseException) -> bool:
    """Return whether the runtime wrote the error's text, which then holds no payload value."""
    return isinstance(error, RoutedError) and getattr(error, "safe", False)


def _aws_codes(error: BaseException) -> list[str]:
    """Return the error code and the operation's name if this is an error of botocore's."""
    response = getattr(error, "response", None)
    if not isinstance(response, dict):
        return []
    codes = response.get("Error", {}).get("Code"), getattr(error, "operation_name", None)
    return [code for code in codes if isinstance(code, str)]


def own_failure(
    invocation: Invocation,
    record: Record,
    key: str | None,
    error: BaseException,
    redactor: Redactor,
    flow: str | None = None,
) -> Failure:
    """Log and count an error that one record caused. `flow` is that of the message that failed, if it is known."""
    failure, trace = _describe(record, key, error, redactor)
    failure = failure._replace(flow=flow or invocation.flow_of(record))
    extra = _log_fields(failure)
    if failure.permanent:
        log.error("Message %s is rejected: %s", record.id, failure.reason, extra=extra)
    elif trace or (invocation.source.responds and not isinstance(failure.error, Retry)):
        log.error("Message %s failed: %s%s", record.id, failure.reason, trace, extra=extra)
    else:
        log.warning("Message %s is to be retried: %s", record.id, failure.reason, extra=extra)
    invocation.count_failure(failure)
    return failure


def shared_failures(
    invocation: Invocation, keys: Mapping[Record, str | None], error: BaseException, redactor: Redactor
) -> list[Failure]:
    """Log and count an error that the records in `keys` share. Its traceback is logged only once."""
    described, trace = _describe(*next(iter(keys.items())), error, redactor)
    failures = [
        described._replace(record=record, key=showable(key), shared=True, flow=invocation.flow_of(record))
        for record, key in keys.items()
    ]
    log.error(
        "%d messages failed with their batch, and will be retried in smaller ones: %s%s",
        len(keys),
        described.reason,
        trace,
        extra=_log_fields(failures[0]),
    )
    for failure in failures[1:]:  # Each has a line in its own flow.
        log.info("Message %s failed with its batch: %s", failure.id, failure.cause, extra=failure.log_fields())
    for failure in failures:
        invocation.count_failure(failure)
    return failures


def raisable(failure: Failure) -> Exception:
    """Return the handler's own exception if Lambda may log it as it is. Otherwise return one with the masked text.

    The masked one is of a subclass with the same name, so that callers and `except` clauses see the type they expect.
    """
    if not isinstance(failure.error, Exception):
        return DispatchError(failure.reason)
    if not failure.leaks:
        return failure.error
    kind = type(failure.error)
    text = failure.reason.removeprefix(f"{kind.__name__}: ")
    try:
        masked_kind = type(kind.__name__, (kind,), {"__init__": Exception.__init__, "__str__": lambda _: text})
        masked: Exception = Reject(text) if failure.permanent else masked_kind(text)
    except Exception:  # Not every exception can be subclassed.
        masked = DispatchError(failure.reason)
    masked.__suppress_context__ = True
    return masked.with_traceback(failure.error.__traceback__)


def unwrap_group(error: BaseException, kinds: tuple[type[BaseException], ...]) -> BaseException:
    """If a task group has wrapped only exceptions of one of these kinds, return the first. Otherwise return `error`."""
    if isinstance(error, ExceptionGroup):
        members = [unwrap_group(member, kinds) for member in error.exceptions]
        if any(all(isinstance(member, kind) for member in members) for kind in kinds):
            return members[0]
    return error


def _describe(record: Record, key: str | None, error: BaseException, redactor: Redactor) -> tuple[Failure, str]:
    """Return the failure and its traceback. An error that was raised on purpose, such as Retry, gets no traceback."""
    error = unwrap_group(error, (Reject, Retry))
    chain = list(chain_of(error))
    texts = redactor.texts(chain)
    leaks = any(
        text != text_of_error(link) or hasattr(link, "__notes__") for link, text in zip(chain, texts, strict=True)
    )
    if isinstance(error, Reject | Retry) or is_safe(error):
        reason, trace = texts[0], ""
    else:
        reason, trace = f"{type(error).__name__}: {texts[0]}", f"\n{trace_of(chain, texts)}"
    return Failure(record, showable(key), error, _printable(reason), leaks, cause=cause_of(error, reason)), trace


def _log_fields(failure: Failure) -> dict[str, str | None]:
    return {"reason": failure.reason, "cause": failure.cause, **failure.log_fields()}


def _printable(text: str) -> str:
    """Return a short text that SQS accepts as an attribute."""
    return "".join(char if char.isprintable() else " " for char in text[:MAX_REASON]).strip() or "no reason given"


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def cause_of(error: BaseException, reason: str) -> str:
    """Return the exception's type and its last place in the user's code, or else the kind of the runtime's reason."""
    while isinstance(error, BaseExceptionGroup):  # A task group is raised at one place, whatever failed in it.
        error = error.exceptions[0]
    is_interruption = error.__traceback__ is None  # A time-out or a crash is never raised.
    if is_safe(error) and (isinstance(error, Reject) or is_interruption):
        return kind_of(reason)
    frames = [
        Frame(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return cause_at(type(error).__name__, last_place(frames))


def cause_at(error_type: str, place: Frame | None) -> str:
    if place is None:
        return error_type[:_MAX_LENGTH]
    return f"{error_type} at {PurePath(place.file).name}:{place.line} in {place.function}"[:_MAX_LENGTH]


def last_place(frames: Sequence[Frame]) -> Frame | None:
    """Return the innermost frame that is not in Python, an installed package, routed or the layer that holds it."""
    files = [frame.file.replace("\\", "/") for frame in frames]
    parents = {file.partition(_OWN_RUNTIME)[0] for file in files if _OWN_RUNTIME in file}
    # A layer's folder is named "python". In any other folder, routed may stand beside the user's own files.
    libraries = tuple(f"{parent}/" if parent.endswith("/python") else f"{parent}/routed/" for parent in parents)
    for frame, file in zip(reversed(frames), reversed(files), strict=True):
        if not file.startswith(libraries) and not re.search(_LIBRARY_FILE, file):
            return frame
    return None


def kind_of(reason: str) -> str:
    """Return the first clause of a reason that the runtime wrote, without its quoted names and its numbers."""
    first_clause = re.split(r"[:.](?: |$)", re.sub(r' "[^"]*"', "", reason), maxsplit=1)[0]
    return re.sub(r"(?<= )\d[\d,]*(?= )", "N", first_clause)[:_MAX_LENGTH]
