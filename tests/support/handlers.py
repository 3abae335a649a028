"""A registry whose one handler does what each payload tells it to."""

from routed import EventRegistry, Reject, Retry
from tests.support.events import Item


def act(item):
    if item.do == "fail":
        raise RuntimeError("it broke")
    if item.do == "reject":
        raise Reject("no such customer")
    if item.do == "retry":
        raise Retry(after=7)


def obedient(source, key="K", **options):
    """The registry, and the ids that its handler has been called with."""
    registry, seen = EventRegistry(), []

    @registry.on(source, key, **options)
    def handle(item: Item):
        seen.append(item.id)
        act(item)

    return registry, seen


def collecting(source, model, key="K"):
    registry, seen = EventRegistry(), []
    registry.register(key, lambda payload: seen.append(payload), model, source=source)
    return registry, seen
