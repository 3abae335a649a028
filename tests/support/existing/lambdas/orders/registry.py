from pydantic import BaseModel
from shared import Handler
from shared.registry import Registry


class OrderPlaced(BaseModel):
    order_id: str


class OrderPlacedHandler(Handler):
    def handle(self, event: OrderPlaced, context):
        self.note(context, f"order:{event.order_id}")


event_registry = Registry()
event_registry.add("Order.Placed", OrderPlacedHandler, OrderPlaced)
