"""Wall time of ten messages that each wait 50 ms, with concurrency=10"""

import asyncio
import time
from functools import partial
from typing import Any

from bench.work import Order, context, in_turn, queue_event, ratios, wired
from routed import Dispatcher, EventRegistry, Queue


def sleeps(order: Order) -> None:
    time.sleep(0.05)


async def awaits(order: Order) -> None:
    await asyncio.sleep(0.05)


def timed(dispatch: Dispatcher, event: Any) -> float:
    started = time.perf_counter()
    assert dispatch(event, context()) == {"batchItemFailures": []}
    return time.perf_counter() - started


def run() -> None:
    for title, handler in (("sync", sleeps), ("async", awaits)):
        registry = EventRegistry()
        registry.register("Order.0", handler, source=Queue("orders", concurrency=10))
        rivals = {
            name: partial(timed, wired(registry), queue_event(count)) for name, count in (("one", 1), ("ten", 10))
        }
        print(f"  {title}: {ratios(in_turn(rivals, 11), 'ms', 1e3)}")
