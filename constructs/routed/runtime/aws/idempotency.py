"""Remembers idempotency keys in DynamoDB. Deployed tables hold these items, so their form must never change."""

from collections.abc import Callable
from hashlib import sha256
from typing import Any

from routed.registry.delivery import Deferred
from routed.runtime.aws.wiring import CallAws
from routed.runtime.errors import error_code
from routed.runtime.provider import REMEMBER_SECONDS, Claim, random_id

CLAIMED, COMPLETED = "INPROGRESS", "COMPLETED"
_IS_FREE = "attribute_not_exists(id) OR expiration < :seconds OR (#status = :claimed AND in_progress_expiration < :ms)"
_CONDITION_FAILED = "ConditionalCheckFailedException"


def held_by_another() -> Deferred:
    return Deferred("another delivery with this idempotency key is being handled")


class TableClaim(Claim):
    """While a key is claimed, its item has a random token in the place of the result. Only the holder knows that."""

    def __init__(
        self, call: CallAws, table: str, key: str, now: Callable[[], float], lasts_ms: Callable[[], int]
    ) -> None:
        """Claim the key, or read the result that the table has for it."""
        self.key = key
        self._call, self._table = call, table
        self._now, self._lasts_ms = now, lasts_ms
        self._id = {"id": {"S": f"routed#{sha256(key.encode()).hexdigest()}"}}
        self._token = {"S": random_id()}
        found = self._claim_if_free()
        if found is None or found.get("data") == self._token:  # botocore sends a call again if its answer is lost.
            return
        if found.get("status") != {"S": COMPLETED}:
            raise held_by_another()
        self.is_handled, self.result = True, found.get("data", {}).get("S")

    def complete(self) -> None:
        self._call("dynamodb", "put_item", TableName=self._table, Item=self._completed_item())

    def completing_action(self) -> dict[str, Any]:
        """Return the action that completes it in a transaction, and cancels that if another delivery has the key."""
        return {"Put": {"Item": self._completed_item(), **self._while_held()}}

    def release(self) -> None:
        self._change_if_held("delete_item", Key=self._id)

    def renew(self) -> None:
        self._change_if_held("put_item", Item=self._claimed_item())

    def _claim_if_free(self) -> dict[str, Any] | None:
        """Return None if the key was free, and otherwise the item that was in the way."""
        now = self._now()
        values = {":seconds": _number(now), ":ms": _number(now * 1000), ":claimed": {"S": CLAIMED}}
        try:
            self._call(
                "dynamodb",
                "put_item",
                TableName=self._table,
                Item=self._claimed_item(),
                ConditionExpression=_IS_FREE,
                ExpressionAttributeNames={"#status": "status"},
                ExpressionAttributeValues=values,
                ReturnValuesOnConditionCheckFailure="ALL_OLD",
            )
        except Exception as error:
            if error_code(error) == "TransactionConflictException":
                raise held_by_another() from None
            if error_code(error) != _CONDITION_FAILED:
                raise
            found: dict[str, Any] = getattr(error, "response", {}).get("Item") or self._read()
            return found
        return None

    def _read(self) -> Any:
        """DynamoDB sends the item with its refusal, but local versions of it may not."""
        return self._call("dynamodb", "get_item", TableName=self._table, Key=self._id, ConsistentRead=True).get(
            "Item", {}
        )

    def _change_if_held(self, operation: str, **params: Any) -> None:
        """A commit whose answer was lost may have completed the key. That must not be undone."""
        try:
            self._call("dynamodb", operation, **params, **self._while_held())
        except Exception as error:
            if error_code(error) != _CONDITION_FAILED:
                raise

    def _while_held(self) -> dict[str, Any]:
        return {
            "TableName": self._table,
            "ConditionExpression": "#data = :token",
            "ExpressionAttributeNames": {"#data": "data"},
            "ExpressionAttributeValues": {":token": self._token},
        }

    def _claimed_item(self) -> dict[str, Any]:
        until = _number(self._now() * 1000 + self._lasts_ms())
        return self._item(CLAIMED) | {"data": self._token, "in_progress_expiration": until}

    def _completed_item(self) -> dict[str, Any]:
        return self._item(COMPLETED) | ({} if self.result is None else {"data": {"S": self.result}})

    def _item(self, status: str) -> dict[str, Any]:
        return self._id | {"status": {"S": status}, "expiration": _number(self._now() + REMEMBER_SECONDS)}


def _number(value: float) -> dict[str, str]:
    return {"N": str(int(value))}
