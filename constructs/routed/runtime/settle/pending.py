"""A record between its validation and the report of its outcome."""

from routed.registry.delivery import Deferred
from routed.runtime.errors import FATAL
from routed.runtime.invocation import Lane
from routed.runtime.message import Message
from routed.runtime.record import Record
from routed.runtime.route.compiled import Routed
from routed.runtime.route.router import Router
from routed.runtime.settle.attempt import messages_in
from routed.runtime.settle.decisions import HAND_BACK_SECONDS

_NOT_HANDLED = Deferred("its batch did not handle it", after=HAND_BACK_SECONDS)


class Pending:
    error: BaseException | None = None
    """Its first error. A record that has none when it is reported has finished."""
    is_shared = False
    """Whether it shares that error with other records."""

    def __init__(self, router: Router, lane: Lane, record: Record) -> None:
        """Validate all the messages of a record. If one is invalid, the record has failed, and none of them runs."""
        self.record = record
        self.messages: list[Routed] = []
        try:
            self.messages = list(messages_in(router, lane, record))
        except FATAL:
            raise
        except BaseException as error:
            self.error = error
        self.message = lane.message
        """The message that the log names for it."""

    @property
    def can_run(self) -> bool:
        return self.error is None and bool(self.messages)

    @property
    def uses_shared_service(self) -> bool:
        return any(route.has_shared_service for route, _ in self.messages)

    @property
    def key(self) -> str | None:
        return self.message.key if self.message else None

    def all_messages(self) -> list[Message]:
        messages = [message for _, message in self.messages]
        return [self.message, *messages] if self.message else messages

    def fail(self, error: BaseException, *, is_shared: bool = False, at: Message | None = None) -> None:
        if self.error is None:
            self.error, self.is_shared, self.message = error, is_shared, at or self.message

    def defer(self) -> None:
        """Have it delivered again in a smaller batch, at no cost in attempts."""
        self.fail(_NOT_HANDLED, is_shared=True)
