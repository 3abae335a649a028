"""Event-driven Python on AWS Lambda, from one registry."""

from typing import TYPE_CHECKING

from routed._lazy import lazy_exports

if TYPE_CHECKING:
    from routed.registry.delivery import Delivery, Reject, Retry
    from routed.registry.errors import DispatchError, PublishError, RegistryError, RoutedError
    from routed.registry.event_registry import EventRegistry, handles
    from routed.registry.handlers import BaseEventHandler
    from routed.registry.models import BlobEvent, RowChange
    from routed.registry.publisher import Publisher
    from routed.registry.sources import Blob, Change, Event, Invoke, Queue, Schedule, Stream, Topic
    from routed.runtime.dispatcher import Dispatcher
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            **dict.fromkeys(("Delivery", "Reject", "Retry"), "registry.delivery"),
            **dict.fromkeys(("DispatchError", "PublishError", "RegistryError", "RoutedError"), "registry.errors"),
            **dict.fromkeys(("EventRegistry", "handles"), "registry.event_registry"),
            **dict.fromkeys(("BlobEvent", "RowChange"), "registry.models"),
            **dict.fromkeys(
                ("Blob", "Change", "Event", "Invoke", "Queue", "Schedule", "Stream", "Topic"), "registry.sources"
            ),
            "BaseEventHandler": "registry.handlers",
            "Publisher": "registry.publisher",
            "Dispatcher": "runtime.dispatcher",
        },
    )

__all__ = [
    "BaseEventHandler",
    "Blob",
    "BlobEvent",
    "Change",
    "Delivery",
    "DispatchError",
    "Dispatcher",
    "Event",
    "EventRegistry",
    "Invoke",
    "PublishError",
    "Publisher",
    "Queue",
    "RegistryError",
    "Reject",
    "Retry",
    "RoutedError",
    "RowChange",
    "Schedule",
    "Stream",
    "Topic",
    "handles",
]
