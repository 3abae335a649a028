import pytest

from shop.store import Store


class MemoryStore(dict):
    """It also holds what handlers have written through a `Transaction`."""

    table_name = "shop"

    def __init__(self, harness):
        self._harness = harness

    def get(self, name):
        committed = {}
        for action in self._harness.committed:
            if action.kind == "put":
                committed[action.keywords["Item"]["id"]] = action.keywords["Item"]
            else:  # The shop's only update adds to the revenue.
                totals = committed.setdefault("totals", {"revenue": 0})
                totals["revenue"] += action.keywords["ExpressionAttributeValues"][":total"]
        return (self | committed).get(name)

    def put(self, name, fields):
        self[name] = dict(fields)

    def add(self, name, counter, amount):
        item = self.setdefault(name, {})
        item[counter] = item.get(counter, 0) + amount


@pytest.fixture
def store(harness):
    fake = MemoryStore(harness)
    harness.override(Store, fake)
    return fake
