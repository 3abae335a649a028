from events.order_cancelled import OrderCancelledHandler
from events.order_placed import accept_order
from routed import EventRegistry, Publisher, Queue, Topic
from shop.models import OrderAccepted
from shop.store import Store

event_registry = EventRegistry()
accepted = event_registry.publishes(Topic("sales"), "Order.Accepted", OrderAccepted)
event_registry.provide(Publisher[OrderAccepted], lambda: accepted)
event_registry.provide(Store, Store)

event_registry.register("Order.Placed", accept_order, source=Queue("orders"))
event_registry.register("Order.Cancelled", OrderCancelledHandler, source=Queue("orders"))
