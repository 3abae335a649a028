"""Where a message carries its key, and what is said of one that has no route."""

import re
from collections.abc import Collection
from typing import Any

from routed.registry.delivery import Reject
from routed.registry.errors import nearest, quoted
from routed.runtime.decoding import json_or_none

KEY = "event_type"
TRACE_FIELDS = ("traceparent", "tracestate")
RIDERS = (KEY, *TRACE_FIELDS)
"""Fields that ride in a body where the transport has no attributes."""


def key_in(value: Any) -> Any:
    return value.get(KEY) if isinstance(value, dict) else None


def peek(body: str | bytes) -> Any:
    return key_in(json_or_none(body))


def showable(key: Any) -> str | None:
    """The key, unless it looks like data that strayed into its place."""
    return key if isinstance(key, str) and len(key) <= 256 and not re.search(r"[@{}\n]", key) else None


def unroutable(key: Any, known: Collection[str]) -> Reject:
    if key is None:
        problem = f"missing key: there is no {KEY} attribute or field, and the source has no default_key."
    elif not isinstance(key, str):
        problem = f"invalid key: {KEY} is of type {type(key).__name__}, not a string.{nearest(key, known)}"
    else:
        name = f' "{key}"' if showable(key) else ""
        problem = f"unknown key{name}.{nearest(key, known)}"
    return Reject(f"{problem} Registered: {quoted(known)}.")
