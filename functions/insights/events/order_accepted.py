from routed.outbox import Transaction
from shop.models import OrderAccepted
from shop.store import Store


def add_revenue(order: OrderAccepted, store: Store, transaction: Transaction) -> None:
    """The route is idempotent, and its key commits in this transaction. So each order counts exactly once."""
    transaction.update(
        store.table_name,
        Key={"id": "totals"},
        UpdateExpression="ADD revenue :total",
        ExpressionAttributeValues={":total": order.total},
    )
