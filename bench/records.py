"""CPU time per record"""

import json
import time
import tracemalloc
from binascii import a2b_base64
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any

from aws_lambda_powertools.utilities.batch import BatchProcessor, EventType, process_partial_response
from pydantic import BaseModel, create_model

from bench.work import Line, Order, context, handle, in_turn, queue_event, ratios, stream_event, wired
from routed import EventRegistry, Queue, Stream
from routed.registry.sources import Source

Handler = Callable[[Any, Any], object]
Models = dict[str | None, type[BaseModel]]


class Handling:
    def handle(self, order: Any, context: Any) -> None:
        pass


def floor(model: type[BaseModel], stream: bool) -> Handler:
    validate = model.__pydantic_validator__.validate_json

    def from_queue(event: Any, context: Any) -> None:
        for record in event["Records"]:
            handle(validate(record["body"]))

    def from_stream(event: Any, context: Any) -> None:
        for record in event["Records"]:
            handle(validate(a2b_base64(record["kinesis"]["data"])))

    return from_stream if stream else from_queue


def ours(models: Models, source: Source, middleware: bool = False) -> Handler:
    registry = EventRegistry()
    if middleware:
        registry.use(lambda delivery, call_next: call_next())
    for key, model in models.items():
        registry.register(key, handle, model, source=source)
    return wired(registry)


def powertools(models: Models, stream: bool, key_in_body: bool) -> Handler:
    """Its fastest form: no model on the processor, and validation in the record handler."""
    validate = next(iter(models.values())).model_validate_json

    def from_queue(record: Any) -> None:
        handle(validate(record.body))

    def from_stream(record: Any) -> None:
        handle(validate(record.kinesis.data_as_bytes()))

    def by_key(record: Any) -> None:
        value = json.loads(record.body)
        handle(models[value["event_type"]].model_validate(value))

    processor = BatchProcessor(EventType.KinesisDataStreams if stream else EventType.SQS)
    each = from_stream if stream else by_key if key_in_body else from_queue
    return lambda event, context: process_partial_response(event, each, processor, context)


def by_hand(models: Models, stream: bool) -> Handler:
    def dispatch(event: Any, context: Any) -> object:
        failures = []
        for record in event["Records"]:
            try:
                value = json.loads(a2b_base64(record["kinesis"]["data"]) if stream else record["body"])
                attribute = record.get("messageAttributes", {}).get("event_type")
                model = models[attribute["stringValue"] if attribute else value.get("event_type")]
                Handling().handle(model.model_validate(value), context)
            except Exception:
                failures.append({"itemIdentifier": record["messageId"]})
        return {"batchItemFailures": failures}

    return dispatch


def per_record(handler: Handler, event: Any) -> float:
    count, given = len(event["Records"]), context()
    repeats = max(3000 // count, 1)
    started = time.process_time()
    for _ in range(repeats):
        response = handler(event, given)
    spent = time.process_time() - started
    assert response in (None, {"batchItemFailures": []})
    return spent / repeats / count


def compare(title: str, models: Models, event: Any, *, peers: bool = True, middleware: bool = False) -> None:
    stream = "kinesis" in event["Records"][0]
    rivals = {
        "floor": floor(next(iter(models.values())), stream),
        "routed": ours(models, Stream("orders") if stream else Queue("orders"), middleware),
    }
    if peers:
        rivals["Powertools"] = powertools(models, stream, not event["Records"][0].get("messageAttributes"))
        rivals["hand-written"] = by_hand(models, stream)
    results = in_turn({name: partial(per_record, rival, event) for name, rival in rivals.items()}, 31)
    print(f"  {title}: {ratios(results, 'µs', 1e6)}", flush=True)


def kinds(count: int, base: type[BaseModel] = Order) -> Models:
    return {f"Order.{number}": create_model(f"Order{number}", __base__=base) for number in range(count)}


def run() -> None:
    class ExactLine(Line):
        price: Decimal  # type: ignore[assignment]

    class ExactOrder(Order):
        lines: list[ExactLine]  # type: ignore[assignment]

    compare("SQS by attribute, batch of 100", kinds(1), queue_event(100))
    compare("Kinesis, one route with no key, batch of 100", {None: Order}, stream_event(100, None))
    compare("Kinesis, one route with a key, batch of 100", kinds(1), stream_event(100, "Order.0"))
    compare("SQS by attribute, batch of 10", kinds(1), queue_event(10))
    compare("SQS, key in the body, ten types, batch of 100", kinds(10), queue_event(100, 10, in_body=True))
    compare("SQS by attribute, Decimal prices, batch of 100", kinds(1, ExactOrder), queue_event(100))
    compare("SQS by attribute, one middleware, batch of 100", kinds(1), queue_event(100), peers=False, middleware=True)
    for routes in (10, 1000):
        models: Models = dict.fromkeys((f"Order.{number}" for number in range(routes)), Order)
        compare(f"{routes:,} routes by attribute, batch of 1,000", models, queue_event(1000, routes), peers=False)
        compare(f"{routes:,} routes by body, batch of 1,000", models, queue_event(1000, routes, True), peers=False)
    for size in (1000, 10_000):
        event, dispatch = queue_event(size), ours(kinds(1), Queue("orders"))
        compare(f"Batch of {size:,}", kinds(1), event, peers=False)
        dispatch(event, context())
        tracemalloc.start()
        dispatch(event, context())
        print(f"    memory beyond the event: {tracemalloc.get_traced_memory()[1] / size:.0f} bytes a record")
        tracemalloc.stop()
