"""Holds the services of one lifetime: a process, an invocation or a message."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from routed.runtime.errors import FATAL
from routed.runtime.record import Record
from routed.runtime.steps import Steps

Finalizer = Callable[[BaseException | None], Steps[Any]]
"""Runs the code after a generator's `yield`. If it is given an error, it throws that in at the `yield`."""


class Instance(NamedTuple):
    """A service that has been made."""

    value: Any
    variables: Mapping[ContextVar[Any], Any]
    """The context variables that its factory set, and that a handler which takes the service must see."""


class Scope:
    def __init__(self) -> None:
        self.instances: dict[object, Instance] = {}
        self.finalizers: list[Finalizer] = []

    def close(self, error: BaseException | None) -> Steps[BaseException | None]:
        """End the services in the reverse order of their making. Return the error that remains, if any.

        `error` is thrown into each generator. A generator can raise another error in its place, but cannot swallow it.
        """
        self.instances.clear()
        while self.finalizers:
            finalize = self.finalizers.pop()
            try:
                yield from finalize(error)
            except FATAL:
                raise
            except BaseException as raised:
                error = raised
        return error


class SharedScope(Scope):
    """The shared services of one transaction. Whether its users have succeeded is known only once it has closed."""

    def __init__(self) -> None:
        super().__init__()
        self.users: set[Record] = set()
        """The records whose handlers have used these services, and have returned."""
        self.error: BaseException | None = None
        """The error that rolled it back, or with which its commit failed."""

    def close(self, error: BaseException | None) -> Steps[BaseException | None]:
        if self.finalizers:  # Otherwise it has closed already, or nothing was opened.
            self.error = error
            self.error = error = yield from super().close(error)
        return error
