import logging
from datetime import timedelta
from decimal import Decimal

from routed import Publisher, Reject
from routed.outbox import Transaction
from shop.models import OrderAccepted, OrderPlaced, ReviewDue
from shop.store import Store

log = logging.getLogger(__name__)
LARGEST_ORDER = Decimal(10_000)


def accept_order(
    order: OrderPlaced,
    store: Store,
    transaction: Transaction,
    accepted: Publisher[OrderAccepted],
    reminders: Publisher[ReviewDue],
) -> None:
    """Store an order, announce it and set its reminder, exactly once. A very large one is kept for review."""
    name = f"order#{order.order_id}"
    total = sum((line.unit_price * line.quantity for line in order.lines), Decimal())
    if total > LARGEST_ORDER:
        raise Reject("the total needs a manual review")
    item = {"id": name, "status": "accepted", "total": total}
    transaction.put(store.table_name, Item=item, ConditionExpression="attribute_not_exists(id)")
    accepted.send(OrderAccepted(order_id=order.order_id, total=total))
    reminders.send(ReviewDue(order_id=order.order_id), delay=timedelta(days=3), name=name)
    log.info("Accepted order %s", order.order_id)
