"""One source of one function, with the settings that follow from it."""

import json
import re
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic_core import to_jsonable_python

from routed.registry.manifest import RouteInfo
from routed.registry.sources import Batched, Blob, Schedule, Source
from routed.runtime.transports.schedule import tick

S = TypeVar("S", bound=Source)
DEFAULT_TIMEOUT, MAX_TIMEOUT = 30, 900
QUEUE_RETENTION_DAYS, DEAD_LETTER_RETENTION_DAYS = 4, 14
MAX_VISIBILITY = 12 * 3600
MAX_RECORD_AGE = 23 * 3600
"""Just under a stream's retention of 24 hours, so that a record nobody reached is set aside before it expires."""


@dataclass(frozen=True)
class Consumer:
    function: str
    source: Source
    """One of the declarations: they agree on all options."""
    routes: tuple[RouteInfo, ...]
    timeout: int | None
    """The function's, in seconds; None if it is known only on deployment."""

    @property
    def where(self) -> str:
        return self.routes[0].where

    @property
    def batch_size(self) -> int:
        return self.option("batch_size") or (10 if self.source.family == "queue" else 100)

    @property
    def window(self) -> int:
        return int(self.option("batch_window") or 0)

    @property
    def visibility(self) -> int:
        return min(6 * (self.timeout or MAX_TIMEOUT) + self.window, MAX_VISIBILITY)

    @property
    def max_attempts(self) -> int:
        return self.option("max_attempts") or 1

    @property
    def retries(self) -> int:
        """A stream needs one at least: with none, reporting a record would set aside all that follow it."""
        return max(self.max_attempts - 1, 1 if self.source.family == "stream" else 0)

    @property
    def fifo(self) -> bool:
        return bool(self.option("fifo"))

    def option(self, name: str) -> int | None:
        value: int | None = getattr(self.source, name, None)
        return value

    def declarations(self, kind: type[S]) -> list[tuple[S, RouteInfo]]:
        return [(route.source, route) for route in self.routes if isinstance(route.source, kind)]

    def route_for(self, key: str | None) -> RouteInfo | None:
        by_key = {route.key: route for route in self.routes}
        return by_key.get(key) or by_key.get(None)

    def ignores(self, key: str | None) -> bool:
        return isinstance(self.source, Batched) and key in self.source.ignore

    def subscribed_keys(self) -> list[str]:
        """Of a source with fixed keys."""
        return [key for key in self.source.fixed_keys if self.route_for(key) and not self.ignores(key)]

    def blob_filters(self) -> list[tuple[str, str, str]]:
        """(key, prefix, suffix) of each notification. S3 refuses two that overlap, so those become one wider one."""
        filters = []
        for key in self.subscribed_keys():
            merged: list[tuple[str, str]] = []
            for one in sorted(
                (blob.prefix, blob.suffix) for blob, route in self.declarations(Blob) if route.key in (key, None)
            ):
                while other := next((each for each in merged if overlap(each, one)), None):
                    merged.remove(other)
                    one = min(one[0], other[0], key=len), min(one[1], other[1], key=len)
                merged.append(one)
            filters += [(key, *each) for each in sorted(merged)]
        return filters


def overlap(one: tuple[str, str], other: tuple[str, str]) -> bool:
    """Whether an object key could match both (prefix, suffix) filters."""
    prefixes = one[0].startswith(other[0]) or other[0].startswith(one[0])
    return prefixes and (one[1].endswith(other[1]) or other[1].endswith(one[1]))


def schedule_input(key: str, schedule: Schedule) -> str:
    """The JSON that Scheduler sends. The user's text is escaped so that no AWS service takes it for a placeholder."""

    def inert(value: Any) -> str:
        text = json.dumps(to_jsonable_python(value), sort_keys=True)
        return re.sub(r"<|[$#{](?=\{)", lambda found: f"\\u{ord(found[0]):04x}", text)

    filled = {"id": "<aws.scheduler.execution-id>", "time": "<aws.scheduler.scheduled-time>"}
    fields = tick(key, schedule.detail, "", "").items()
    return (
        "{"
        + ",".join(f'"{name}":{json.dumps(filled[name]) if name in filled else inert(value)}' for name, value in fields)
        + "}"
    )
