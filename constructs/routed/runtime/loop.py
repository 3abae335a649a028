"""The event loop for async handlers and middleware.

It runs in a thread of its own and outlives the invocation, so that clients bound to it stay usable, sync middleware
can wait for an async handler, and the dispatcher can be called from within another loop.
"""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from routed.registry.delivery import Delivery
from routed.registry.event_registry import Middleware

_loop = asyncio.new_event_loop()
_loop.set_default_executor(ThreadPoolExecutor(max_workers=4096, thread_name_prefix="routed"))
threading.Thread(target=_loop.run_forever, name="routed-loop", daemon=True).start()


def wait(awaitable: Awaitable[Any]) -> Any:
    """Run it as a task, in the caller's context, to its end."""
    result, error = asyncio.run_coroutine_threadsafe(_guarded(awaitable), _loop).result()
    if isinstance(error, asyncio.CancelledError):
        raise RuntimeError("the handler was cancelled") from error
    if error is not None:
        raise error
    return result


async def _guarded(result: Any) -> tuple[Any, BaseException | None]:
    try:
        while inspect.isawaitable(result):
            result = await result
    except BaseException as error:  # SystemExit would otherwise stop the loop for good.
        return None, error
    return result, None


async def around(middleware: Middleware, delivery: Delivery, rest: Callable[[], Any]) -> Any:
    """Run async middleware, whose `await call_next()` runs the rest of the chain off the loop."""
    calls = []

    def call_next() -> Awaitable[Any]:
        calls.append(asyncio.to_thread(rest))
        return calls[-1]

    result = middleware(delivery, call_next)
    while inspect.isawaitable(result):
        result = await result
    if result is call_next:
        raise TypeError("middleware returned call_next without calling it, so the handler never ran")
    for call in calls:
        if inspect.getcoroutinestate(call) == inspect.CORO_CREATED:
            call.close()
            raise RuntimeError("async middleware did not await call_next(), so the handler never ran")
    return result
