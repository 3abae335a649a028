"""Dead letters in a failure bucket: the records of a shard, one or more to an object."""

import json
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property

from routed.dead_letters.model import DeadLetter
from routed.dead_letters.reading import from_failure_object
from routed.registry.layout import Layout
from routed.runtime.aws.failure_objects import failure_object
from routed.runtime.aws.wiring import NOTES_PREFIX, CallAws
from routed.runtime.shard_wire import ShardWire

_SAVE_SECONDS = 2
FETCHES_AT_ONCE = 16


@dataclass(eq=False)
class _Object:
    name: str
    data: bytes
    letters: dict[int, DeadLetter]
    """The dead letters that have not been removed, by their `id()`."""
    changes: dict[int, dict[str, str | None]] = field(default_factory=dict)
    """The new reason and cause of the dead letters that have failed again."""


class BucketStore:
    unreached, is_incomplete = 0, False

    def __init__(self, call: CallAws, bucket: str, wire: type[ShardWire], layout: Layout) -> None:
        self._call, self._bucket, self._wire, self._layout = call, bucket, wire, layout
        self._changed: set[_Object] = set()
        self._saved_at = time.monotonic()

    def count(self) -> int:
        return len(self._objects)

    def scan(self, expect: Callable[[int], None]) -> Generator[list[DeadLetter], None, None]:
        names = self._names()
        expect(len(names))
        with ThreadPoolExecutor(FETCHES_AT_ONCE) as pool:
            for start in range(0, len(names), FETCHES_AT_ONCE):
                for stored in pool.map(self._fetch, names[start : start + FETCHES_AT_ONCE]):
                    expect(len(stored.letters) - 1)  # Each object was counted as one dead letter above.
                    yield list(stored.letters.values())

    def read(self, size: int, seconds_each: float | None = None) -> Generator[list[DeadLetter], None, None]:
        letters = [stored.letters[identity] for identity, stored in self._objects.items()]
        letters.sort(key=lambda letter: letter.original.order if letter.original else (0, "", 0))
        try:
            for start in range(0, len(letters), size):
                yield letters[start : start + size]
        finally:
            self._save_changes()

    def remove(self, letters: list[DeadLetter]) -> int:
        for letter in letters:
            stored = self._objects.pop(id(letter))
            del stored.letters[id(letter)]
            self._changed.add(stored)
        if any(not stored.letters for stored in self._changed) or time.monotonic() > self._saved_at + _SAVE_SECONDS:
            self._save_changes()
        return len(letters)

    def set_reason(self, letter: DeadLetter, reason: str, cause: str | None) -> None:
        stored = self._objects[id(letter)]
        stored.changes[id(letter)] = {"reason": reason, "cause": cause, "key": letter.key}
        self._changed.add(stored)

    def _save_changes(self) -> None:
        """Rewrite each changed object with the records that are left, or delete it if none are."""
        while self._changed:
            stored = self._changed.pop()
            if not (left := list(stored.letters.values())):
                self._call("s3", "delete_object", None, Bucket=self._bucket, Key=stored.name)
                continue
            _, rebuilt = failure_object([letter.original for letter in left], {}, "")
            body = json.loads(stored.data)
            body |= {name: rebuilt[name] for name in ("payload", left[0].original.batch_info_field)}
            if len(left) == 1 and id(left[0]) in stored.changes:  # An object has one reason for all its records.
                body["routed"] = body.get("routed", {}) | stored.changes[id(left[0])]
            self._call("s3", "put_object", None, Bucket=self._bucket, Key=stored.name, Body=json.dumps(body).encode())
        self._saved_at = time.monotonic()

    @cached_property
    def _objects(self) -> dict[int, _Object]:
        """Maps the `id()` of each dead letter to the object that holds it."""
        with ThreadPoolExecutor(FETCHES_AT_ONCE) as pool:
            objects = pool.map(self._fetch, self._names())
            return {identity: stored for stored in objects for identity in stored.letters}

    def _names(self) -> list[str]:
        return [name for name in object_names(self._call, self._bucket) if not name.startswith(NOTES_PREFIX)]

    def _fetch(self, name: str) -> _Object:
        data = self._call("s3", "get_object", None, Bucket=self._bucket, Key=name)["Body"].read()
        letters = from_failure_object(name, data, self._wire, self._layout)
        return _Object(name, data, {id(letter): letter for letter in letters})


def object_names(call: CallAws, bucket: str, **params: str) -> Iterator[str]:
    while True:
        page = call("s3", "list_objects_v2", None, Bucket=bucket, **params)
        yield from (summary["Key"] for summary in page.get("Contents", ()))
        if not page.get("IsTruncated"):
            return
        params["ContinuationToken"] = page["NextContinuationToken"]
