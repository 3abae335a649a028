"""Runs a route at most once for an idempotency key, through Powertools. Imported only by routes that ask."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from pydantic_core import to_jsonable_python

from routed.registry.delivery import Reject, Retry
from routed.registry.routes import Route
from routed.registry.sources import Invoke
from routed.runtime.cursor import log
from routed.runtime.invocation import Invocation
from routed.runtime.values import plain

REMEMBER_SECONDS = 24 * 3600


def run_once(
    invocation: Invocation, route: Route, route_key: str | None, payload: Any, identity: str, handle: Callable[[], Any]
) -> Any:
    if invocation.wiring is None or invocation.wiring.table is None:
        _warn_once(route.where)
        return handle()

    from aws_lambda_powertools.utilities.idempotency import (
        DynamoDBPersistenceLayer,
        IdempotencyConfig,
        idempotent_function,
    )
    from aws_lambda_powertools.utilities.idempotency.exceptions import IdempotencyAlreadyInProgressError

    key = plain(route.idempotent(payload)) if callable(route.idempotent) else identity
    if all(part is None or part == "" for part in (key if isinstance(key, list) else [key])):
        raise Reject("the route's idempotency function gave no key")
    ran, slot = False, (route.source or invocation.source).slot(route_key)

    def once(*, data: object) -> Any:
        nonlocal ran
        ran = True
        result = handle()
        return to_jsonable_python(result) if isinstance(invocation.source, Invoke) else None

    client: Any = _Client(invocation)
    guarded = idempotent_function(
        once,
        data_keyword_argument="data",
        persistence_store=DynamoDBPersistenceLayer(invocation.wiring.table, boto3_client=client),
        config=IdempotencyConfig(
            expires_after_seconds=REMEMBER_SECONDS, hash_function="sha256", lambda_context=invocation.context
        ),
        key_prefix="routed",  # The default is the handler's name, which a refactoring would change.
    )
    try:
        result = guarded(data=to_jsonable_python([invocation.source.name, slot, key], bytes_mode="hex"))
    except IdempotencyAlreadyInProgressError:
        raise Retry("another delivery with this idempotency key is being handled") from None
    if not ran:
        log.info("Skipped: a delivery with this idempotency key has been handled already.")
    return result


@cache
def _warn_once(where: str) -> None:
    log.warning("The route at %s is not idempotent here: only RoutedFunction supplies the table.", where)


class _Client:
    """Stands in for boto3's client, so that Powertools' calls are bounded by the time left like all others."""

    def __init__(self, invocation: Invocation) -> None:
        self.get_item = partial(invocation.call, "dynamodb", "get_item")
        self.put_item = partial(invocation.call, "dynamodb", "put_item")
        self.update_item = partial(invocation.call, "dynamodb", "update_item")
        self.delete_item = partial(invocation.call, "dynamodb", "delete_item")
