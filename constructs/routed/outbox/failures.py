"""Describes what went wrong with an outbox. A database's own text can quote a row, so that is never shown."""

from routed.runtime.errors import error_code
from routed.runtime.failures import is_safe
from routed.runtime.logs import log


def reason_of(error: BaseException) -> str:
    return str(error).removesuffix(".") if is_safe(error) else error_code(error)


def log_failure(what: str, error: BaseException) -> str:
    """Return the reason that was logged."""
    reason = reason_of(error)
    log.error("%s: %s.", what, reason)
    return reason
