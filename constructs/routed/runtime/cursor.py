"""Which message a thread or task holds, and how log lines learn of it."""

import logging
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from routed.runtime.invocation import Invocation

log = logging.getLogger("routed")


class Cursor:
    """Moved from record to record by plain assignment; all that is derived from it waits until something logs."""

    __slots__ = ("invocation", "key", "payload", "record", "unread")

    def __init__(self, invocation: "Invocation") -> None:
        self.invocation = invocation
        self.record: Any = None
        self.key: str | None = None
        self.payload: Any = None
        self.unread: str | bytes | None = None
        """A body whose key nobody has needed yet."""

    def message_id(self) -> str | None:
        record = self.record
        return None if record is None else self.invocation.identify(record)

    def message_key(self) -> str | None:
        from routed.runtime.keys import peek, showable

        return showable(peek(self.unread) if self.key is None and self.unread else self.key)


class _Latest:
    """For threads that a handler starts itself, which inherit no context.

    Not an attribute of Cursor: assigning to a class voids the interpreter's caches for all its instances.
    """

    cursor: Cursor | None = None


latest = _Latest()
current: ContextVar[Cursor | None] = ContextVar("routed_cursor", default=None)


def active() -> Cursor:
    cursor = current.get() or latest.cursor
    if cursor is None:
        raise LookupError("no invocation is under way")
    return cursor


def _add_context(record: logging.LogRecord) -> bool:
    cursor = current.get() or latest.cursor
    if cursor is not None:
        fields = vars(record)
        fields.setdefault("request_id", cursor.invocation.request_id)
        fields.setdefault("source", cursor.invocation.source.name)
        fields.setdefault("key", None if cursor.record is None else cursor.message_key())
        fields.setdefault("message_id", cursor.message_id())
    return True


def install_log_context() -> None:
    """A filter on the root's handlers, because a record factory would make `extra={"key": ...}` raise."""
    for handler in logging.root.handlers:
        if _add_context not in handler.filters:
            handler.addFilter(_add_context)


log.addFilter(_add_context)
