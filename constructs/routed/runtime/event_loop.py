"""The event loop for async handlers, middleware and factories.

The loop has a thread of its own and outlives the invocation. So clients that are bound to it stay usable, sync code can
wait for async code, and the dispatcher can be called from inside another loop. Importing asyncio is slow, so this
module is imported only when there is async work.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from queue import SimpleQueue
from typing import Any

from routed.runtime.errors import Result, log_background_failure
from routed.runtime.threads import pool

Work = Coroutine[Any, Any, Any]
loop = asyncio.new_event_loop()
_tasks: set[asyncio.Task[None]] = set()
"""The tasks that have not ended. The loop itself keeps only weak references to them."""


def start_task(work: Work, on_done: Callable[[Result], object], context: Context | None = None) -> None:
    """On the loop's thread: run `work` as a new task, and call `on_done` when the task has ended."""
    result = Result(error=RuntimeError("the handler was cancelled"))

    async def run() -> None:
        nonlocal result
        try:
            result = Result(await work)
        except asyncio.CancelledError:
            pass
        except BaseException as error:  # Even SystemExit, which would otherwise stop the loop.
            result = Result(error=error)

    def finish(task: asyncio.Task[None]) -> None:
        _tasks.remove(task)
        on_done(result)

    task = loop.create_task(run(), context=context)
    _tasks.add(task)
    task.add_done_callback(finish)


def wait(work: Work) -> Result:
    """On any other thread: run `work` as a new task, with a copy of the caller's context, and wait for its end."""
    ended: SimpleQueue[Result] = SimpleQueue()
    loop.call_soon_threadsafe(start_task, work, ended.put)
    return ended.get()


async def in_context(context: Context, work: Work) -> Any:
    """Await `work` with the variables of `context`. That needs a task of its own."""
    return await loop.create_task(work, context=context)


async def in_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    """Await a sync function, which runs on another thread so that it does not block the loop."""

    def call() -> Any:
        try:
            return function(*arguments)
        except StopIteration as error:  # A future cannot hold this exception, and would never be done.
            raise RuntimeError("the handler raised StopIteration") from error

    return await asyncio.to_thread(call)


def _run_forever() -> None:
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # A user's task that raises one of these stops the loop.
            loop.run_forever()


def _log_task_failure(loop: asyncio.AbstractEventLoop, details: dict[str, Any]) -> None:
    """Replace asyncio's own report, which quotes the exception and the task's arguments."""
    log_background_failure(details.get("exception") or RuntimeWarning())


loop.set_default_executor(pool)
loop.set_exception_handler(_log_task_failure)
thread = threading.Thread(target=_run_forever, name="routed-loop", daemon=True)
thread.start()
