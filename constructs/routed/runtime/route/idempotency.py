"""The layer that skips a message whose idempotency key has been handled before."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

from pydantic_core import to_jsonable_python

from routed.registry.delivery import rejection
from routed.registry.routes import Route
from routed.runtime.body.writing import plain
from routed.runtime.claims import Claim
from routed.runtime.invocation import Lane
from routed.runtime.message import Message
from routed.runtime.route.layers import Layer, as_sync


def with_idempotency(inner: Layer, route: Route, make_response: Callable[[Any], Any] | None) -> Layer:
    """The layer is sync even around an async handler, because the provider's calls block."""
    call_inner = as_sync(inner)

    def call(message: Message, lane: Lane) -> Any:
        provider = lane.invocation.provider
        if provider is None:
            _warn_once(route.where)
            return call_inner(message, lane)

        def handle() -> Any:
            """Only a result that goes back to a sender is remembered."""
            result = call_inner(message, lane)
            # The table's JSON cannot hold a number that is too long for a float, so that becomes text.
            return to_jsonable_python(make_response(result)) if make_response else None

        def on_handled(claim: Claim) -> None:
            if open_claims is None:
                claim.complete()
            else:
                open_claims.add(message.record.id, repr(key), claim)

        key, open_claims = _stored_key(route, message), lane.invocation.open_claims
        if open_claims is not None and (earlier := open_claims.by_key.get(repr(key))):
            return earlier.result
        return provider.run_once(key, handle, on_handled)

    return Layer(call, is_async=False)


def _stored_key(route: Route, message: Message) -> Any:
    """Deployed tables hold these keys, so their form must never change."""
    key = plain(route.idempotent(message.payload)) if callable(route.idempotent) else message.identity
    parts = key if isinstance(key, list) else [key]
    if all(part is None or part == "" for part in parts):
        raise rejection("the route's idempotency function gave no key")
    slot = (route.source or message.source).slot(message.key)
    return to_jsonable_python([message.source.name, slot, key], bytes_mode="hex")


@cache
def _warn_once(where: str) -> None:
    log = logging.getLogger("routed")
    log.warning("The route at %s is not idempotent here: only RoutedFunction supplies the table.", where)
