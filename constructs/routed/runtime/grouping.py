"""Splits items into groups, or into batches that fit a limit."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


G = TypeVar("G", bound=Hashable)


def grouped(items: Iterable[T], group_of: Callable[[T], G]) -> dict[G, list[T]]:
    """Return the items by their group. The groups, and the items of each group, keep their order."""
    groups: dict[G, list[T]] = {}
    for item in items:
        groups.setdefault(group_of(item), []).append(item)
    return groups


def batches(items: Iterable[T], max_count: int, max_bytes: int, size_of: Callable[[T], int]) -> Iterator[list[T]]:
    batch: list[T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if batch and (len(batch) == max_count or total + size > max_bytes):
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch
