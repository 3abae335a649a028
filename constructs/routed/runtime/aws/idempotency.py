"""Remembers idempotency keys in DynamoDB, through Powertools."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from routed.registry.delivery import Deferred
from routed.runtime.aws.wiring import CallAws
from routed.runtime.claims import Claim
from routed.runtime.logs import log

REMEMBER_SECONDS = 24 * 3600
_OPERATIONS = ("get_item", "put_item", "update_item", "delete_item")


def run_once(
    call: CallAws,
    table: str | None,
    context: Any,
    key: Any,
    handle: Callable[[], Any],
    on_handled: Callable[[Claim], None],
) -> Any:
    from aws_lambda_powertools.utilities.idempotency import (
        DynamoDBPersistenceLayer,
        IdempotencyConfig,
        idempotent_function,
    )
    from aws_lambda_powertools.utilities.idempotency.exceptions import IdempotencyAlreadyInProgressError

    class ClaimingStore(DynamoDBPersistenceLayer):
        def save_success(self, data: dict[str, Any], result: dict[Any, Any]) -> None:
            """Powertools calls this as soon as the handler returns. Our caller decides when it is really saved."""
            complete = partial(super().save_success, data, result)
            on_handled(
                Claim(result, complete, release=partial(self.delete_record, data, Deferred("it must run again")))
            )

    has_run = False

    def once(*, data: object) -> Any:
        nonlocal has_run
        has_run = True
        return handle()

    # This takes the place of boto3's client, so that Powertools' calls end within the time left, like all others.
    client: Any = SimpleNamespace(**{name: partial(call, "dynamodb", name) for name in _OPERATIONS})
    guarded = idempotent_function(
        once,
        data_keyword_argument="data",
        persistence_store=ClaimingStore(str(table), boto3_client=client),
        config=IdempotencyConfig(
            expires_after_seconds=REMEMBER_SECONDS, hash_function="sha256", lambda_context=context
        ),
        key_prefix="routed",  # The default is the handler's name, which a refactoring would change.
    )
    try:
        result = guarded(data=key)
    except IdempotencyAlreadyInProgressError:
        raise Deferred("another delivery with this idempotency key is being handled") from None
    if not has_run:
        log.info("Skipped: a delivery with this idempotency key has been handled already.")
    return result
