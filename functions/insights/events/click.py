from shop.models import Click
from shop.store import Store


def count_click(click: Click, store: Store) -> None:
    store.add(f"product#{click.sku}", "clicks", 1)
