"""The messages that one run of a handler has published, and that are not sent yet."""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from routed.registry.batch import ItemMarks, current_item
from routed.runtime.invocation import Lane
from routed.runtime.provider import Outgoing
from routed.runtime.scope import SharedScope

T = TypeVar("T")
serials = count(1)
"""Numbers the messages of this process in the order in which they were published."""


class JoinedTransaction(Protocol):
    """The outbox's part in a handler's own transaction."""

    written: list[Any]
    """The rows that may have been committed, whatever happened to the handler afterwards."""
    receipt: Any
    """With this, the outbox can find out later whether the transaction was committed. It may be None."""

    def write(self, changes: Sequence[Any]) -> None: ...

    def end(self) -> None:
        """The handler has returned, and its other services have ended. The outbox's own service is about to."""

    def leave(self) -> None:
        """This is the last call, whether or not the handler has failed."""


class Entry(NamedTuple, Generic[T]):
    serial: int
    value: T
    item: ItemMarks | None
    """The item of a `Batch` in whose `handling` block it was published."""


class Parcel:
    """Middleware gets a parcel too, around the handler's. Either is discarded if its own code raises."""

    def __init__(self, lane: Lane, key: str | None, shared_scope: SharedScope | None) -> None:
        self.lane = lane
        self.records = lane.records
        """The records that fail if it cannot be sent."""
        self.key = key
        self.shared_scope = shared_scope
        """The shared services that must commit before it may leave."""
        self.is_open = True
        self.messages: list[Entry[Outgoing]] = []
        """The messages with `when="success"`."""
        self.changes: list[Entry[Any]] = []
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
        self.messages += _entries(messages)

    def add_changes(self, changes: Sequence[Any]) -> None:
        if self.transaction is not None and self.is_in_transaction:
            self.transaction.write(changes)
        else:
            self.changes += _entries(changes)

    def discard(self) -> None:
        """Only the rows in `written` stay. The handler may have committed those itself before it failed."""
        self.messages, self.changes = [], []
        if self.transaction:
            self.transaction.receipt = None

    def discard_for_failed_items(self) -> None:
        self.messages = [entry for entry in self.messages if entry.item is None or entry.item.has_succeeded]
        self.changes = [entry for entry in self.changes if entry.item is None or entry.item.has_succeeded]


def _entries(values: Iterable[T]) -> list[Entry[T]]:
    return [Entry(next(serials), value, current_item.get()) for value in values]
