"""A payload as dicts, lists and leaves, with nothing hidden."""

from collections import deque
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import BaseModel


def plain(value: Any, above: frozenset[int] = frozenset()) -> Any:
    """Pydantic's own dump would not do: it writes every secret as the same asterisks, and drops excluded fields."""
    if isinstance(value, str | int | float):
        return value
    if id(value) in above:  # A cycle that a handler made.
        return None
    above |= {id(value)}
    if isinstance(value, BaseModel):
        value = vars(value) | (value.model_extra or {})
    elif is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    elif hasattr(type(value), "get_secret_value"):
        value = value.get_secret_value()
    if isinstance(value, Mapping):
        return {name: plain(item, above) for name, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted((plain(item, above) for item in value), key=repr)
    return [plain(item, above) for item in value] if isinstance(value, list | tuple | deque) else value
