"""What a handler can learn about a message, and the exceptions with which it can answer."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, ClassVar

from pydantic import ValidationError

from routed.registry.errors import RoutedError

_DEFAULT_RETRY_REASON = "the handler asked for a retry"


@dataclass(eq=False)
class Delivery:
    """One message on its way to one route."""

    id: str
    key: str | None
    source: str
    attempt: int
    """The receive count on queue-backed sources. It is always 1 on other sources, where AWS does not tell."""
    attributes: Mapping[str, str | bytes]

    def __post_init__(self) -> None:
        # These are not fields, so that `repr` and `asdict` never show the payload.
        self.stable_id: str = self.id
        """The id that a publisher gave the message, or else `id`. An outbox's repeat and a redrive keep the former."""
        self.group: str | None = None
        """The message group or partition key."""
        self.sent_at: datetime | None = None
        self.flow: str = ""
        """The id that this message shares with all that led to it and all that follows from it."""
        self.envelope: Any = None
        """What SNS or EventBridge put around the message. Otherwise, with `payload_from`, the whole body."""
        self.raw: Any = None
        """The record in the form in which Lambda delivers it."""

    def __eq__(self, other: object) -> bool:
        names = self.__dataclass_fields__
        return isinstance(other, Delivery) and all(getattr(self, name) == getattr(other, name) for name in names)


class View:
    """One kind's own view of a record, such as an HTTP request. Handlers and factories take it like a Delivery."""

    kind: ClassVar[str]

    def __init__(self, raw: Any) -> None:
        self.raw = raw


class Reject(RoutedError):
    """Dead-letter this message now, because another attempt would fail too."""

    safe = False
    """Whether the runtime wrote the reason. Such a reason holds no payload value, and needs no masking."""
    validation_error: ValidationError | None = None
    """The error that caused it, if the payload did not fit its model."""

    def __init__(self, reason: str = "rejected by the handler") -> None:
        super().__init__(reason)
        self.reason = str(reason)


def rejection(reason: str, validation_error: ValidationError | None = None) -> Reject:
    """Return a Reject whose reason the runtime wrote."""
    error = Reject(reason)
    error.safe = True
    error.validation_error = validation_error
    return error


class Retry(RoutedError):
    """Deliver this message again. `after` takes the place of the usual back-off."""

    def __init__(
        self, reason: str | float | timedelta = _DEFAULT_RETRY_REASON, *, after: float | timedelta | None = None
    ):
        if isinstance(reason, int | float | timedelta):  # Retry(600) means Retry(after=600).
            after = reason
            reason = _DEFAULT_RETRY_REASON
        super().__init__(reason)
        self.safe = reason is _DEFAULT_RETRY_REASON and type(self) is Retry
        seconds = after.total_seconds() if isinstance(after, timedelta) else after
        if seconds is not None and not seconds >= 0:
            raise ValueError(f"Retry(after={after!r}) needs seconds or a timedelta, zero or more")
        self.after = seconds


class Deferred(Retry):
    """The runtime put the message off without handling it. This does not count as an attempt."""
