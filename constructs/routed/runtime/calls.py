"""Binds a route to its arguments, middleware, idempotency and timing, once."""

import inspect
import threading
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from time import perf_counter
from typing import Any, NamedTuple

from routed.registry.delivery import Delivery, Reject, Retry
from routed.registry.event_registry import EventRegistry, Middleware
from routed.registry.handlers import CONTEXT, DELIVERY, PAYLOAD, Argument, Handler, is_async
from routed.registry.routes import Route
from routed.runtime.cursor import Cursor, active
from routed.runtime.payloads import Reader

Call = Callable[..., Any]
"""Takes the payload and, where the handler asks for one, the Delivery."""


class Message(NamedTuple):
    """What a transport knows about a message, apart from its body."""

    id: str
    identity: str
    """The same for every delivery of this message, and for no other message."""
    attributes: Mapping[str, Any] = {}
    attempt: int = 1


class Services:
    """The services of one dispatcher, each made on first use."""

    def __init__(self) -> None:
        self.overrides: dict[Any, Any] = {}
        self._made: dict[tuple[Any, int], Any] = {}
        self._lock = threading.RLock()

    def get(self, service: Any, factory: Callable[[], Any]) -> Any:
        if service in self.overrides:
            return self.overrides[service]
        with self._lock:
            if (service, id(factory)) not in self._made:
                self._made[service, id(factory)] = factory()
            return self._made[service, id(factory)]


class Bound:
    """A route, ready to run. Its parts are made on first use, so a cold start pays only for the routes it meets."""

    def __init__(self, route: Route, registry: EventRegistry, services: Services, timed: bool) -> None:
        self.route, self._registry, self._services, self._timed = route, registry, services, timed

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.route.event_model, self.route.adapter)

    @cached_property
    def call(self) -> Call:
        return _caller(self.route.handler, self._supplier)

    @cached_property
    def _layers(self) -> list[Middleware]:
        """The middleware, innermost first."""
        return [partial(_around_async if is_async(each) else _around, each) for each in self._registry.middleware[::-1]]

    @property
    def bare(self) -> bool:
        """Whether `call(payload)` is all that there is to running it."""
        route = self.route
        return not (self._registry.middleware or route.idempotent or self._timed or route.handler.takes(DELIVERY))

    def run(self, payload: Any, key: str | None, message: Message, cursor: Cursor) -> Any:
        cursor.payload = payload
        invocation = cursor.invocation
        delivery = Delivery(message.id, key, invocation.source.name, message.attempt, message.attributes)

        def handle() -> Any:
            return finish(self.call(payload, delivery))

        chain: Callable[[], Any] = handle
        if self.route.idempotent:
            from routed.runtime.idempotency import run_once

            chain = partial(run_once, invocation, self.route, key, payload, message.identity, chain)
        for around in self._layers:
            chain = partial(around, delivery, chain)
        if not self._timed:
            return chain()
        started = perf_counter()
        try:
            return chain()
        finally:
            invocation.timings.setdefault(self.route.key, []).append((perf_counter() - started) * 1000)

    def _supplier(self, role: object) -> Callable[[Any, Delivery | None], Any]:
        if role in _SUPPLIERS:
            return _SUPPLIERS[role]
        return lambda payload, delivery: self._services.get(role, self._registry.factories[role])


_SUPPLIERS: dict[object, Callable[[Any, Delivery | None], Any]] = {
    PAYLOAD: lambda payload, delivery: payload,
    DELIVERY: lambda payload, delivery: delivery,
    CONTEXT: lambda payload, delivery: active().invocation.context,
}
_JUST_PAYLOAD = (Argument(PAYLOAD, None),)
_PAYLOAD_AND_CONTEXT = (Argument(PAYLOAD, None), Argument(CONTEXT, None))


def finish(result: Any) -> Any:
    """Await what a handler returned, if it has yet to run."""
    if result is None:
        return None
    if inspect.isawaitable(result):
        from routed.runtime.loop import wait

        result = wait(result)
    if isinstance(result, Reject | Retry):  # Returned in place of raised: the meaning is plain, and is not success.
        raise result
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError("the handler returned a generator, whose body never ran")
    return result


def direct(bound: Bound) -> Callable[[Any], Any]:
    """`call` for a bare route, with no layer between the loop and the commonest shape of handler."""
    handler = bound.route.handler
    return handler.target if handler.constructor is None and handler.arguments == _JUST_PAYLOAD else bound.call


def _caller(handler: Handler, supplier: Callable[[object], Callable[[Any, Delivery | None], Any]]) -> Call:
    target: Any = handler.target
    if handler.constructor is None and handler.arguments == _JUST_PAYLOAD:
        return lambda payload, delivery=None: target(payload)
    if handler.constructor == () and not handler.is_async:
        if handler.arguments == _JUST_PAYLOAD:
            return lambda payload, delivery=None: target().handle(payload)
        if handler.arguments == _PAYLOAD_AND_CONTEXT:
            return lambda payload, delivery=None: target().handle(payload, active().invocation.context)

    def applier(arguments: tuple[Argument, ...]) -> Call:
        by_position = [supplier(each.role) for each in arguments if each.keyword is None]
        by_name = [(each.keyword, supplier(each.role)) for each in arguments if each.keyword is not None]
        return lambda function, *known: function(
            *[supply(*known) for supply in by_position], **{name: supply(*known) for name, supply in by_name}
        )

    apply, construct = applier(handler.arguments), applier(handler.constructor or ())

    def call(payload: Any, delivery: Delivery | None = None) -> Any:
        function = target if handler.constructor is None else construct(target, payload, delivery).handle
        return apply(function, payload, delivery)

    async def call_on_loop(payload: Any, delivery: Delivery | None = None) -> Any:
        return await call(payload, delivery)  # Async clients want to be made on the loop that uses them.

    return call_on_loop if handler.is_async else call


def _around(middleware: Middleware, delivery: Delivery, rest: Callable[[], Any]) -> Any:
    result = middleware(delivery, rest)
    if result is rest:
        raise TypeError("middleware returned call_next without calling it, so the handler never ran")
    return finish(result)


def _around_async(middleware: Middleware, delivery: Delivery, rest: Callable[[], Any]) -> Any:
    from routed.runtime.loop import around

    return finish(around(middleware, delivery, rest))
