"""The two layers of an idempotent route. One is outside the handler's services, and the other is inside them."""

import json
from collections.abc import Callable
from functools import cache
from typing import Any

from pydantic_core import to_jsonable_python

from routed.registry.delivery import rejection
from routed.registry.routes import Route
from routed.runtime.body.writing import plain, read_json_value, untyped_json
from routed.runtime.errors import FATAL
from routed.runtime.invocation import Lane
from routed.runtime.logs import log
from routed.runtime.message import Message
from routed.runtime.provider import Claim
from routed.runtime.route.layers import Layer, as_sync, then

MAX_RESULT_BYTES = 399 * 1024
"""DynamoDB takes 400 KB for an item, which includes its key."""


def with_claim(inner: Layer, route: Route) -> Layer:
    """Skip a message whose key has been handled. The layer is sync even around an async handler, as its calls block."""
    call_inner = as_sync(inner)

    def call(message: Message, lane: Lane) -> Any:
        provider, ledger, [entry] = lane.invocation.provider, lane.invocation.ledger, lane.entries
        if provider is None:
            _warn_that_it_is_not_idempotent(route.where)
            return call_inner(message, lane)
        key = _key_of(route, message)
        claim = message.claim = ledger.find_duplicate(entry, key) or provider.claim(key)
        if claim.is_handled:
            return _skip(claim)
        ledger.add_claim(entry, claim)
        try:
            response = call_inner(message, lane)
        except FATAL:
            raise
        except BaseException:
            ledger.release_claim(entry, claim)
            raise
        ledger.mark_claim_handled(entry, claim)
        return response

    return Layer(call, is_async=False)


def with_stored_result(inner: Layer, make_response: Callable[[Any], Any] | None) -> Layer:
    """Give the claim its result before the services commit. Skip the handler if the outbox has found the key."""

    def store(result: Any, message: Message, lane: Lane) -> Any:
        if message.claim is None:
            return result
        response = make_response(result) if make_response else None  # Only a response is remembered.
        text = untyped_json(response)
        message.claim.result = text if len(text.encode()) <= MAX_RESULT_BYTES else None
        return response

    call_inner = then(inner, store).call

    def call(message: Message, lane: Lane) -> Any:
        if message.claim and message.claim.is_handled:
            return _skip(message.claim)
        return call_inner(message, lane)

    async def call_async(message: Message, lane: Lane) -> Any:
        if message.claim and message.claim.is_handled:
            return _skip(message.claim)
        return await call_inner(message, lane)

    return Layer(call_async if inner.is_async else call, inner.is_async)


def _skip(claim: Claim) -> Any:
    """Return the response of the delivery that has handled this key."""
    log.info("Skipped: a delivery with this idempotency key has been handled already.")
    if claim.result is None:
        raise rejection("this idempotency key has been handled already, and its result was too large to be kept")
    return read_json_value(claim.result)


def _key_of(route: Route, message: Message) -> str:
    """Deployed tables hold hashes of these keys, so their form must never change."""
    key = plain(route.idempotent(message.payload)) if callable(route.idempotent) else message.identity
    if _holds_nothing(key):
        raise rejection("the route's idempotency function gave no key")
    slot = (route.source or message.source).slot(message.key)
    return json.dumps(to_jsonable_python([message.source.name, slot, key], bytes_mode="hex"), sort_keys=True)


def _holds_nothing(key: Any) -> bool:
    if isinstance(key, dict | list):
        return all(map(_holds_nothing, key.values() if isinstance(key, dict) else key))
    return key in (None, "", b"")


@cache
def _warn_that_it_is_not_idempotent(where: str) -> None:
    log.warning("The route at %s is not idempotent here: only RoutedFunction supplies the table.", where)
