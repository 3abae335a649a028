from shop.models import OrderAccepted
from shop.store import Store


def add_revenue(order: OrderAccepted, store: Store) -> None:
    store.add("totals", "revenue", order.total)
