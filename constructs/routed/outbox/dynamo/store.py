"""Sends and deletes the rows of the stack's DynamoDB table.

DynamoDB has no locks. So a sweep claims a row by moving the time at which it is tried, on the condition that nobody
else has. That also confirms, on the table, what the index said. If the sweep's process ends, the row falls due again.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from heapq import nsmallest
from itertools import chain, islice
from typing import Any, cast

from routed.outbox.dynamo.commit import LEASE, commit
from routed.outbox.dynamo.items import INDEX_KEY, SHARDS, IndexKey, Item, hash_of, key_in, key_of, key_of_timer, row_in
from routed.outbox.dynamo.table import ROWS_PER_TRANSACTION, Table, cancellation_codes, holds
from routed.outbox.dynamo.transaction import Transaction
from routed.outbox.rows import Change, Row, microseconds
from routed.outbox.store import EXTRA_ROWS_OF_A_GROUP, Receipt, Selection, SendRows
from routed.runtime.aws.client import AwsProvider
from routed.runtime.grouping import grouped
from routed.runtime.invocation import Invocation

_LAST_TIME, _LAST_SERIAL = 10**18 - 1, 10**12 - 1


class DynamoStore:
    """See `Store`."""

    is_prepared = True

    def __init__(self, invocation: Invocation) -> None:
        self._provider = cast(AwsProvider, invocation.provider)
        self._leased_until: dict[str, int] = {}
        """Until when each row that it has written is left to this invocation."""

    def prepare(self) -> None:
        """The construct has created the table."""

    def join(self, service: Any, on_loop: bool) -> "_Joined":
        return _Joined(self, service)

    def commit(self, changes: Sequence[Change], transaction: Transaction | None = None) -> None:
        actions = transaction.actions if transaction else []
        now = self._now()
        commit(self._table, actions, changes, now)
        self._leased_until |= {change.id: now + LEASE for change in changes if isinstance(change, Row)}
        self._provider.aws.note_committed(actions)

    def relay(self, rows: Sequence[Row], receipts: Sequence[Receipt], send: SendRows) -> Iterator[tuple[Receipt, bool]]:
        """The call that wrote these rows has succeeded, so there are no receipts."""
        now = self._now()
        self._send([row for row in rows if now < self._leased_until.pop(row.id)], send)
        yield from ()

    def sweep(self, destination: str, now: int, send: SendRows) -> Iterator[None]:
        first, last = IndexKey(hash_of(destination), 0), IndexKey(hash_of(destination), now, _LAST_SERIAL)
        readers = [
            self._table.in_index(shard, first, last, ROWS_PER_TRANSACTION)
            for shard, index_key in self._first_keys
            if first <= index_key <= last
        ]
        while readers:
            vars(self).pop("_first_keys", None)
            claimed = self._table.for_each(self._claim_next_page, readers)
            self._send([row for rows in claimed for row in rows or ()], send)
            readers = [reader for reader, rows in zip(readers, claimed, strict=True) if rows is not None]
            yield

    def earliest(self) -> int | None:
        return min((index_key.try_at for _, index_key in self._first_keys), default=None)

    def find(self, selection: Selection, limit: int) -> list[Row]:
        ranges = [
            (shard, index_key.destination_hash)
            for shard, index_key in self._first_keys
            if selection.destination is None or index_key.destination_hash == hash_of(selection.destination)
        ]
        if selection.name is not None:
            keys = [key_of_timer(destination, selection.name) for destination in {name for _, name in ranges}]
            found = [[row_in(item) for item in self._table.in_partition(key, 1)] for key in keys]
        else:
            found = self._table.for_each(
                lambda place: self._first_rows(place[0], place[1], selection.id, limit), ranges
            )
        selected = (row for rows in found for row in rows if selection.id in (None, row.id))
        return nsmallest(limit, selected, key=lambda row: row.place)

    def remove(self, row: Row) -> Row | None:
        """A named timer of a group is at one of two keys."""
        item = self._table.delete_if(key_of(row, is_claimed=False), row.id)
        item = item or self._table.delete_if(key_of(row, is_claimed=True), row.id)
        return row_in(item) if item else None

    @cached_property
    def _table(self) -> Table:
        return Table(self._provider)

    @cached_property
    def _first_keys(self) -> list[tuple[str, IndexKey]]:
        """The first index key of each destination in each shard. Its cost does not depend on the number of rows."""
        found = self._table.for_each(lambda shard: list(self._first_keys_in(shard)), SHARDS)
        return [(shard, index_key) for shard, keys in zip(SHARDS, found, strict=True) for index_key in keys]

    def _first_keys_in(self, shard: str) -> Iterator[IndexKey]:
        after, end = IndexKey("0" * 16, 0), IndexKey("f" * 16, _LAST_TIME, _LAST_SERIAL)
        while page := next(self._table.in_index(shard, after, end, 1), None):
            index_key = IndexKey.of(page[0])
            yield index_key
            after = IndexKey(index_key.destination_hash, _LAST_TIME, _LAST_SERIAL)

    def _first_rows(self, shard: str, destination_hash: str, row_id: str | None, limit: int) -> list[Row]:
        first, last = IndexKey(destination_hash, 0), IndexKey(destination_hash, _LAST_TIME, _LAST_SERIAL)
        items = chain.from_iterable(self._table.in_index(shard, first, last, limit if row_id is None else 5000))
        rows = (row_in(item)._replace(body=b"") for item in items if row_id in (None, item["id"]["S"]))
        return list(islice(rows, limit))

    def _claim_next_page(self, reader: Iterator[list[Item]]) -> list[Row] | None:
        """Return the rows that are now this sweep's to send, or None if it has no more to do in this shard."""
        if (items := next(reader, None)) is None:
            return None
        try_at = self._now() + LEASE
        try:
            claimed = self._table.transact_for_each(items, lambda item: self._claim(item, try_at))
        except Exception as error:
            if "TransactionConflict" in cancellation_codes(error):  # Another sweep is here. Going on could overtake it.
                return None
            raise
        return [row_in(item) for item in claimed]

    def _claim(self, item: Item, try_at: int) -> list[Item]:
        row, place = row_in(item), {"TableName": self._table.name, "Key": key_in(item)}
        new_key, index_key = key_of(row, is_claimed=True), IndexKey.of(item)._replace(try_at=try_at).value
        if new_key != key_in(item):
            moved = item | new_key | {INDEX_KEY: index_key}
            return [{"Delete": place | holds(row.id)}, {"Put": {"TableName": self._table.name, "Item": moved}}]
        update = {
            "UpdateExpression": "SET #index_key = :new",
            "ConditionExpression": "id = :id AND #index_key = :old",
            "ExpressionAttributeNames": {"#index_key": INDEX_KEY},
            "ExpressionAttributeValues": {":id": item["id"], ":old": item[INDEX_KEY], ":new": index_key},
        }
        return [{"Update": place | update}]

    def _send(self, rows: list[Row], send: SendRows) -> None:
        """Of a group, send the first rows that the table holds, whoever wrote them. So none is overtaken."""
        ordered = [row for row in rows if row.ordered_group is not None]
        groups = list(grouped(ordered, lambda row: (row.destination, row.ordered_group)).values())
        first_rows = chain.from_iterable(self._table.for_each(self._first_rows_of_group, groups))
        sent = send([*(row for row in rows if row.ordered_group is None), *first_rows])
        # A name's key may hold a new timer by now, so those deletes have a condition.
        is_by_name = grouped(sent, lambda row: row.name is not None and row.ordered_group is None)
        self._table.delete_all([key_of(row, is_claimed=True) for row in is_by_name.get(False, ())])
        self._table.delete_all_if([(key_of(row, is_claimed=True), row.id) for row in is_by_name.get(True, ())])

    def _first_rows_of_group(self, own: list[Row]) -> list[Row]:
        last = key_of(max(own, key=lambda row: row.place), is_claimed=True)
        return [row_in(item) for item in self._table.in_partition(last, len(own) + EXTRA_ROWS_OF_A_GROUP)]

    def _now(self) -> int:
        return microseconds(self._provider.now())


class _Joined:
    """See `JoinedTransaction`. Changes wait here until the handler's `Transaction` commits."""

    receipt = None

    def __init__(self, store: DynamoStore, transaction: Transaction) -> None:
        self._store = store
        self._transaction = transaction
        self._changes: list[Change] = []
        self.written: list[Row] = []
        transaction.commit_through_outbox = self.end

    def write(self, changes: Sequence[Change]) -> None:
        self._changes += changes

    def end(self) -> None:
        """Whether or not the commit succeeds, the transaction is empty afterwards."""
        changes, self._changes = self._changes, []
        try:
            if changes or self._transaction.actions:
                self._store.commit(changes, self._transaction)
        finally:
            self._transaction.actions = []
        self.written += [change for change in changes if isinstance(change, Row)]

    def leave(self) -> None:
        """It holds nothing that must be given back."""
