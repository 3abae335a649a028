"""Objects in S3 buckets."""

import re
from collections.abc import Hashable, Iterator, Sequence
from datetime import datetime
from itertools import product

from pydantic import BaseModel, ConfigDict

from routed.registry.options import NAME, Rule, text
from routed.registry.source import Buffered, declaration

_ENCODED = re.compile("%[0-9A-Fa-f]{2}")
Routes = Sequence[tuple["Blob", str | None]]


class BlobEvent(BaseModel):
    """What S3 tells about an object. A removal has no size or ETag."""

    model_config = ConfigDict(frozen=True, defer_build=True)
    __routed_kind__ = __name__, "blob"

    bucket: str
    key: str
    size: int | None = None
    etag: str | None = None
    version_id: str | None = None
    sequencer: str | None = None
    time: datetime | None = None


@declaration
class Blob(Buffered):
    """Objects created in or removed from an S3 bucket. The longest matching prefix wins."""

    kind = "blob"
    selectors = ("prefix", "suffix")
    fixed_keys = ("created", "removed")
    how_to_send = "Put an object in the bucket"
    bucket: str
    prefix: str = ""
    suffix: str = ""

    @property
    def name(self) -> str:
        return self.bucket

    def slot(self, key: str | None) -> Hashable:
        return self.prefix, self.suffix, key

    def covers(self, before: "Blob") -> bool:
        return before.prefix.startswith(self.prefix) and before.suffix.endswith(self.suffix)

    def matches(self, object_key: str) -> bool:
        return object_key.startswith(self.prefix) and object_key.endswith(self.suffix)

    def rules(self) -> dict[str, Rule]:
        return super().rules() | {"bucket": NAME, "prefix": text(0, 1024), "suffix": text(0, 1024)}

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if "*" in self.prefix + self.suffix:
            yield f'S3 takes * in "{self.prefix}", "{self.suffix}" literally. Give a plain prefix and suffix.'
        for text_given in (each for each in (self.prefix, self.suffix) if _ENCODED.search(each)):
            from urllib.parse import unquote

            yield (
                f'"{text_given}" is percent-encoded, and would be encoded again. Write "{unquote(text_given)}". '
                "If the objects' keys really hold a %, leave that part out."
            )

    def rivalry(self, own: Routes, other: Routes) -> str | None:
        for mine, theirs in product(notifications(own), notifications(other)):
            if mine[0] == theirs[0] and overlap(mine[1:], theirs[1:]):
                return (
                    f'"{mine[1]}*{mine[2]}" overlaps "{theirs[1]}*{theirs[2]}", which S3 refuses. '
                    "Separate the prefixes, or handle both in one function."
                )
        return None

    def selector(self) -> str:
        return f"{self.prefix}*{self.suffix}" if self.prefix or self.suffix else ""


def notifications(routes: Routes) -> list[tuple[str, str, str]]:
    """The (key, prefix, suffix) of each. S3 refuses two that overlap, so those become one wider one."""
    filters = []
    for key in Blob.fixed_keys:
        merged: list[tuple[str, str]] = []
        wanted = (blob for blob, routed in routes if routed in (key, None) and key not in blob.ignore)
        for one in sorted((blob.prefix, blob.suffix) for blob in wanted):
            while other := next((each for each in merged if overlap(each, one)), None):
                merged.remove(other)
                one = min(one[0], other[0], key=len), min(one[1], other[1], key=len)
            merged.append(one)
        filters += [(key, *each) for each in sorted(merged)]
    return filters


def is_notified(filters: list[tuple[str, str, str]], key: str, object_key: str) -> bool:
    return any(each == key and Blob("", *parts).matches(object_key) for each, *parts in filters)


def overlap(one: tuple[str, str], other: tuple[str, str]) -> bool:
    """Whether an object key could match both (prefix, suffix) filters."""
    prefixes = one[0].startswith(other[0]) or other[0].startswith(one[0])
    return prefixes and (one[1].endswith(other[1]) or other[1].endswith(one[1]))
