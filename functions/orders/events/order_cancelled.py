from routed import BaseEventHandler, Retry
from shop.models import OrderCancelled
from shop.store import Store


class OrderCancelledHandler(BaseEventHandler):
    def handle(self, cancellation: OrderCancelled, store: Store) -> None:
        name = f"order#{cancellation.order_id}"
        if (order := store.get(name)) is None:
            raise Retry("the order has not arrived yet")  # A standard queue keeps no order.
        store.put(name, order | {"status": "cancelled"})
