"""The messages that one run of a handler has published with "success" or "commit", and that are not sent yet."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from itertools import count
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from routed.registry.batch import ItemMarks, current_item
from routed.registry.errors import PublishError
from routed.runtime.ledger import Entry
from routed.runtime.provider import Claim, Outgoing

T = TypeVar("T")
serials = count(1)
"""Numbers the messages of this process in the order in which they were published."""


class NotSent(PublishError):
    """Why a parcel has not left. Its text holds no payload value."""

    safe = True

    def __init__(self, text: str, *, is_shared: bool = False) -> None:
        super().__init__(text)
        self.is_shared = is_shared
        """Whether another parcel may be the cause."""


class JoinedTransaction(Protocol):
    """The outbox's part in a handler's own transaction."""

    written: list[Any]
    """The rows that may have been committed, whatever happened to the handler afterwards."""
    receipt: Any
    """With this, the outbox can find out later whether the transaction was committed. It may be None."""

    def write(self, changes: Sequence[Any]) -> None: ...

    def look_up(self, claim: Claim) -> None:
        """Before the handler runs: if a transaction has committed this key, mark it as handled and set its result."""

    def end(self, claim: Claim | None) -> None:
        """The handler has returned, and its other services have ended. The outbox's own service is about to.

        If a claim is given and the transaction holds any write, its key becomes a part of the transaction.
        """

    def leave(self) -> None:
        """This is the last call, whether or not the handler has failed."""


class Published(NamedTuple, Generic[T]):
    serial: int
    value: T
    item: ItemMarks | None
    """The item of a `Batch` in whose `handling` block it was published."""


class Parcel:
    """A gate of its records. The handler and the middleware each have one. It is discarded if its owner raises."""

    def __init__(self, entries: Sequence[Entry], key: str | None) -> None:
        self.entries = entries
        self.key = key
        self.is_open = True
        self.messages: list[Published[Outgoing]] = []
        """The messages with `when="success"`."""
        self.changes: list[Published[Any]] = []
        """Changes to the outbox that need a transaction of their own, because the handler has none."""
        self.transaction: JoinedTransaction | None = None
        self.is_in_transaction = False

    @property
    def written(self) -> list[Any]:
        return self.transaction.written if self.transaction else []

    @property
    def receipt(self) -> Any:
        return self.transaction.receipt if self.transaction else None

    @property
    def is_empty(self) -> bool:
        return not (self.size or self.receipt)

    @property
    def size(self) -> int:
        return len(self.messages) + len(self.changes) + len(self.written)

    def add_messages(self, messages: Iterable[Outgoing]) -> None:
        self.messages += _numbered(messages)

    def add_changes(self, changes: Sequence[Any]) -> None:
        if self.transaction is not None and self.is_in_transaction:
            self.transaction.write(changes)
        else:
            self.changes += _numbered(changes)

    def discard(self) -> None:
        """Only the rows in `written` stay. The handler may have committed those itself before it failed."""
        self.messages, self.changes = [], []
        if self.transaction:
            self.transaction.receipt = None

    def discard_for_items(self, is_unwanted: Callable[[ItemMarks], bool]) -> None:
        """Discard what was published in the `handling` blocks of some items of a `Batch`."""
        self.messages = [each for each in self.messages if each.item is None or not is_unwanted(each.item)]
        self.changes = [each for each in self.changes if each.item is None or not is_unwanted(each.item)]


current_parcel: ContextVar[Parcel | None] = ContextVar("routed_parcel", default=None)


def _numbered(values: Iterable[T]) -> list[Published[T]]:
    return [Published(next(serials), value, current_item.get()) for value in values]
