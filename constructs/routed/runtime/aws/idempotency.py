"""Remembers idempotency keys in DynamoDB, through Powertools. Only a function with such a route imports this."""

import json
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from aws_lambda_powertools.utilities.idempotency import DynamoDBPersistenceLayer, IdempotencyConfig
from aws_lambda_powertools.utilities.idempotency.exceptions import IdempotencyItemAlreadyExistsError

from routed.registry.delivery import Deferred
from routed.runtime.aws.wiring import CallAws
from routed.runtime.errors import error_code
from routed.runtime.logs import log
from routed.runtime.provider import Claim

REMEMBER_SECONDS = 24 * 3600
_OPERATIONS = ("get_item", "put_item", "update_item", "delete_item")
_CONFIG = IdempotencyConfig(expires_after_seconds=REMEMBER_SECONDS, hash_function="sha256")


class _Table(DynamoDBPersistenceLayer):
    def extend(self, data: Any, milliseconds: int) -> None:
        """Move the expiry of a claim, unless it has been ended. Powertools has no call for that."""
        try:
            self.client.update_item(
                TableName=self.table_name,
                Key=self._get_key(str(self._get_hashed_idempotency_key(data))),
                UpdateExpression="SET #until = :until",
                ConditionExpression="#status = :claimed",
                ExpressionAttributeNames={"#until": self.in_progress_expiry_attr, "#status": self.status_attr},
                ExpressionAttributeValues={
                    ":until": {"N": str(int(time.time() * 1000) + milliseconds)},
                    ":claimed": {"S": "INPROGRESS"},
                },
            )
        except Exception as error:
            if error_code(error) != "ConditionalCheckFailedException":
                raise


class TableClaim(Claim):
    def __init__(self, call: CallAws, table: str, key: str, lasts_ms: Callable[[], int]) -> None:
        """Claim the key, or read the result that the table has for it."""
        self.key = key
        self._data = json.loads(key)
        self._lasts_ms = lasts_ms
        # This takes the place of boto3's client, so that Powertools' calls end within the time left, like all others.
        client: Any = SimpleNamespace(**{name: partial(call, "dynamodb", name) for name in _OPERATIONS})
        self._table = _Table(table, boto3_client=client)
        self._table.configure(_CONFIG, key_prefix="routed")  # The default prefix would change with a renaming.
        try:
            self._table.save_inprogress(self._data, lasts_ms())
        except IdempotencyItemAlreadyExistsError as error:
            stored = error.old_data_record or self._table.get_record(self._data)
            if stored is None or stored.status != "COMPLETED":
                raise Deferred("another delivery with this idempotency key is being handled") from None
            log.info("Skipped: a delivery with this idempotency key has been handled already.")
            self.is_handled, self.result = True, stored.response_json_as_dict()

    def complete(self) -> None:
        self._table.save_success(self._data, self.result)

    def release(self) -> None:
        self._table.delete_record(self._data, Deferred("it must run again"))

    def renew(self) -> None:
        self._table.extend(self._data, self._lasts_ms())
