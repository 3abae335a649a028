"""One module per source kind, named after it, that reads that kind's records."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, ClassVar

from routed.registry.sources import Source
from routed.runtime.calls import Bound
from routed.runtime.cursor import Cursor
from routed.runtime.table import Table


class Transport:
    origin: ClassVar[str | None] = None
    """The `eventSource` of the records that Lambda polls for this kind."""

    def __init__(self, source: Source, routes: Sequence[Bound]) -> None:
        self.source, self.routes = source, routes
        self.table = Table(source, routes)

    def identify(self, record: Any) -> str:
        """The id by which Lambda knows a polled record."""
        raise NotImplementedError

    def body_of(self, record: Any) -> str | bytes:
        """A polled record's body, where it has one."""
        return ""

    def handle(self, record: Any, cursor: Cursor) -> Any:
        """Run a polled record's handlers, or raise."""
        raise NotImplementedError

    def claims(self, event: Any) -> bool:
        """Whether a route takes this event in EventBridge's shape."""
        return False

    def receive(self, event: Any, cursor: Cursor) -> Any:
        """Run the handlers of something that was delivered directly, or raise."""
        raise NotImplementedError


def transport_class(kind: str) -> type[Transport]:
    found: type[Transport] = getattr(import_module(f"{__name__}.{kind}"), f"{kind.title()}Transport")
    return found
