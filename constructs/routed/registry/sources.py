"""Declarations of where messages come from. `routed.plan` checks their values, off the cold-start path."""

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, MISSING, FrozenInstanceError, dataclass, fields
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar, dataclass_transform

from routed.registry.errors import RegistryError, nearest, quoted

T = TypeVar("T")
KINDS: dict[str, type["Source"]] = {}


@dataclass_transform(frozen_default=True)
def _declaration(cls: type[T]) -> type[T]:
    # Source freezes, compares and shows all kinds: generating those methods for each adds 3 ms to a cold start.
    return dataclass(init="kind" in vars(cls), eq=False, repr=False)(cls)


@_declaration
class Source:
    """Within a function, declarations with one `name` are one source, and must agree on their `options`."""

    kind: ClassVar[str]
    family: ClassVar[Literal["queue", "stream", "call"]]
    """How it reaches the function, which decides what a failure means."""
    selectors: ClassVar[tuple[str, ...]] = ()
    """The fields that may differ from route to route."""
    shaping: ClassVar[tuple[str, ...]] = ()
    """The fields that shape the resource, on which all functions must agree."""
    fixed_keys: ClassVar[tuple[str, ...]] = ()
    publishable: ClassVar[bool] = False

    if TYPE_CHECKING:

        @property
        def name(self) -> str: ...

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            KINDS[cls.kind] = cls

    @property
    def resource(self) -> str | None:
        """The name by which functions share, and `sources=` supplies, the resource behind this source."""
        return self.name

    @property
    def private(self) -> bool:
        """Whether the name means something only within one function."""
        return False

    @property
    def label(self) -> str:
        return f'{self.kind} "{self.name}"'

    def values(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def options(self) -> dict[str, Any]:
        return {name: value for name, value in self.values().items() if name not in self.selectors}

    def route_key(self, key: str | None) -> str | None:
        """The key under which a route that was given `key` is registered."""
        if self.fixed_keys and key is not None and key not in self.fixed_keys:
            raise RegistryError(
                f'{self.label} has no key "{key}"; its keys are {quoted(self.fixed_keys)}.'
                + nearest(key, self.fixed_keys)
            )
        return key

    def slot(self, key: str | None) -> Hashable:
        """What no two routes of this source may share."""
        return key

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self) or name not in self.__dataclass_fields__:
            raise FrozenInstanceError(f"cannot assign to field {name!r}")
        vars(self)[name] = value

    def __delattr__(self, name: str) -> None:
        raise FrozenInstanceError(f"cannot delete field {name!r}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Source) and (self.kind, vars(self)) == (other.kind, vars(other))

    def __hash__(self) -> int:
        return hash((self.kind, self.name))

    def __repr__(self) -> str:
        given = (
            repr(value) if field.default is MISSING else f"{field.name}={value!r}"
            for field in sorted(fields(self), key=lambda field: field.kw_only is True)
            if (value := getattr(self, field.name)) != field.default
        )
        return f"{type(self).__name__}({', '.join(given)})"


@_declaration
class Batched(Source):
    """A source that Lambda polls."""

    _: KW_ONLY
    batch_size: int | None = None
    """Omitted, it is 10 on queue-backed sources and 100 on streams and change feeds."""
    batch_window: float | timedelta = 0
    max_attempts: int = 5
    ignore: Sequence[str] = ()
    on_unknown: Literal["dead_letter", "discard"] = "dead_letter"
    default_key: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.batch_window, timedelta):
            object.__setattr__(self, "batch_window", self.batch_window.total_seconds())
        ignore = [self.ignore] if isinstance(self.ignore, str) else self.ignore
        object.__setattr__(self, "ignore", tuple(sorted(ignore, key=str)))


