import pytest

from shop.store import Store


class MemoryStore(dict):
    def put(self, name, fields):
        self[name] = dict(fields)

    def add(self, name, counter, amount):
        item = self.setdefault(name, {})
        item[counter] = item.get(counter, 0) + amount


@pytest.fixture
def store(harness):
    fake = MemoryStore()
    harness.override(Store, fake)
    return fake
