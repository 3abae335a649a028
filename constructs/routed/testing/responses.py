"""How Lambda reads a function's answer to a batch."""

from collections.abc import Collection
from typing import Any


def reported(response: Any, ids: Collection[str]) -> set[str] | None:
    """The ids that failed, or None if the answer fails the whole batch."""
    failures = response.get("batchItemFailures") if isinstance(response, dict) else None
    if not failures:
        return set()
    if not isinstance(failures, list) or not all(isinstance(each, dict) for each in failures):
        return None
    named = [each.get("itemIdentifier") for each in failures]
    return set(named) if all(isinstance(each, str) and each in ids for each in named) else None
