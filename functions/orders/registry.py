from events.order_cancelled import OrderCancelledHandler
from events.order_placed import accept_order
from events.orders_api import get_order, place_order
from events.review_due import ask_for_review
from routed import EventRegistry, Get, Post, Publisher, Queue, Topic
from routed.outbox import DynamoOutbox
from shop.models import OrderAccepted, OrderPlaced, ReviewDue
from shop.store import Store

event_registry = EventRegistry()
event_registry.outbox(DynamoOutbox())
accepted = event_registry.publishes(Topic("sales"), "Order.Accepted", OrderAccepted)
event_registry.provide(Publisher[OrderAccepted], lambda: accepted)
reminders = event_registry.publishes(Queue("orders"), "Review.Due", ReviewDue)
event_registry.provide(Publisher[ReviewDue], lambda: reminders)
# The request that places an order writes nothing, so its message needs no row.
placed = event_registry.publishes(Queue("orders"), "Order.Placed", OrderPlaced, when="success")
event_registry.provide(Publisher[OrderPlaced], lambda: placed)
event_registry.provide(Store, Store)

event_registry.register(None, place_order, source=Post("/orders", status=202))
event_registry.register(None, get_order, source=Get("/orders/{order_id}"))
event_registry.register("Order.Placed", accept_order, source=Queue("orders"), idempotent=lambda order: order.order_id)
event_registry.register("Order.Cancelled", OrderCancelledHandler, source=Queue("orders"))
event_registry.register("Review.Due", ask_for_review, source=Queue("orders"))
