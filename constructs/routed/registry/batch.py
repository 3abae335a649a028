"""The parameter type of a handler that takes many messages in one call."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, wraps
from types import TracebackType
from typing import Any, TypeVar, cast, overload

from routed.registry.delivery import Delivery

T_co = TypeVar("T_co", covariant=True)
F = TypeVar("F", bound=Callable[..., None])


class ItemMarks:
    """The marks on one object of a batch.

    Equal numbers or strings can be one object at several indexes. A mark cannot say which of them it means, so they are
    settled only if they all got the same mark.
    """

    def __init__(self, indexes: list[int]) -> None:
        self.indexes = indexes
        self.errors: list[BaseException] = []
        self.done_count = 0
        self.has_unfinished_block = False

    @property
    def have_all_failed(self) -> bool:
        return len(self.errors) >= len(self.indexes)

    @property
    def are_all_done(self) -> bool:
        return not self.errors and self.done_count >= len(self.indexes)

    @property
    def has_succeeded(self) -> bool:
        return not self.errors and not self.has_unfinished_block


current_item: ContextVar[ItemMarks | None] = ContextVar("routed_item", default=None)
"""The item whose `handling` block is running. What is published there is not sent if that item fails."""


def _needing_an_item(done: F) -> F:
    """Python's own error for a missing argument would not name the fix."""

    @wraps(done)
    def checked(batch: object, *items: object) -> None:
        if not items:
            raise TypeError("Batch.done needs an item. Write batch.done_many(items), or batch.done_many(batch) for all")
        done(batch, *items)

    return cast(F, checked)


class Batch(Sequence[T_co]):
    """The valid payloads for one route.

    A handler that marks no item acknowledges all of them by returning. Once it has marked any item, with `done`,
    `done_many`, `fail` or `handling`, the unmarked ones are delivered again.
    """

    def __init__(self, payloads: Sequence[T_co], deliveries: Sequence[Delivery] = ()) -> None:
        self._payloads = payloads
        self.deliveries = deliveries
        """The delivery of each payload, in the same order."""
        self.first_error: BaseException | None = None
        """The error of the item that failed first."""
        self.has_done_marks = False
        self._has_marks = False
        self._marks: dict[int, ItemMarks] = {}
        """The marks of each object that has any, by its identity."""

    def fail(self, item: T_co, error: BaseException | type[BaseException]) -> None:  # type: ignore[misc]
        """Mark an item as failed, as if a handler of its own had raised `error`. No other mark can undo this."""
        if isinstance(error, type):
            error = error()
        if not isinstance(error, BaseException):
            raise TypeError("Batch.fail needs an exception, such as Reject(reason) or Retry()")
        if error.__traceback__ is None:  # It was never raised, so this call is the place that its cause names.
            caller = sys._getframe(1)
            error.__traceback__ = TracebackType(None, caller, caller.f_lasti, caller.f_lineno)
        self._start_marking(item).errors.append(error)
        if self.first_error is None:
            self.first_error = error

    @_needing_an_item
    def done(self, item: T_co, /, *more: T_co) -> None:  # type: ignore[misc]
        """Mark one or more items as handled. For a list that may be empty, use `done_many`."""
        for each in (item, *more):
            self._start_marking(each).has_unfinished_block = False
        self.done_many((item, *more))

    def done_many(self, items: Iterable[T_co]) -> None:
        """Mark items as handled, except those that failed or whose `handling` block was cancelled.

        This counts as marking even if there are no items. All unmarked items are then delivered again.
        """
        self._has_marks = True
        for item in items:
            marks = self._start_marking(item)
            if not marks.has_unfinished_block:
                marks.done_count += 1
                self.has_done_marks = True

    @contextmanager
    def handling(self, item: T_co) -> Iterator[None]:  # type: ignore[misc]
        """Mark an item as done if the block ends, or as failed if the block raises. The exception goes no further.

        Entering the block counts as marking. So if it is cancelled, the item is delivered again.
        """
        marks = self._start_marking(item)
        marks.has_unfinished_block = True
        token = current_item.set(marks)
        try:
            yield
        except Exception as error:
            self.fail(item, error)
        else:
            self.done(item)
        finally:
            current_item.reset(token)

    @property
    def failures(self) -> dict[int, BaseException]:
        """The error of each failed item, by its index."""
        if self.first_error is None:
            return {}
        failed = [marks for marks in list(self._marks.values()) if marks.have_all_failed]
        return {index: error for marks in failed for index, error in zip(marks.indexes, marks.errors, strict=False)}

    def unmarked(self) -> list[int]:
        """Return the indexes of the items that must be delivered again although they have not failed."""
        if not self._has_marks:
            return []
        clear = {key for key, marks in list(self._marks.items()) if marks.have_all_failed or marks.are_all_done}
        return [index for index, item in enumerate(self._payloads) if id(item) not in clear]

    def index_in_block(self) -> int | None:
        """Return the index of the item whose `handling` block is running, unless that object has several."""
        marks = current_item.get()
        if marks is None or len(marks.indexes) > 1:
            return None
        [index] = marks.indexes
        return index if index < len(self) and self._marks.get(id(self[index])) is marks else None

    def without_marks(self) -> "Batch[T_co]":
        return Batch(self._payloads, self.deliveries) if self._has_marks else self

    @cached_property
    def _indexes(self) -> dict[int, list[int]]:
        """The indexes of each object in the batch, by its identity."""
        indexes: dict[int, list[int]] = {}
        for index, item in enumerate(self._payloads):
            indexes.setdefault(id(item), []).append(index)
        return indexes

    def _start_marking(self, item: object) -> ItemMarks:
        if id(item) in self._indexes:
            self._has_marks = True
            return self._marks.setdefault(id(item), ItemMarks(self._indexes[id(item)]))
        if isinstance(item, int):
            raise TypeError("a Batch marks an item, not an index. Write batch.fail(item, error) or batch.done(item)")
        raise TypeError("a Batch marks only the objects that it holds. Pass the item itself, or a list to done_many")

    def __len__(self) -> int:
        return len(self._payloads)

    def __iter__(self) -> Iterator[T_co]:
        return iter(self._payloads)

    @overload
    def __getitem__(self, index: int) -> T_co: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[T_co]: ...

    def __getitem__(self, index: Any) -> Any:
        return self._payloads[index]

    def __repr__(self) -> str:
        return f"<Batch of {len(self)}>"
