"""Applies the decorators that were given to `wrap`, and calls through them."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from routed.registry.errors import DispatchError
from routed.registry.event_registry import Wrapper

LambdaHandler = Callable[[Any, Any], Any]


class DecoratedCall:
    """One call through the decorators. It remembers what the inner handler did, which a decorator can hide."""

    def __init__(self, decorators: "Decorators", inner: LambdaHandler, context: Any) -> None:
        self._decorators = decorators
        self._inner = inner
        self.context = context
        self.has_run = False
        self.is_running = False
        self.response: Any = None
        self.error: BaseException | None = None

    def run(self, event: Any) -> Any:
        """Return what the decorators return. An error of the inner handler is raised even if they swallow it."""
        answer = self._decorators.call_outermost(self, event)
        if self.is_running:
            raise DispatchError("a decorator given to wrap returned while the handler was still running on a thread")
        if self.error is not None:
            raise self.error
        return answer

    def run_inner(self, event: Any, context: Any) -> Any:
        """If a decorator calls this more than once, only the last call's response or error is kept."""
        self.has_run = self.is_running = True
        self.error = None
        try:
            self.response = self._inner(event, context)
        except BaseException as error:
            self.error = error
            raise
        finally:
            self.is_running = False
        return self.response


_current_call: ContextVar[DecoratedCall | None] = ContextVar("routed_call", default=None)


class Decorators:
    """A decorator may keep state, so each is applied only once, around a handler that looks up the current call."""

    def __init__(self, decorators: Sequence[Wrapper]) -> None:
        self._calls: list[DecoratedCall] = []
        self._outermost: LambdaHandler = self._handler()
        for decorator in reversed(decorators):
            self._outermost = decorator(self._outermost)

    def new_call(self, inner: LambdaHandler, context: Any) -> DecoratedCall:
        return DecoratedCall(self, inner, context)

    def call_outermost(self, call: DecoratedCall, event: Any) -> Any:
        token = _current_call.set(call)
        self._calls.append(call)
        try:
            return self._outermost(event, call.context)
        finally:
            self._calls.remove(call)
            _current_call.reset(token)

    def _handler(self) -> LambdaHandler:
        def handler(event: Any, context: Any) -> Any:
            return self._find_call(context).run_inner(event, context)

        return handler

    def _find_call(self, context: Any) -> DecoratedCall:
        """A decorator's own thread has no context variables. There, the `context` argument shows the call."""
        calls = list(self._calls)
        current = _current_call.get()
        if current is not None and current in calls:
            return current
        candidates = [call for call in calls if call.context is context] or calls
        if len(candidates) != 1:
            raise DispatchError(
                "a decorator given to wrap called the handler after it had returned, or from its own thread with "
                "another context. Pass on the context that it was given"
            )
        return candidates[0]
