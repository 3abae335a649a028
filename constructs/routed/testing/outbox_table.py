"""The stack's DynamoDB outbox, in memory. It answers only the calls that the outbox makes, in their form."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable
from typing import Any

from botocore.exceptions import ClientError

from routed.outbox.dynamo.items import INDEX_KEY, PARTITION_KEY, SHARD, SORT_KEY, Item
from routed.testing.dynamo_rules import check_transaction

OUTBOX_TABLE = "outbox"
_Key = tuple[str, str]


class FakeOutboxTable:
    """A handler's own actions are for other tables. They are checked, and not made."""

    def __init__(self, items: Iterable[Item] = (), conditions_hold: Callable[[], bool] = lambda: True) -> None:
        """`conditions_hold` gives the result of every condition in a handler's own actions."""
        self._conditions_hold = conditions_hold
        self.items = {_key_of(item): item for item in items}
        self._keys = sorted(self.items)
        self._index = sorted(map(_entry_of, self.items.values()))

    def transact_write_items(self, TransactItems: list[Any]) -> None:
        check_transaction([action for action in TransactItems if _table_of(action) != OUTBOX_TABLE])
        actions = [next(iter(action.items())) for action in TransactItems]
        codes = ["None" if self._allows(fields) else "ConditionalCheckFailed" for _, fields in actions]
        if set(codes) != {"None"}:
            raise cancellation(codes)
        for kind, fields in actions:
            if fields["TableName"] == OUTBOX_TABLE:
                old = self._remove(fields.get("Key") or fields["Item"])
                if kind == "Put":
                    self._add(fields["Item"])
                elif kind == "Update":
                    self._add(old | {INDEX_KEY: fields["ExpressionAttributeValues"][":new"]})

    def batch_write_item(self, RequestItems: dict[str, Any]) -> Any:
        for request in RequestItems[OUTBOX_TABLE]:
            self._remove(request["DeleteRequest"]["Key"])
        return {}

    def query(self, ExpressionAttributeValues: Any, Limit: int, **params: Any) -> Any:
        values = {name: value["S"] for name, value in ExpressionAttributeValues.items()}
        partition, last = values[":partition"], values[":last"]
        if "IndexName" not in params:
            start = bisect_left(self._keys, (partition, ""))
            end = min(bisect_right(self._keys, (partition, last)), start + Limit)
            return {"Items": [self.items[key] for key in self._keys[start:end]]}
        start = bisect_left(self._index, (partition, values[":first"]))
        if after := params.get("ExclusiveStartKey"):
            start = bisect_right(self._index, _entry_of(after))
        entries = [entry for entry in self._index[start : start + Limit] if entry[:2] <= (partition, last)]
        items = [self.items[key] for _, _, key in entries]
        return {"Items": items} | ({"LastEvaluatedKey": items[-1]} if len(items) == Limit else {})

    def _allows(self, fields: Any) -> bool:
        if "ConditionExpression" not in fields:
            return True
        if fields["TableName"] != OUTBOX_TABLE:
            return self._conditions_hold()
        item, values = self.items.get(_key_of(fields["Key"]), {}), fields["ExpressionAttributeValues"]
        return bool(item.get("id") == values[":id"] and item[INDEX_KEY] == values.get(":old", item[INDEX_KEY]))

    def _add(self, item: Item) -> None:
        self.items[_key_of(item)] = item
        insort(self._keys, _key_of(item))
        insort(self._index, _entry_of(item))

    def _remove(self, key: Item) -> Item:
        item = self.items.pop(_key_of(key), {})
        if item:
            del self._keys[bisect_left(self._keys, _key_of(item))]
            del self._index[bisect_left(self._index, _entry_of(item))]
        return item


def cancellation(codes: list[str]) -> Exception:
    reasons = [{"Code": code} for code in codes]
    response = {"Error": {"Code": "TransactionCanceledException"}, "CancellationReasons": reasons}
    error: Exception = ClientError(response, "TransactWriteItems")
    return error


def _table_of(action: Item) -> str:
    [fields] = action.values()
    return str(fields["TableName"])


def _key_of(item: Item) -> _Key:
    return item[PARTITION_KEY]["S"], item[SORT_KEY]["S"]


def _entry_of(item: Item) -> tuple[str, str, _Key]:
    return item[SHARD]["S"], item[INDEX_KEY]["S"], _key_of(item)