@_declaration
class Buffered(Batched):
    """A source that reaches the function through a queue."""

    family = "queue"
    _: KW_ONLY
    max_concurrency: int | None = None
    """The most invocations that this source runs at once. Omitted, Lambda decides."""
    concurrency: int = 1
    """The most messages that one invocation handles at once."""

    @property
    def ordered(self) -> bool:
        return bool(getattr(self, "fifo", False))


@_declaration
class Queue(Buffered):
    """An SQS queue with one consumer. `"default"` is the function's private queue."""

    kind = "queue"
    shaping = ("fifo",)
    publishable = True
    name: str
    fifo: bool = False

    @property
    def private(self) -> bool:
        return self.name == "default"


@_declaration
class Topic(Buffered):
    """An SNS topic. Each consumer gets its own buffer queue."""

    kind = "topic"
    shaping = ("fifo",)
    publishable = True
    name: str
    fifo: bool = False


@_declaration
class Event(Buffered):
    """EventBridge events of one source and detail type. A function's events share one buffer queue."""

    kind = "event"
    selectors = ("source", "detail_type", "bus")
    publishable = True
    source: str
    detail_type: str
    bus: str = "default"

    @property
    def name(self) -> str:
        return "eventbridge"

    @property
    def resource(self) -> str:
        return self.bus

    @property
    def private(self) -> bool:
        return True

    @property
    def label(self) -> str:
        return f'event "{self.detail_type}" from "{self.source}"'

    def route_key(self, key: str | None) -> str:
        return self.detail_type if key is None else key

    def slot(self, key: str | None) -> Hashable:
        return self.source, self.detail_type  # Not the bus: an event does not say which bus carried it.


@_declaration
class Blob(Buffered):
    """Objects created in or removed from an S3 bucket. The longest matching prefix wins."""

    kind = "blob"
    selectors = ("prefix", "suffix")
    fixed_keys = ("created", "removed")
    bucket: str
    prefix: str = ""
    suffix: str = ""

    @property
    def name(self) -> str:
        return self.bucket

    def slot(self, key: str | None) -> Hashable:
        return self.prefix, self.suffix, key

    def matches(self, object_key: str) -> bool:
        return object_key.startswith(self.prefix) and object_key.endswith(self.suffix)


@_declaration
class Stream(Batched):
    """A Kinesis stream; on demand when `shards` is None."""

    kind = "stream"
    family = "stream"
    shaping = ("shards",)
    publishable = True
    name: str
    shards: int | None = 1


@_declaration
class Change(Batched):
    """The change feed of a DynamoDB table, which the construct is given in `sources=`."""

    kind = "change"
    family = "stream"
    fixed_keys = ("INSERT", "MODIFY", "REMOVE")
    table: str

    @property
    def name(self) -> str:
        return self.table


@_declaration
class Call(Source):
    """A source that invokes the function with one message."""

    family = "call"

    @property
    def resource(self) -> None:
        return None

    @property
    def private(self) -> bool:
        return True


@_declaration
class Schedule(Call):
    """A `cron(...)`, `rate(...)` or `at(...)` expression of EventBridge Scheduler."""

    kind = "schedule"
    selectors = ("expression", "timezone", "detail")
    expression: str
    timezone: str = "UTC"
    detail: Any = None
    _: KW_ONLY
    max_attempts: int = 3

    @property
    def name(self) -> str:
        return "schedules"

    @property
    def label(self) -> str:
        return f'schedule "{self.expression}"' if self.expression else "schedule"

    def route_key(self, key: str | None) -> str:
        if key is None:
            raise RegistryError(f'{self!r} needs a key, which names the schedule. Add one, such as "Report.Nightly".')
        return key


@_declaration
class Invoke(Call):
    """Direct calls of the function. The handler's result is the response."""

    kind = "invoke"
    _: KW_ONLY
    default_key: str | None = None

    @property
    def name(self) -> str:
        return "invoke"


DEFAULT_QUEUE = Queue("default")
UNSCHEDULED = Schedule("")
"""The source of a `scheduled_registry` key whose expression has to come from `schedules=`."""
