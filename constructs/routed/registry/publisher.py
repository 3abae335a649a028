"""The typed handle that `publishes` returns."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from routed.registry.errors import PublishError, RegistryError
from routed.registry.routes import adapter_for, check_key, check_source, plain
from routed.registry.sources import Event, Source

T = TypeVar("T")


class _Outlet:
    """Where payloads go. The dispatcher sets it for the length of an invocation."""

    send: Callable[["Publisher[Any]", Sequence[Any], str | None], None] | None = None


outlet = _Outlet()


class Publisher(Generic[T]):
    """Sends payloads of one model, under one key, to one destination."""

    def __init__(self, source: Source, key: str | None, model: type[T], where: str) -> None:
        self.source, self.key, self.model, self.where = source, key, model, where

    def check(self) -> None:
        """Raise RegistryError for a declaration that cannot be published to."""
        check_source(self.source)
        check_key(self.key)
        if not self.source.publishable:
            raise RegistryError(f"{self.source!r} cannot be published to. Give a Queue, Topic, Stream or Event.")
        self.key = self.source.route_key(plain(self.key))
        if isinstance(self.source, Event) and self.key != self.source.detail_type:
            raise RegistryError(
                f'{self.source.label} is published with the key "{self.key}", but an event\'s key is its '
                f'detail type. Write "{self.source.detail_type}".'
            )
        if isinstance(self.source, Event) and str(self.source.source).startswith("aws."):
            raise RegistryError(f'{self.source.label}: only AWS publishes under "aws.". Choose a source of your own.')
        self.adapter = adapter_for(self.model)

    def send(self, payload: T, *, group: str | None = None) -> None:
        """Send one payload. `group` is the FIFO group or partition key."""
        self.send_many([payload], group=group)

    def send_many(self, payloads: Iterable[T], *, group: str | None = None) -> None:
        """Send all, in order where `group` orders them. Raises PublishError unless AWS accepted every one."""
        if outlet.send is None:
            raise PublishError(
                f"{self.source.label} has an address only while a RoutedFunction handles a message. "
                "In a test, run the handler through routed.testing.Harness."
            )
        outlet.send(self, list(payloads), group)
