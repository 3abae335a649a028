"""The calls that the outbox makes on its DynamoDB table."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from random import uniform
from typing import Any, TypeVar

from routed.outbox.dynamo.items import INDEX, INDEX_KEY, PARTITION_KEY, SHARD, SORT_KEY, IndexKey, Item
from routed.outbox.store import OutboxError
from routed.runtime.aws.client import AwsProvider
from routed.runtime.aws.sending import CALLS_AT_ONCE, RETRY_PAUSES
from routed.runtime.errors import error_code

T = TypeVar("T")
_MAX_DELETES = 25
_TEMPORARY_CODES = {"TransactionConflict", "ThrottlingError", "ProvisionedThroughputExceeded"}
ROWS_PER_TRANSACTION = 50
"""Moving a row takes two of a transaction's hundred actions."""


class Table:
    def __init__(self, provider: AwsProvider) -> None:
        if provider.wiring.outbox_table is None:
            raise OutboxError("the outbox has no table in this deployment. Deploy the stack with this code.")
        self._provider = provider
        self.name = provider.wiring.outbox_table

    def for_each(self, function: Callable[[Any], T], values: Sequence[Any]) -> list[T]:
        """Call a function for each value, several at once."""
        chunks = in_chunks(values, CALLS_AT_ONCE)
        return [result for chunk in chunks for result in self._provider.aws.in_parallel(function, chunk)]

    def transact(self, actions: list[Item]) -> None:
        """botocore adds a token, so its own retries cannot commit twice."""
        self._provider.call("dynamodb", "transact_write_items", TransactItems=actions)

    def transact_until_accepted(self, actions: list[Item]) -> None:
        """Try again after a conflict or throttling, since botocore does not.

        It stops after half of the time that a call may take, so that the last try has the other half.
        """
        provider, longest_pause = self._provider, 0.02
        stop_at = provider.now() + provider.deadline.seconds_for_a_call() / 2
        while True:
            try:
                return self.transact(actions)
            except Exception as error:
                codes = set(cancellation_codes(error)) - {"None"}
                if not codes or not codes <= _TEMPORARY_CODES or provider.now() + longest_pause >= stop_at:
                    raise
            provider.aws.pause(uniform(0, longest_pause))
            longest_pause = min(2 * longest_pause, 0.5)

    def transact_for_each(self, values: list[T], actions_for: Callable[[T], list[Item]]) -> list[T]:
        """Commit the actions of all the values whose conditions hold, and return those values."""
        while values:
            actions = [(index, action) for index, value in enumerate(values) for action in actions_for(value)]
            try:
                self.transact([action for _, action in actions])
                break
            except Exception as error:
                codes = cancellation_codes(error)
                if set(codes) - {"None"} != {"ConditionalCheckFailed"}:
                    raise
            refused = {index for (index, _), code in zip(actions, codes, strict=True) if code != "None"}
            values = [value for index, value in enumerate(values) if index not in refused]
        return values

    def in_partition(self, key: Item, limit: int) -> list[Item]:
        """Return the first items of a key's partition, up to that key. The read is consistent."""
        items: list[Item] = self._call(
            "query",
            KeyConditionExpression=f"{PARTITION_KEY} = :partition AND {SORT_KEY} <= :last",
            ExpressionAttributeValues={":partition": key[PARTITION_KEY], ":last": key[SORT_KEY]},
            ConsistentRead=True,
            Limit=limit,
        )["Items"]
        return items

    def in_index(self, shard: str, first: IndexKey, last: IndexKey, page_size: int) -> Iterator[list[Item]]:
        """Yield the pages of a shard's items between two keys. The index may be a little behind the table."""
        start: dict[str, Any] = {}
        while True:
            answer = self._call(
                "query",
                IndexName=INDEX,
                KeyConditionExpression="#shard = :partition AND #index_key BETWEEN :first AND :last",
                ExpressionAttributeNames={"#shard": SHARD, "#index_key": INDEX_KEY},
                ExpressionAttributeValues={":partition": {"S": shard}, ":first": first.value, ":last": last.value},
                Limit=page_size,
                **start,
            )
            if answer["Items"]:
                yield answer["Items"]
            if "LastEvaluatedKey" not in answer:
                return
            start = {"ExclusiveStartKey": answer["LastEvaluatedKey"]}

    def delete_all(self, keys: list[Item]) -> None:
        self.for_each(self._delete_chunk, in_chunks(keys, _MAX_DELETES))

    def delete_all_if(self, keys_and_ids: list[tuple[Item, str]]) -> None:
        """Delete the items that still hold the rows with these ids."""

        def delete(key_and_id: tuple[Item, str]) -> list[Item]:
            return [{"Delete": {"TableName": self.name, "Key": key_and_id[0], **holds(key_and_id[1])}}]

        def delete_chunk(chunk: list[tuple[Item, str]]) -> None:
            try:
                self.transact_for_each(chunk, delete)
            except Exception as error:
                if "TransactionConflict" not in cancellation_codes(error):
                    raise
                for key, row_id in chunk:  # A handler is changing one of them. The others must not be sent again.
                    with suppress(Exception):
                        self.delete_if(key, row_id)

        self.for_each(delete_chunk, in_chunks(keys_and_ids, ROWS_PER_TRANSACTION))

    def delete_if(self, key: Item, row_id: str) -> Item | None:
        """Delete the item with this key if it holds this row, and return it."""
        try:
            item: Item = self._call("delete_item", Key=key, ReturnValues="ALL_OLD", **holds(row_id))["Attributes"]
        except Exception as error:
            if error_code(error) == "ConditionalCheckFailedException":
                return None
            raise
        return item

    def _delete_chunk(self, keys: list[Item]) -> None:
        requests = {self.name: [{"DeleteRequest": {"Key": key}} for key in keys]}
        for seconds in RETRY_PAUSES:
            requests = self._provider.call("dynamodb", "batch_write_item", RequestItems=requests).get(
                "UnprocessedItems"
            )
            if not requests:
                return
            self._provider.aws.pause(seconds)
        raise OutboxError("DynamoDB did not delete some rows that were sent, so they will be sent again.")

    def _call(self, operation: str, **params: Any) -> Any:
        return self._provider.call("dynamodb", operation, TableName=self.name, **params)


def in_chunks(values: Sequence[T], size: int) -> list[list[T]]:
    return [list(values[start : start + size]) for start in range(0, len(values), size)]


def holds(row_id: str) -> dict[str, Any]:
    """Return the condition that an item still holds this row, and not a later timer of the same name."""
    return {"ConditionExpression": "id = :id", "ExpressionAttributeValues": {":id": {"S": row_id}}}


def cancellation_codes(error: BaseException) -> list[str]:
    """Return why each action of a transaction was refused. The code is "None" for one that had no error."""
    response = getattr(error, "response", None) or {}
    return [str(reason.get("Code")) for reason in response.get("CancellationReasons", ())]
