"""The work that everything is measured on, and how rivals are timed."""

import json
import time
from base64 import b64encode
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

from awslambdaric.lambda_context import LambdaContext  # type: ignore[import-untyped]
from pydantic import BaseModel

from routed import Dispatcher, EventRegistry
from routed.runtime.wiring import Wiring


class Line(BaseModel):
    sku: str
    quantity: int
    price: float


class Order(BaseModel):
    order_id: str
    customer: str
    currency: str
    lines: list[Line]


def handle(order: Any) -> None:
    pass


def body(number: int, key: str | None = None) -> str:
    lines = [{"sku": f"SKU-0000{line}", "quantity": line + 1, "price": 19.99} for line in range(3)]
    order = {"order_id": f"order-{number:08}", "customer": "customer@example.com", "currency": "EUR", "lines": lines}
    return json.dumps(order | ({"event_type": key} if key else {}), separators=(",", ":"))


def queue_event(count: int, keys: int = 1, in_body: bool = False) -> dict[str, Any]:
    def message(number: int, key: str) -> dict[str, Any]:
        return {
            "messageId": f"message-{number}",
            "receiptHandle": f"receipt-{number}",
            "body": body(number, key if in_body else None),
            "attributes": {"ApproximateReceiveCount": "1"},
            "messageAttributes": {} if in_body else {"event_type": {"stringValue": key, "dataType": "String"}},
            "eventSource": "aws:sqs",
            "eventSourceARN": "arn:aws:sqs:us-east-1:000000000000:orders",
        }

    return as_delivered([message(number, f"Order.{number % keys}") for number in range(count)])


def stream_event(count: int, key: str | None) -> dict[str, Any]:
    about = {"eventSource": "aws:kinesis", "eventSourceARN": "arn:aws:kinesis:us-east-1:000000000000:stream/orders"}
    parts = ({"sequenceNumber": str(n), "data": b64encode(body(n, key).encode()).decode()} for n in range(count))
    return as_delivered([about | {"kinesis": part} for part in parts])


def as_delivered(records: list[dict[str, Any]]) -> dict[str, Any]:
    """Through JSON, so that no two strings are one object."""
    event: dict[str, Any] = json.loads(json.dumps({"Records": records}))
    return event


def context() -> Any:
    return LambdaContext("request", None, None, int(time.time() * 1000) + 900_000, "arn")


def wired(registry: EventRegistry) -> Dispatcher:
    """As the construct deploys it."""
    return Dispatcher(registry, report_batch_item_failures=True, wiring=Wiring({"orders": "orders"}))


def in_turn(rivals: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of each, after one round of warming up. Taking turns spreads the machine's moods over all."""
    samples = [{name: rival() for name, rival in rivals.items()} for _ in range(rounds + 1)][1:]
    return {name: median(sample[name] for sample in samples) for name in rivals}


def ratios(results: Mapping[str, float], unit: str, scale: float) -> str:
    """Each beside the first."""
    (name, floor), *others = results.items()
    return "; ".join(
        [f"{name} {floor * scale:.2f} {unit}", *(f"{other} {value / floor:.2f}x" for other, value in others)]
    )
