"""The event loop for async handlers and middleware.

It runs in a thread of its own and outlives the invocation, so that clients bound to it stay usable, sync middleware
can wait for an async handler, and the dispatcher can be called from within another loop.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import ContextVar, copy_context
from queue import SimpleQueue
from sys import getrefcount
from types import coroutine
from typing import Any

from routed.runtime.context import MOVE
from routed.runtime.threads import pool
from routed.runtime.tracebacks import log_background_failure

_NEW_TASK, _ENDED = object(), object()
_task: ContextVar[Any] = ContextVar("routed_task")
"""As `asyncio.current_task()`, which is slow before Python 3.12."""
loop = asyncio.new_event_loop()
loop.set_default_executor(pool)


def _run_forever() -> None:
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # A task that raises one stops the loop, and still holds it.
            loop.run_forever()


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """In place of asyncio's own report, which quotes the exception and the task's arguments."""
    log_background_failure(context.get("exception") or RuntimeWarning())


loop.set_exception_handler(_report)
threading.Thread(target=_run_forever, name="routed-loop", daemon=True).start()


def wait(start: Callable[[], Awaitable[Any]]) -> Any:
    """From another thread: run it as a task, in the caller's context, to its end."""
    done: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def spawn() -> None:
        outcome: list[Any] = [None, _cancelled()]

        async def guarded() -> None:
            _task.set(asyncio.current_task())
            try:
                outcome[:] = await start(), None
            except asyncio.CancelledError:
                pass
            except BaseException as error:
                outcome[:] = None, error

        task = loop.create_task(guarded())
        task.add_done_callback(lambda _: spawn() if outcome[0] is _NEW_TASK else done.put((outcome[0], outcome[1])))

    loop.call_soon_threadsafe(spawn)
    result, error = done.get()
    if error is not None:
        raise error
    return result


async def pause() -> None:
    await asyncio.sleep(0.001)


async def in_thread(function: Callable[[Any], Any], argument: Any) -> Any:
    def call() -> Any:
        try:
            return function(argument)
        except StopIteration as error:  # A future cannot hold one, and would never be done.
            raise RuntimeError("the handler raised StopIteration") from error

    return await asyncio.to_thread(call)


@coroutine
def relay(work: Coroutine[Any, Any, None], is_handler: bool = False) -> Generator[Any, Any, Any]:
    """Await `work`, with context variables of its own, until it ends or asks for another thread or task.

    A task for each message would cost three times its validation. So handlers share one until a handler waits or
    keeps hold of it, after which a late cancellation could reach the next message.
    """
    run, task = copy_context().run, _task.get()
    holders, steps, thrown = getrefcount(task), work.__await__(), None
    while True:
        try:
            signal = run(next, steps, _ENDED) if thrown is None else run(work.throw, thrown)
        except StopIteration:
            break
        except asyncio.CancelledError as error:
            raise _cancelled() from error
        if signal is _ENDED:
            break
        if signal is MOVE or signal is _NEW_TASK:
            return signal
        holders, thrown = 0, None
        try:
            yield signal
        except BaseException as error:
            thrown = error
    if is_handler and (getrefcount(task) > holders or task.cancelling()):
        yield _NEW_TASK
    return None


def _cancelled() -> Exception:
    return RuntimeError("the handler was cancelled")
