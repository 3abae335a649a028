"""Event-driven Python on AWS Lambda, from one registry."""

from typing import TYPE_CHECKING

from routed._lazy import lazy_exports

if TYPE_CHECKING:
    from routed.registry.batch import Batch
    from routed.registry.delivery import Delivery, Reject, Retry
    from routed.registry.errors import DispatchError, PublishError, RegistryError, RoutedError
    from routed.registry.event_registry import EventRegistry, handles
    from routed.registry.handlers import BaseEventHandler
    from routed.registry.layout import Attribute, BodyField
    from routed.registry.publisher import Publisher
    from routed.runtime.dispatcher import Dispatcher
    from routed.sources.blob import Blob, BlobEvent
    from routed.sources.change import Change, RowChange
    from routed.sources.event import Event
    from routed.sources.http import Delete, Get, Patch, Post, Put
    from routed.sources.http.messages import HttpError, Request, Response
    from routed.sources.invoke import Invoke
    from routed.sources.queue import Queue
    from routed.sources.schedule import Schedule
    from routed.sources.stream import Stream
    from routed.sources.topic import Topic
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            **dict.fromkeys(("Delivery", "Reject", "Retry"), "registry.delivery"),
            **dict.fromkeys(("DispatchError", "PublishError", "RegistryError", "RoutedError"), "registry.errors"),
            **dict.fromkeys(("EventRegistry", "handles"), "registry.event_registry"),
            **dict.fromkeys(("Blob", "BlobEvent"), "sources.blob"),
            **dict.fromkeys(("Change", "RowChange"), "sources.change"),
            **{name: f"sources.{name.lower()}" for name in ("Event", "Invoke", "Queue", "Schedule", "Stream", "Topic")},
            **dict.fromkeys(("Attribute", "BodyField"), "registry.layout"),
            "Batch": "registry.batch",
            **dict.fromkeys(("Delete", "Get", "Patch", "Post", "Put"), "sources.http"),
            **dict.fromkeys(("HttpError", "Request", "Response"), "sources.http.messages"),
            "BaseEventHandler": "registry.handlers",
            "Publisher": "registry.publisher",
            "Dispatcher": "runtime.dispatcher",
        },
    )

__all__ = [
    "Attribute",
    "BaseEventHandler",
    "Batch",
    "Blob",
    "BlobEvent",
    "BodyField",
    "Change",
    "Delete",
    "Delivery",
    "DispatchError",
    "Dispatcher",
    "Event",
    "EventRegistry",
    "Get",
    "HttpError",
    "Invoke",
    "Patch",
    "Post",
    "PublishError",
    "Publisher",
    "Put",
    "Queue",
    "RegistryError",
    "Reject",
    "Request",
    "Response",
    "Retry",
    "RoutedError",
    "RowChange",
    "Schedule",
    "Stream",
    "Topic",
    "handles",
]
