"""What a handler takes to get many messages in one call."""

from collections.abc import Callable, Iterator, Sequence
from operator import length_hint
from typing import Any, TypeVar, overload

from routed.registry.delivery import Delivery

T_co = TypeVar("T_co", covariant=True)


class Batch(Sequence[T_co]):
    """The valid payloads for one route. Returning acknowledges all but those given to `fail`."""

    def __init__(self, payloads: Sequence[T_co], deliveries: Sequence[Delivery] = ()) -> None:
        self._payloads = payloads
        self.deliveries = deliveries
        """One for each payload."""
        self.failures: dict[int, BaseException] = {}
        """By index."""
        self._loops: list[Iterator[T_co]] = []
        self._reversed_loops: list[Iterator[T_co]] = []
        self._indexed = self._last_indexed = 0
        self._last_two: tuple[int, ...] = ()
        """The indexes that were read last, since a loop began."""

    def fail(self, index: int, error: BaseException | Callable[[], BaseException]) -> None:
        """Fail one item, as if a handler of its own had raised `error`."""
        error = error() if isinstance(error, type) else error
        if not isinstance(error, BaseException):
            raise TypeError("Batch.fail needs an exception, such as Reject(reason) or Retry()")
        if not (isinstance(index, int) and -len(self) <= index < len(self)):
            raise TypeError("Batch.fail needs the index of an item, as enumerate(batch) gives it")
        self.failures.setdefault(range(len(self))[index], error)

    @property
    def reached(self) -> range:
        """The items that the handler got to. If it left its loop after a failure, it cannot have handled the rest."""
        lowest = [*map(length_hint, self._reversed_loops), *self._end_of_a_fall()]
        first = max((each for each in lowest if each in self.failures), default=0)
        fell_through = self._last_two == (1, 0) and self._indexed == len(self)
        stops = [0 if fell_through else self._last_indexed, *(len(self) - length_hint(each) for each in self._loops)]
        furthest = max([self._indexed, *stops]) if self.failures else 0
        end = min([furthest or len(self), *(stop for stop in stops if stop - 1 in self.failures)])
        return range(first, max(end, min(self.failures, default=0) + 1))

    def _end_of_a_fall(self) -> tuple[int, ...]:
        """The last index that was read, if it may belong to a loop from the end."""
        before, last = (None, None, *self._last_two)[-2:]
        falls = last is not None and (before == last + 1 or (last == len(self) - 1 and before != last - 1))
        return self._last_two[-1:] * falls

    def __len__(self) -> int:
        return len(self._payloads)

    def __iter__(self) -> Iterator[T_co]:
        self._loops.append(loop := iter(self._payloads))
        self._last_indexed, self._last_two = 0, ()
        return loop

    def __reversed__(self) -> Iterator[T_co]:
        self._reversed_loops.append(loop := reversed(self._payloads))
        return loop

    @overload
    def __getitem__(self, index: int) -> T_co: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[T_co]: ...

    def __getitem__(self, index: Any) -> Any:
        read = range(len(self))[index]
        self._indexed = max(self._indexed, (read if isinstance(read, int) else max(read, default=-1)) + 1)
        self._last_indexed = read + 1 if isinstance(read, int) else 0
        if isinstance(read, int) and (read,) != self._last_two[-1:]:
            self._last_two = *self._last_two[-1:], read
        return self._payloads[index]

    def __repr__(self) -> str:
        return f"<Batch of {len(self)}>"
