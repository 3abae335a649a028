"""Splits entries at the count and size limits of AWS's batch calls."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

T = TypeVar("T")
SQS_ENTRIES, SQS_BYTES, SQS_ATTRIBUTES = 10, 1024 * 1024, 10


def batches(
    items: Iterable[T], count: int, size: int = 0, size_of: Callable[[T], int] = lambda _: 0
) -> Iterator[list[T]]:
    batch: list[T] = []
    total = 0
    for item in items:
        weight = size_of(item)
        if batch and (len(batch) == count or total + weight > size):
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += weight
    if batch:
        yield batch


def entry_size(entry: Mapping[str, Any], body_field: str = "MessageBody") -> int:
    """As SQS and SNS count it: the body, and each attribute's name, type and value."""
    body, attributes = entry[body_field], entry["MessageAttributes"]
    parts = [body, *attributes, *(value for attribute in attributes.values() for value in attribute.values())]
    return sum(len(part.encode(errors="replace") if isinstance(part, str) else part) for part in parts)
