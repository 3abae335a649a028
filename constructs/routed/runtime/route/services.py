"""Gives a handler the services that it takes. Each service is made on its first use within its scope."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import Context, ContextVar, Token, copy_context
from functools import partial
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from routed.registry.handlers import Argument
from routed.registry.services import ServiceFactory, has_shared_service
from routed.runtime.errors import FATAL
from routed.runtime.invocation import Instance, Invocation, Lane, Scope, SharedScope, current_lane
from routed.runtime.message import Message
from routed.runtime.record import Record
from routed.runtime.route.layers import Layer, caller
from routed.runtime.steps import Steps, run_here, run_in_this_task


class Services:
    """The services of one function."""

    def __init__(self) -> None:
        self.process_scope = Scope()
        self.overrides: dict[Any, Any] = {}
        """The fakes that a test has put in the place of services, by type."""
        self._known: dict[tuple[Any, ...], Service] = {}

    def taken_by(self, arguments: Iterable[Argument], factories: Mapping[Any, ServiceFactory]) -> "list[Service]":
        """Return the services among the arguments of a handler or a factory."""
        return [self._service(role, factories) for role, _ in arguments if role in factories]

    def _service(self, service_type: Any, factories: Mapping[Any, ServiceFactory]) -> "Service":
        """Two registries share a service only if they provide it, and all that it needs, in the same way."""
        factory = factories[service_type]
        dependencies = self.taken_by(factory.arguments, factories)
        key = service_type, id(factory.factory), factory.scope, *dependencies
        return self._known.setdefault(key, Service(self, service_type, factory, dependencies))


class MessageScope(Scope):
    """The services with the scope "message". It lasts for one run of a handler, and knows where that runs."""

    def __init__(self, message: Message, lane: Lane, on_loop: bool, shared_scope: SharedScope | None) -> None:
        super().__init__()
        self.message = message
        self.lane = lane
        self.on_loop = on_loop
        self.shared_scope = shared_scope
        self.tokens: list[Token[Any]] = []
        """With these, the context variables that were set for the handler are reset afterwards."""


class Service:
    """One provided type."""

    def __init__(
        self, services: Services, service_type: Any, factory: ServiceFactory, dependencies: "list[Service]"
    ) -> None:
        self.type = service_type
        self.is_shared: bool = has_shared_service([factory]) or any(other.is_shared for other in dependencies)
        """Whether it is a shared service, or is made from one."""
        self._services = services
        self._factory = factory
        self._call_factory = partial(caller(factory.arguments), factory.factory)
        self.dependencies = dependencies
        self._lock = threading.Lock()

    @property
    def is_overridden(self) -> bool:
        return self.type in self._services.overrides

    def existing(self, lane: Lane) -> Instance | None:
        """Return the service if it has been made, and a handler can take it with no work before or after it runs."""
        if self._factory.scope == "message" or self.is_shared or self._services.overrides:
            return None
        instance = self._unshared_scope(lane).instances.get(self)
        return None if instance is None or instance.variables else instance

    def supply(self, own: MessageScope) -> Steps[Instance]:
        """Put the service in `message.services`, and let the handler see the context variables of its factory."""
        if self.is_overridden:
            instance = Instance(self._services.overrides[self.type], {})
        elif self._factory.scope == "message":
            instance = own.instances.get(self) or (yield from self._make(own, own))
        else:
            scope = own.shared_scope if self.is_shared and own.shared_scope else self._unshared_scope(own.lane)
            instance = scope.instances.get(self) or (yield from self._make_under_lock(own, scope))
        own.message.services[self.type] = instance.value
        for variable, value in instance.variables.items():
            own.tokens.append(variable.set(value))
        return instance

    def _unshared_scope(self, lane: Lane) -> Scope:
        return self._services.process_scope if self._factory.scope == "process" else lane.invocation.scope

    def _make_under_lock(self, own: MessageScope, scope: Scope) -> Steps[Instance]:
        """Make the service only once, although other lanes may want it at the same moment."""
        # The event loop must not block on the lock, since the lock's holder may be waiting for the loop.
        while not self._lock.acquire(blocking=not own.on_loop):
            import asyncio

            (yield asyncio.sleep(0.001)).value_or_raise()
        try:
            return scope.instances.get(self) or (yield from self._make(own, scope))
        finally:
            self._lock.release()

    def _make(self, own: MessageScope, scope: Scope) -> Steps[Instance]:
        variables: dict[ContextVar[Any], Any] = {}
        for dependency in self.dependencies:
            variables |= (yield from dependency.supply(own)).variables
        run = FactoryRun(self._factory, own.on_loop)
        value = yield from run.start(lambda: self._call_factory(own.message, own.lane))
        if self._factory.closes:
            scope.finalizers.append(run.end)
        instance = scope.instances[self] = Instance(value, {**variables, **run.variables_set()})
        return instance


def with_services(inner: Layer, services: Sequence[Service]) -> Layer:
    """Supply the services before the inner layer runs, and end those with the scope "message" after it."""

    def call(message: Message, lane: Lane) -> Any:
        message.services = {}
        for service in services:
            instance = service.existing(lane)
            if instance is None:
                steps = _run_with_services(inner, services, message, lane)
                return run_in_this_task(steps) if inner.is_async else run_here(steps)
            message.services[service.type] = instance.value
        return inner.call(message, lane)

    return Layer(call, inner.is_async)


@contextmanager
def made_alone(service: Service, invocation: Invocation, context: Context) -> Iterator[Any]:
    """Make a service for code that is no handler, and end it after the block.

    It shares no handler's transaction. Its factory runs in a copy of `context`, so it sees no handler's variables.
    """
    shared_scope, message = SharedScope(), Message(invocation.source, Record(None), None)
    message.services = {}
    own = MessageScope(message, Lane(invocation), on_loop=False, shared_scope=shared_scope)
    context, error = context.copy(), None
    context.run(current_lane.set, current_lane.get())
    try:
        yield context.run(run_here, service.supply(own)).value
    except BaseException as raised:
        error = raised
    for scope in (own, shared_scope):
        error = context.run(run_here, scope.close(error))
    if error is not None:
        raise error


def _run_with_services(inner: Layer, services: Sequence[Service], message: Message, lane: Lane) -> Steps[Any]:
    """An error also rolls the shared services back, here and not later, because middleware may swallow it."""
    # These are read now. If middleware stops waiting for this handler, the lane goes on to other records.
    entries, ledger = lane.entries, lane.invocation.ledger
    shared_scope = lane.current_shared_scope() if any(service.is_shared for service in services) else None
    own = MessageScope(message, lane, inner.is_async, shared_scope)
    result, error = None, None
    try:
        for service in services:
            yield from service.supply(own)
        result = (yield inner.call(message, lane)).value_or_raise() if inner.is_async else inner.call(message, lane)
    except FATAL as ending:  # A process that ends loses its connections, so its transactions roll back too.
        yield from own.close(ending)
        raise
    except BaseException as raised:
        error = raised
    error = yield from own.close(error)
    if shared_scope is not None:
        if error is None:
            shared_scope.users += entries
            ledger.add_gate(entries, shared_scope)
        else:
            error = yield from shared_scope.close(error)
    for token in reversed(own.tokens):
        token.var.reset(token)
    if error is not None:
        raise error
    return result


class FactoryRun:
    """One call of a factory.

    Its start and its end run in the same place, because a connection may be bound to its thread, and a context
    variable can be reset only in the context that set it.

    - An async factory runs on the event loop. So does any factory of an async handler.
    - A factory with the scope "message" that runs where its handler does shares the handler's context.
    - Any other factory has a context of its own, since it outlives the handler's or is on another thread.
    """

    def __init__(self, factory: ServiceFactory, handler_is_async: bool) -> None:
        self._factory = factory
        self._on_loop = factory.is_async or handler_is_async
        shares_context = factory.scope == "message" and self._on_loop == handler_is_async
        self._context = None if shares_context else copy_context()
        self._manager: Any = None

    def start(self, call_factory: Callable[[], Any]) -> Steps[Any]:
        """Return the service."""
        factory = self._factory
        if factory.closes:
            self._manager = call_factory()  # A generator's code does not start until its manager is entered.
            return (yield from self._run(self._manager.__aenter__ if factory.is_async else self._manager.__enter__))
        service = yield from self._run(call_factory)
        if factory.scope != "process" and isinstance(service, GeneratorType | AsyncGeneratorType):
            raise TypeError("a factory returned a generator. Give provide the generator function, or a partial of it")
        return service

    def end(self, error: BaseException | None) -> Steps[Any]:
        """Run the code after the `yield`, or throw `error` in there."""
        leave = self._manager.__aexit__ if self._factory.is_async else self._manager.__exit__
        details = (None, None, None) if error is None else (type(error), error, error.__traceback__)
        return self._run(lambda: leave(*details))

    def variables_set(self) -> Mapping[ContextVar[Any], Any]:
        """Return the context variables that the factory has set in a context of its own."""
        if self._context is None:
            return {}
        callers = copy_context()
        return {
            variable: value
            for variable, value in self._context.items()
            if variable not in callers or callers[variable] is not value
        }

    def _run(self, function: Callable[[], Any]) -> Steps[Any]:
        if not self._on_loop:
            return function() if self._context is None else self._context.run(function)
        from routed.runtime import event_loop

        work = self._call_on_loop(function)
        return (yield work if self._context is None else event_loop.in_context(self._context, work)).value_or_raise()

    async def _call_on_loop(self, function: Callable[[], Any]) -> Any:
        return await function() if self._factory.is_async else function()
