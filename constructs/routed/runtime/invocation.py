"""The state of one invocation: its time, its failures and its calls to AWS."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any

from routed.registry.errors import DispatchError, PublishError
from routed.registry.publisher import Publisher, outlet
from routed.runtime.aws import Aws
from routed.runtime.cursor import Cursor, current, install_log_context, latest
from routed.runtime.watchdog import watchdog
from routed.runtime.wiring import Wiring, destination_id

if TYPE_CHECKING:
    from routed.runtime.failures import Failure
    from routed.runtime.transports import Transport

MAX_MARGIN_MS = 2000
MAX_CALL_SECONDS = 10.0
_NO_DEADLINE_MS = 900_000


class Invocation:
    def __init__(
        self, transport: "Transport", identify: Callable[[Any], str], context: Any, wiring: Wiring | None, aws: Aws
    ) -> None:
        self.transport, self.source, self.identify = transport, transport.source, identify
        self.context: Any = context
        self.handle: Callable[[Any, Cursor], Any] = transport.handle
        self.wiring, self.aws = wiring, aws
        self.failures: list[Failure] = []
        self.timings: dict[str | None, list[float]] = {}
        self.stored = 0
        """How many messages the dispatcher itself has dead-lettered."""
        self.on_overrun: Callable[[], None] | None = None
        self.cursor = Cursor(self)
        self.cursors = [self.cursor]
        self.slowest = 0

        self.remaining: Callable[[], int] = getattr(context, "get_remaining_time_in_millis", _no_deadline)
        self.allowed = self.remaining()
        if not isinstance(self.allowed, int | float):
            self.remaining, self.allowed = _no_deadline, _NO_DEADLINE_MS
        self.margin = min(self.allowed // 20 + 20, MAX_MARGIN_MS)
        """Milliseconds kept for storing dead letters and answering."""

    @property
    def request_id(self) -> str:
        return str(getattr(self.context, "aws_request_id", ""))

    def run(self, work: Callable[[], Any]) -> Any:
        """Call `work` with the log context, the publishers' outlet and the watchdog in place."""
        install_log_context()
        outer = latest.cursor, outlet.send, watchdog.watched
        token = current.set(self.cursor)
        latest.cursor, outlet.send = self.cursor, self._publish
        if self.remaining is not _no_deadline and self.allowed > self.margin:
            watchdog.watch(self, (self.allowed - self.margin) / 1000)
        try:
            return work()
        finally:
            latest.cursor, outlet.send, watchdog.watched = outer
            current.reset(token)
            if self.wiring is not None and (self.failures or self.timings):
                self.aws.record(self)

    def paced(self, records: Iterable[Any], cursor: Cursor) -> Iterator[Any]:
        """Yield the first record, then each next one while the time left exceeds the slowest so far plus the margin."""
        remaining = self.remaining
        before = remaining()
        short = before <= self.slowest + self.margin
        # Lambda's own context counts real milliseconds, and asking it costs a tenth of a small record's validation.
        counts_real_time = type(self.context).__module__.startswith("awslambdaric")
        ask_at = monotonic() + 0.001 if counts_real_time and not short else 0.0
        for record in records:
            cursor.record = record
            yield record
            if ask_at and monotonic() < ask_at:
                continue
            now = remaining()
            if now != before or short:
                self.slowest = max(self.slowest, before - now)
                if now <= self.slowest + self.margin:
                    break
                before, ask_at = now, ask_at and monotonic() + 0.001
        cursor.record = None

    def fail(self, cursor: Cursor, error: Exception) -> "Failure":
        """Log and count the failure of the cursor's message."""
        from routed.runtime.failures import note

        failure = note(cursor, error)
        self.failures.append(failure)
        return failure

    def call(self, service: str, operation: str, region: str | None = None, /, **params: Any) -> Any:
        """Call AWS, within the time that is left."""
        seconds = min((self.remaining() - self.margin / 10) / 1000, MAX_CALL_SECONDS)
        if seconds <= 0:
            raise TimeoutError
        return self.aws.call(service, operation, params, region, seconds)

    def _publish(self, publisher: Publisher[Any], payloads: Sequence[Any], group: str | None) -> None:
        from routed.runtime.publishing import publish

        arn = self.wiring.destinations.get(destination_id(publisher.source)) if self.wiring else None
        if not arn:
            raise PublishError(
                f"{publisher.where}: {publisher.source.label} has no address here. Call publishes on the registry "
                "that registry.py exposes, and run it under RoutedFunction or routed.testing.Harness."
            )
        publish(self, arn, publisher, payloads, group)


def out_of_time(count: int) -> DispatchError:
    return DispatchError(f"time ran out with {count} messages not started, and this mapping reads no report")


def _no_deadline() -> int:
    return _NO_DEADLINE_MS
