"""CPU time per record"""

import json
import tempfile
import time
import tracemalloc
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bench import shapes, work
from bench.shapes import Handler, Shape
from bench.work import context, in_turn, ratios
from routed import EventRegistry, Queue, Reject
from routed.runtime.aws.client import Aws
from routed.runtime.logs import log_as_json

SHAPES = {
    "SQS, bare": Shape(),
    "SQS, ten types, key in the body": Shape(key="body", types=10),
    "Kinesis, no key": Shape("stream", key="none"),
    "Kinesis, key in the body": Shape("stream", key="body", key_at=0),
    "A service": Shape(handler=shapes.with_service),
    "A class, with the context": Shape(handler=shapes.Handling),
    "Delivery": Shape(handler=shapes.with_delivery),
    "Delivery, two fields read": Shape(handler=shapes.reading_delivery),
    "One middleware": Shape(middleware=shapes.passing_on),
    "Middleware, key in the body": Shape(middleware=shapes.passing_on, key="body"),
    "async def": Shape(handler=shapes.awaiting),
    "async def, async middleware": Shape(handler=shapes.awaiting, middleware=shapes.awaiting_next),
    "async def, sync middleware": Shape(handler=shapes.awaiting, middleware=shapes.passing_on),
    "def, async middleware": Shape(middleware=shapes.awaiting_next),
    "Topic": Shape("topic"),
    "Event": Shape("event"),
    "Change": Shape("change", key="none"),
    "Decimal prices": Shape(model=shapes.ExactOrder),
    "A closed model, key in the body": Shape(model=shapes.ClosedOrder, key="body", types=10),
    "Batch": Shape(handler=shapes.with_batch),
    "key_from and payload_from": Shape(types=10, key="envelope"),
    "Delivery.group and sent_at read": Shape(handler=shapes.reading_more),
    "A service for each invocation": Shape(handler=shapes.with_service, scope="invocation"),
    "A generator for each invocation": Shape(handler=shapes.with_service, scope="invocation", factory=shapes.lease),
    "A service for each message": Shape(handler=shapes.with_service, scope="message"),
    "A generator for each message": Shape(handler=shapes.with_service, scope="message", factory=shapes.lease),
    "wrap": Shape(wrapped=True),
    "SQS, bare, batch of 10": Shape(batch=10),
}
SIZES = {"250 B": 3, "90 B": 0, "5 KB": 100, "100 KB": 2000}


def per_record(handler: Handler, event: Any, repeats: int) -> float:
    given, started = context(), time.process_time()
    for _ in range(repeats):
        response = handler(event, given)
    spent = time.process_time() - started
    assert response in (None, {"batchItemFailures": []})
    return spent / repeats / len(event["Records"])


def compare(shape: Shape, *, peer: bool = True) -> str:
    event, repeats = shape.event(), max(6000 // (shape.batch * (shape.lines + 3)), 1)
    rivals = {"floor": shape.floor(), "routed": shape.routed()} | ({"Powertools": shape.powertools()} if peer else {})
    results = in_turn({name: partial(per_record, rival, event, repeats) for name, rival in rivals.items()}, 21)
    return ratios(results, "µs", 1e6)


class _AcceptingAws(Aws):
    """It answers at once, so only our own time is counted. Its notes are real files, as on Lambda."""

    def call(self, service: str, operation: str, params: dict[str, Any], region: str | None, seconds: float) -> Any:
        policy = json.dumps({"deadLetterTargetArn": work.ARN.format("sqs", "dead"), "maxReceiveCount": 60})
        accepted = [{"Id": entry["Id"], "MessageId": "new"} for entry in params.get("Entries", ())]
        return {"Attributes": {"RedrivePolicy": policy}, "Successful": accepted}

    def write_metrics(self, invocation: Any) -> None:
        """Write none."""


def failing_path(error: type[Exception] | None, deliveries: int, folder: Path) -> str:
    """Each record of a batch of ten takes the same path. Wall time is measured, since files may wait for the disk."""

    def handle(order: work.Order) -> None:
        if error:
            raise error(f"{order.order_id} could not be stored")

    registry, event = EventRegistry(), work.queue_event(10)
    registry.register("Order.0", handle, source=Queue("orders"))
    dispatch = work.wired(registry, _AcceptingAws(folder))
    for record in event["Records"]:
        record["attributes"]["ApproximateReceiveCount"] = str(deliveries)

    def seconds_per_record() -> float:
        started = time.perf_counter()
        dispatch(event, context())
        return (time.perf_counter() - started) / 10

    return ratios(in_turn({"routed": seconds_per_record}, 201), "ms", 1e3)


def failing_paths() -> None:
    paths: dict[str, tuple[type[Exception] | None, int]] = {
        "A redelivered record that succeeds": (None, 2),
        "A record that fails": (ConnectionError, 1),
        "A redelivered record that fails": (ConnectionError, 2),
        "A record that is rejected": (Reject, 1),
    }
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        log_as_json(log)
        for title, (error, deliveries) in paths.items():
            print(f"  {title}: {failing_path(error, deliveries, Path(folder, title))}", flush=True)


def run() -> None:
    for size, lines in SIZES.items():
        print(f"  Payloads of about {size}")
        for title, shape in SHAPES.items():
            batch = min(shape.batch, 10 if lines > 1000 else 100)
            print(f"    {title}: {compare(replace(shape, lines=lines, batch=batch))}", flush=True)
    for routes in (10, 1000):
        for key in ("attribute", "body"):
            print(f"  {routes:,} routes by {key}: {compare(Shape(key=key, types=routes, batch=1000), peer=False)}")
    for count in (1000, 10_000):
        event, dispatch = (shape := Shape(batch=count)).event(), shape.routed()
        dispatch(event, context())
        tracemalloc.start()
        dispatch(event, context())
        memory = tracemalloc.get_traced_memory()[1] / count
        tracemalloc.stop()
        print(f"  Batch of {count:,}: {compare(shape, peer=False)}; {memory:.0f} bytes a record beyond the event")
    failing_paths()
