from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import pytest

from events.order_cancelled import OrderCancelledHandler
from events.order_placed import accept_order
from routed.testing import Harness
from shop.models import OrderAccepted, OrderCancelled, OrderPlaced, ReviewDue

SAMPLES = Path(__file__).parent.parent / "samples"
ORDER = OrderPlaced.model_validate_json((SAMPLES / "order_placed.json").read_bytes())
CANCELLATION = OrderCancelled.model_validate_json((SAMPLES / "order_cancelled.json").read_bytes())


def test_an_order_is_stored_and_announced(harness: Harness, store):
    harness.to(accept_order).send(ORDER)

    assert store.get("order#1001") == {"id": "order#1001", "status": "accepted", "total": Decimal("29.99")}
    assert harness.published("sales") == [OrderAccepted(order_id="1001", total=Decimal("29.99"))]


def test_an_order_that_is_placed_twice_is_accepted_once(harness: Harness, store):
    for _ in range(2):
        harness.to(accept_order).send(ORDER)

    assert len(harness.committed) == len(harness.published("sales")) == 1


def test_an_order_is_announced_later_if_the_topic_is_down(harness: Harness, store):
    with harness.publishing_fails("sales"):
        harness.to(accept_order).send(ORDER)
    assert store.get("order#1001") is not None
    assert harness.published("sales") == []

    harness.advance(timedelta(minutes=1))
    assert len(harness.published("sales")) == 1


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_review_is_due_after_three_days_unless_the_order_is_cancelled(harness: Harness, store, is_cancelled):
    harness.to(accept_order).send(ORDER)
    if is_cancelled:
        harness.to(OrderCancelledHandler).send(CANCELLATION)
    harness.advance(timedelta(days=3))

    assert harness.published("orders") == ([] if is_cancelled else [ReviewDue(order_id="1001")])


def test_an_order_is_taken_by_post_and_can_be_read(harness, store):
    assert harness.http.get("/orders/1001", claims={}).status_code == 404
    assert harness.http.post("/orders", json=ORDER).status_code == 401

    assert harness.http.post("/orders", json=ORDER, claims={}).status_code == 202
    assert harness.http.get("/orders/1001", claims={}).json() == {"status": "accepted", "total": "29.99"}


@pytest.mark.routed(allow_failures=True)
def test_a_cancellation_that_overtakes_its_order_waits_for_it(harness: Harness, store):
    harness.to(OrderCancelledHandler).send(CANCELLATION)
    harness.to(accept_order).send(ORDER)
    harness.advance(timedelta(minutes=1))

    assert store.get("order#1001")["status"] == "cancelled"
    assert harness.dead_letters("orders") == []


@pytest.mark.routed(allow_failures=True)
def test_a_very_large_order_is_kept_for_review(harness: Harness, store):
    harness.to(accept_order).send(ORDER.model_copy(update={"lines": ORDER.lines * 400}))

    assert [letter.reason for letter in harness.dead_letters("orders")] == ["the total needs a manual review"]
    assert harness.committed == []
