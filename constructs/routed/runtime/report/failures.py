"""Turns an exception into a log line and a reason that hold no payload value."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from routed.registry.delivery import Reject, Retry
from routed.registry.errors import DispatchError, RoutedError
from routed.runtime.context import Message
from routed.runtime.provider import Failure
from routed.runtime.report.logs import log
from routed.runtime.report.masking import Masker
from routed.runtime.route.invalid import explain
from routed.runtime.route.keys import showable
from routed.runtime.tracebacks import MASK, MAX_REASON, chain_of, is_literal, text_of_error, trace_of


class Company:
    """The messages whose values an error may quote."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self._messages = messages

    @cached_property
    def masker(self) -> Masker:
        wire = self._messages[0].lane.invocation.wire
        items = [item for each in self._messages for item in each.parts or [each]]
        wholes = {id(whole): whole for each in items if (whole := each.whole or each)}.values()
        sent = [(wire.sent(each), [*each.attributes.values()]) for each in wholes]
        public = {*wire.source.layout.field, *(showable(each.key) for each in items)}
        return Masker([each.payload for each in items], sent, public)


def note_failure(message: Message, error: BaseException, company: Company | None = None, shared: int = 0) -> Failure:
    """Log it and count it. `shared` is how many messages it befell, if several."""
    invocation, record = message.lane.invocation, message.record
    error = _verdict(error, (Reject, Retry, *invocation.wire.answers_with))
    if isinstance(error, invocation.wire.answers_with):
        return failure_like(Failure("", None, error, "", True, 1, None), message)
    chain = list(chain_of(error))
    texts = _redacted(chain, company or Company([message]))
    deliberate = isinstance(error, Reject | Retry) or _is_safe(error)
    reason = _printable(texts[0] if deliberate else f"{type(error).__name__}: {texts[0]}")
    leaks = any(
        text != text_of_error(each) or hasattr(each, "__notes__") for each, text in zip(chain, texts, strict=True)
    )
    record_id = invocation.wire.record_id(record)
    failure = Failure(record_id, showable(message.key), error, reason, leaks, message.attempt, record, bool(shared))
    invocation.failures.append(failure)

    extra = {"reason": reason, "message_id": record_id, "key": failure.key}
    if shared:
        trace = "" if deliberate else f"\n{trace_of(chain, texts)}"
        log.error("%d messages failed together, and will come again apart: %s%s", shared, reason, trace, extra=extra)
    elif failure.permanent:
        log.error("Message %s is rejected: %s", failure.id, reason, extra=extra)
    elif deliberate:
        log.warning("Message %s is to be retried: %s", failure.id, reason, extra=extra)
    else:
        log.error("Message %s failed: %s\n%s", failure.id, reason, trace_of(chain, texts), extra=extra)
    return failure


def failure_like(failure: Failure, message: Message) -> Failure:
    """The same failure, of another message."""
    about = message.lane.invocation.wire.record_id(message.record), showable(message.key)
    return failure._replace(id=about[0], key=about[1], attempt=message.attempt, record=message.record)


def raisable(failure: Failure) -> Exception:
    """The handler's own exception if Lambda may log it as it is; else one of its type that says less."""
    if not isinstance(failure.error, Exception):
        return DispatchError(failure.reason)
    if not failure.leaks:
        return failure.error
    kind = type(failure.error)
    text = failure.reason.removeprefix(f"{kind.__name__}: ")
    try:
        quiet: Any = type(kind.__name__, (kind,), {"__init__": Exception.__init__, "__str__": lambda _: text})
        safe: Exception = Reject(text) if failure.permanent else quiet(text)
    except Exception:
        safe = DispatchError(failure.reason)
    safe.__suppress_context__ = True
    return safe.with_traceback(failure.error.__traceback__)


def _redacted(chain: list[BaseException], company: Company) -> list[str]:
    if all(map(_is_safe, chain)):
        return [*map(text_of_error, chain)]
    try:
        # A `raise ... from None` hides a ValidationError from the traceback, but its text may have been copied.
        related = (*chain, *(each.__context__ for each in chain))
        invalid = {str(each): explain(each) for each in related if isinstance(each, ValidationError)}
        return [_masked(each, company.masker, invalid) for each in chain]
    except Exception:
        return [MASK] * len(chain)


def _masked(error: BaseException, masker: Masker, invalid: dict[str, str]) -> str:
    text = text_of_error(error)
    if _is_safe(error) or text in invalid:
        return invalid.get(text, text)
    for original, safe in invalid.items():
        text = text.replace(original, safe)
    response = getattr(error, "response", None)
    codes = (
        [response.get("Error", {}).get("Code"), getattr(error, "operation_name", None)]
        if isinstance(response, dict)
        else []
    )
    return masker.mask(text, is_literal=is_literal(error), keep=[code for code in codes if isinstance(code, str)])


def _is_safe(error: BaseException) -> bool:
    return isinstance(error, RoutedError) and getattr(error, "safe", False)


def _verdict(error: BaseException, kinds: tuple[type[BaseException], ...]) -> BaseException:
    """The Reject or Retry that a task group wrapped, if it wrapped nothing else."""
    if isinstance(error, ExceptionGroup):
        inner = [_verdict(each, kinds) for each in error.exceptions]
        if any(all(isinstance(each, kind) for each in inner) for kind in kinds):
            return inner[0]
    return error


def _printable(text: str) -> str:
    """One short line that SQS accepts as an attribute."""
    return "".join(char if char.isprintable() else " " for char in text[:MAX_REASON]).strip() or "no reason given"
