"""Takes a message through the dispatcher's own wire and routes, up to the handlers and not into them."""

from collections.abc import Iterable
from typing import Any

from routed.registry.delivery import Reject
from routed.registry.errors import PublishError
from routed.registry.event_registry import EventRegistry
from routed.runtime.aws.wiring import Wiring
from routed.runtime.context import Invocation
from routed.runtime.dispatcher import Dispatcher
from routed.runtime.settle.reply import settle_by_reply


def sample_problem(
    registries: Iterable[EventRegistry], source: str, key: str | None, body: str, options: dict[str, Any] | None = None
) -> str | None:
    """Why the function would reject `body`, sent with `key`."""
    idle = EventRegistry()
    for route in (route for registry in registries for route in registry.routes if route.source_name == source):
        idle.register(route.key, lambda payload: None, route.event_model, source=route.source)
    wire = Dispatcher(idle, wiring=Wiring(options=options or {})).wires[source]
    try:
        settle_by_reply(Invocation(wire, None), [wire.sample(body, key)], wire.receive)
    except (Reject, PublishError) as rejected:
        return str(rejected)
    except Exception:  # A validator that needs something which only the deployed function has.
        return None
    return None
