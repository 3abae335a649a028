"""What the host asks of a provider, and how it finds one."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any, NamedTuple, Protocol

from routed.registry.errors import RoutedError, quoted
from routed.registry.event_registry import EventRegistry
from routed.runtime.aws.wiring import Wiring
from routed.runtime.context import Invocation
from routed.runtime.provider import Failure, Provider

GROUP = "routed.providers"
_SHIPPED = {"sqs": "routed.work.sqs:SqsBroker"}
"""A function's assets have no metadata in which to find it."""
Delays = Sequence[tuple[Any, float]]


class WorkError(RoutedError):
    """The worker cannot start."""


class MalformedUrl(WorkError):
    """As against a broker that is away."""


class Settings(NamedTuple):
    url: str
    function: str
    stack: str | None = None
    lease: int = 30
    """Seconds for which a message is kept from other workers, unless that is renewed."""


class Feed(Protocol):
    """One source's messages, as records in the form in which Lambda delivers SQS's. Any call may raise."""

    most: int
    """Of records in one batch, unless the source says."""

    def receive(self, count: int, seconds: float) -> list[Any]:
        """Lease up to `count`, waiting up to `seconds` for the first."""

    def extend(self, records: Sequence[Any]) -> None: ...

    def acknowledge(self, records: Sequence[Any]) -> None: ...

    def retry_after(self, delays: Delays) -> None: ...

    def give_back(self, delays: Delays) -> None:
        """As `retry_after`, for records that have not run: the delivery is not to count as an attempt."""

    def renew(self, records: Sequence[Any]) -> list[Any]: ...

    def dead_letter(self, failures: Sequence[Failure]) -> list[Failure]: ...

    def attempts_allowed(self) -> int | None: ...


class Broker(Protocol):
    """The class that an entry point names. It is made with `Settings`, before the registry is imported."""

    environment: Mapping[str, str]
    """For the handlers, where the process has no such variable."""
    wiring: Wiring
    """Its `sources` have the name that ends each feed's `eventSourceARN`."""

    def open(self, registries: Sequence[EventRegistry], only: Collection[str]) -> Mapping[str, Feed]:
        """By source: all, or `only` those. Raises WorkError for whatever it cannot serve."""

    def provider(self, invocation: Invocation) -> Provider: ...

    def close(self) -> None: ...


def scheme_of(url: str) -> str:
    """Never a part of a login."""
    return (url if "://" in url else url.rpartition("@")[2]).partition(":")[0]


def check_target(provider: str | None, stack: str | None) -> None:
    """Either may come from the environment, where it is easily forgotten."""
    if stack and provider not in (None, "sqs"):
        raise WorkError(
            f'both the stack "{stack}" and the provider "{scheme_of(str(provider))}" are given, perhaps by '
            "ROUTED_STACK or ROUTED_PROVIDER. Unset one, or add --provider sqs."
        )


def broker_class(url: str) -> Callable[[Settings], Broker]:
    scheme, known = scheme_of(url), _SHIPPED | {each.name: each.value for each in entry_points(group=GROUP)}
    if scheme not in known:
        raise WorkError(f'there is no provider "{scheme}". There are {quoted(sorted(known))}, as in nats://HOST:PORT.')
    try:
        found: Callable[[Settings], Broker] = resolve_name(known[scheme])
    except ModuleNotFoundError as error:
        raise WorkError(
            f'the provider "{scheme}" needs "{error.name}". Install it, or its extra: [{error.name}].'
        ) from None
    return found


def unknown_sources(only: Collection[str], known: Collection[str]) -> Iterator[str]:
    for name in (each for each in only if each not in known):
        yield f'--source names "{name}", but the function has {quoted(sorted(known))}.'


def leaving_out(servable: Collection[str]) -> str:
    """The remedy for a source that cannot be served."""
    return f"Leave it out, with {' '.join(f'--source {each}' for each in sorted(servable))}." if servable else ""
