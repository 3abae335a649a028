"""Lets one piece of logic serve both sync and async user code.

The logic is written as a generator, here called "steps". Where it needs the result of a coroutine, it yields the
coroutine and gets its result back:

    value = (yield coroutine).value_or_raise()

One of the three `run` functions then runs the steps. Steps that meet only sync code never yield, and need no loop.
"""

import sys
import threading
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar, cast

from routed.runtime.errors import Result

T = TypeVar("T")
Steps = Generator[Coroutine[Any, Any, Any], Result, T]


def run_here(steps: Steps[T]) -> T:
    """Run steps on this thread. Each coroutine runs as a new task on the event loop, while this thread waits."""
    try:
        work = next(steps)
        while True:
            from routed.runtime import event_loop

            work = steps.send(event_loop.wait(work))
    except StopIteration as end:
        return cast(T, end.value)


def run_on_loop(steps: Steps[None]) -> None:
    """Do the same as `run_here`, but run the steps between the tasks on the loop's thread too.

    This saves two changes of thread for each coroutine. The steps are not a task themselves, so a handler that waits
    for `asyncio.all_tasks()` does not wait for its own caller.
    """
    from queue import SimpleQueue

    from routed.runtime import event_loop

    ended: SimpleQueue[Result] = SimpleQueue()

    def resume(result: Any) -> None:
        try:
            event_loop.start_task(steps.send(result), on_done=resume)
        except StopIteration:
            ended.put(Result())
        except BaseException as error:
            ended.put(Result(error=error))

    event_loop.loop.call_soon_threadsafe(resume, None)
    ended.get().value_or_raise()


def off_the_loop(function: Callable[..., None], *arguments: Any) -> Steps[None]:
    """Call a function that may block. If the steps are running on the loop's thread, it runs on another."""
    event_loop = sys.modules.get("routed.runtime.event_loop")
    if threading.current_thread() is getattr(event_loop, "thread", None):
        (yield cast(Any, event_loop).in_thread(function, *arguments)).value_or_raise()
    else:
        function(*arguments)


async def run_in_this_task(steps: Steps[T]) -> T:
    """Run steps from async code. Each coroutine is awaited in the caller's own task."""
    try:
        work = next(steps)
        while True:
            try:
                result = Result(await work)
            except BaseException as error:
                result = Result(error=error)
            work = steps.send(result)
    except StopIteration as end:
        return cast(T, end.value)
