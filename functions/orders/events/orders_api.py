from decimal import Decimal

from pydantic import BaseModel

from routed import HttpError, Publisher
from shop.models import OrderPlaced
from shop.store import Store


class Receipt(BaseModel):
    order_id: str


class OrderState(BaseModel):
    status: str
    total: Decimal


def place_order(order: OrderPlaced, placed: Publisher[OrderPlaced]) -> Receipt:
    """Queue an order."""
    placed.send(order)
    return Receipt(order_id=order.order_id)


def get_order(order_id: str, store: Store) -> OrderState:
    if (order := store.get(f"order#{order_id}")) is None:
        raise HttpError(404, "there is no such order, or it is still waiting")
    return OrderState.model_validate(order)
