"""Rows as DynamoDB items. Deployed tables hold these keys, so they must never change.

A row's key says how it is looked up:

- A named timer is found by its destination and name, so that a transaction can replace or cancel it without a read.
- The rows of a group share a partition, in their order, so that a sender can read the earlier ones consistently.
- Any other row has a partition of its own.

The sweep finds rows through an index. That is spread over some shards, and is in the order of destination and then of
the time at which a row is to be tried.
"""

import json
from hashlib import sha256
from typing import Any, NamedTuple

from routed.outbox.rows import Row

PARTITION_KEY, SORT_KEY = "pk", "sk"
INDEX, SHARD, INDEX_KEY = "due", "shard", "turn"
"""The index, and the attributes that are its partition key and its sort key."""
SHARDS = [str(number) for number in range(8)]
Item = dict[str, Any]


class IndexKey(NamedTuple):
    """An item's sort key in the index."""

    destination_hash: str
    try_at: int
    serial: int = 0

    @classmethod
    def of(cls, item: Item) -> "IndexKey":
        destination_hash, try_at, serial = item[INDEX_KEY]["S"].split("#")
        return cls(destination_hash, int(try_at), int(serial))

    @property
    def value(self) -> Item:
        return {"S": f"{self.destination_hash}#{self.try_at:018}#{self.serial:012}"}


def hash_of(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]


def key_of_timer(destination_hash: str, name: str) -> Item:
    return _key(f"name#{destination_hash}#{name}", "-")


def key_of(row: Row, *, is_claimed: bool) -> Item:
    """A named timer of a group is kept by its name until a sweep has claimed it. Then it moves into its group."""
    if row.name is not None and not (is_claimed and row.ordered_group is not None):
        return key_of_timer(hash_of(row.destination), row.name)
    if row.ordered_group is None:
        return _key(f"id#{row.id}", "-")
    place = f"{row.due_at:018}#{row.serial:012}#{row.id}"
    return _key(f"group#{hash_of(row.destination)}#{row.ordered_group}", place)


def key_in(item: Item) -> Item:
    return {name: item[name] for name in (PARTITION_KEY, SORT_KEY)}


def item_of(row: Row, try_at: int) -> Item:
    """The rows of a group share a shard, so that the sweep meets them in their order.

    The fields that no call looks at are one JSON text, because botocore spends most of its time on attributes.
    """
    fields = {name: value for name, value in row._asdict().items() if name not in ("id", "body")}
    shard = SHARDS[int(hash_of(row.ordered_group or row.id), 16) % len(SHARDS)]
    return {
        **key_of(row, is_claimed=False),
        SHARD: {"S": shard},
        INDEX_KEY: IndexKey(hash_of(row.destination), try_at, row.serial).value,
        "id": {"S": row.id},
        "fields": {"S": json.dumps(fields, separators=(",", ":"))},
        "body": {"B": row.body},
    }


def row_in(item: Item) -> Row:
    """Fields that a later version has added are left out."""
    fields = json.loads(item["fields"]["S"]) | {"id": item["id"]["S"], "body": item["body"]["B"]}
    return Row(*(fields[name] for name in Row._fields))


def _key(partition: str, sort: str) -> Item:
    return {PARTITION_KEY: {"S": partition}, SORT_KEY: {"S": sort}}
