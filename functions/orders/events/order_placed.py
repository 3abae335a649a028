import logging
from decimal import Decimal

from routed import Publisher, Reject
from shop.models import OrderAccepted, OrderPlaced
from shop.store import Store

log = logging.getLogger(__name__)
LARGEST_ORDER = Decimal(10_000)


def accept_order(order: OrderPlaced, store: Store, accepted: Publisher[OrderAccepted]) -> None:
    """Store an order, and announce it. A very large one is kept for review."""
    total = sum((line.unit_price * line.quantity for line in order.lines), Decimal())
    if total > LARGEST_ORDER:
        raise Reject("the total needs a manual review")
    if store.get(f"order#{order.order_id}") is None:  # A second delivery must not undo a cancellation.
        store.put(f"order#{order.order_id}", {"status": "accepted", "total": total})
    accepted.send(OrderAccepted(order_id=order.order_id, total=total))
    log.info("Accepted order %s", order.order_id)
