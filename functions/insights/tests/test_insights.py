from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parent.parent / "samples"


def test_clicks_are_counted(harness, store):
    click = (SAMPLES / "click.json").read_bytes()
    harness.send("clicks", click, click)

    assert store == {"product#café-beans": {"clicks": 2}}


@pytest.mark.routed(chaos=1)
def test_an_order_counts_once_however_often_it_is_delivered(harness, store):
    harness.send("sales", (SAMPLES / "order_accepted.json").read_bytes(), key="Order.Accepted")

    assert store.get("totals") == {"revenue": Decimal("29.99")}


@pytest.mark.routed("functions/orders", "functions/insights")
def test_an_order_shows_in_the_next_report(harness, store):
    order = Path(__file__).parents[2] / "orders/samples/order_placed.json"
    harness.send("orders", order.read_bytes(), key="Order.Placed")
    harness.advance(timedelta(days=1))

    assert store["report#2026-01-01"] == {"revenue": Decimal("29.99")}
