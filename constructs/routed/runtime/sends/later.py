"""Gives each run of a handler a parcel, in which its publishers collect what is to leave later."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from routed.registry.errors import PublishError
from routed.registry.outbox import When
from routed.registry.publisher import Publisher, SendOptions
from routed.registry.source import Source
from routed.runtime.invocation import Invocation, Lane
from routed.runtime.message import Message
from routed.runtime.provider import Outgoing
from routed.runtime.record import Record
from routed.runtime.route.layers import Layer
from routed.runtime.route.services import Service
from routed.runtime.sends.courier import Courier, OutboxHooks
from routed.runtime.sends.parcel import Parcel
from routed.runtime.settle.settlement import Tracker

current_parcel: ContextVar[Parcel | None] = ContextVar("routed_parcel", default=None)


class LaterSends:
    """A function has one of these if it has an outbox, or a publisher with `when="success"`."""

    def __init__(self, when: Mapping[Publisher[Any], When], outbox: OutboxHooks | None) -> None:
        self.when = when
        self.outbox = outbox

    def run(
        self,
        run_on_lanes: Callable[[Sequence[Record], Tracker], None],
        invocation: Invocation,
        records: Sequence[Record],
        tracker: Tracker,
    ) -> None:
        """Run records, and report each as finished only when what it published has left."""
        courier = invocation.courier = Courier(invocation, tracker, self.outbox)
        with courier.delivering():
            run_on_lanes(records, courier)

    def with_parcel(self, inner: Layer, *, has_shared_service: bool) -> Layer:
        def call(message: Message, lane: Lane) -> Any:
            with _collecting(message, lane, has_shared_service):
                return inner.call(message, lane)

        async def call_async(message: Message, lane: Lane) -> Any:
            with _collecting(message, lane, has_shared_service):
                return await inner.call(message, lane)

        return Layer(call_async if inner.is_async else call, inner.is_async)

    def services_for(self, services: list[Service]) -> list[Service]:
        """Return a handler's services. If it uses the outbox's service, the outbox joins that one's transaction."""
        return self.outbox.joining(services) if self.outbox else services

    def add(
        self,
        invocation: Invocation,
        publisher: Publisher[Any],
        messages: Sequence[Outgoing],
        options: SendOptions,
    ) -> None:
        parcel = _open_parcel(invocation, publisher)
        if self.outbox and self.when[publisher] == "commit":
            parcel.add_changes(self.outbox.rows_for(invocation, messages, options))
        else:
            parcel.add_messages(messages)

    def cancel(self, invocation: Invocation, publisher: Publisher[Any], destination: Source, name: str) -> None:
        assert self.outbox is not None
        _open_parcel(invocation, publisher).add_changes([self.outbox.cancellation(destination, name)])


@contextmanager
def _collecting(message: Message, lane: Lane, has_shared_service: bool) -> Iterator[None]:
    courier: Courier = lane.invocation.courier
    parcel = Parcel(lane, message.key, lane.current_shared_scope() if has_shared_service else None)
    token = current_parcel.set(parcel)
    courier.open_parcels.append(parcel)
    try:
        yield
        parcel.discard_for_failed_items()
    except BaseException:
        parcel.discard()
        raise
    finally:
        parcel.is_open = False
        courier.open_parcels.remove(parcel)
        current_parcel.reset(token)
        if not parcel.is_empty:
            courier.add(parcel)


def _open_parcel(invocation: Invocation, publisher: Publisher[Any]) -> Parcel:
    """A thread with no copy of the context can only work for the running handler, if there is just one."""
    parcel = current_parcel.get()
    if parcel is None and invocation.courier is not None and invocation.courier.open_parcels:
        if getattr(invocation.source, "concurrency", 1) > 1:
            raise PublishError(
                f"{publisher.source.label}: several handlers are running, and this thread belongs to none. "
                "Start it with contextvars.copy_context().run."
            )
        parcel = invocation.courier.open_parcels[-1]
    if parcel is None or not parcel.is_open:
        raise PublishError(
            f"{publisher.where}: this publisher sends after the handler, so it works only while a handler or its "
            'middleware runs. For other code, declare one with when="now".'
        )
    return parcel
