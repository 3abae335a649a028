"""The state of one invocation, and how log lines and publishers find it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Protocol, Self

from routed.registry.publisher import Publisher
from routed.registry.source import Source
from routed.runtime.claims import OpenClaims
from routed.runtime.decorators import Decorators
from routed.runtime.message import Message
from routed.runtime.provider import Failure, Provider
from routed.runtime.record import Record, flow_from
from routed.runtime.scope import Scope, SharedScope
from routed.runtime.timing import Deadline, Pacer


class EarlySettlement(Protocol):
    """What another thread can ask for while an invocation's records are running."""

    def time_out(self, lanes: "Sequence[Lane]") -> None:
        """Settle all that can be settled, because Lambda is about to stop the handlers that run on these lanes."""

    def release_early(self) -> None:
        """Let go of the records that are not running, so that they do not wait for a slow handler in a worker."""


class Reader(Protocol):
    def read(self, record: Record) -> Message: ...


class Invocation:
    """One batch of records, or one direct call, on one source. A `with` block marks it as running."""

    can_fail_single_records = True
    """Whether the host can retry some records and acknowledge others. If it cannot, the first failure ends the run."""
    is_alone = True
    """Whether no other invocation runs in the process at the same time."""
    settlement: EarlySettlement | None = None
    open_claims: OpenClaims | None = None
    """The idempotency keys that wait for `wrap` decorators to return, or for messages to be sent."""
    later_sends: Any = None
    """The function's `LaterSends`, if not all its publishers send at once."""
    courier: Any = None
    """With `later_sends`: the `Courier` of the records that are running."""
    pacer: Pacer | None = None
    """Only a source with a `rate` has one."""
    outbox_store: Any = None
    """Its `Store`, once it has used the outbox."""
    reader: Reader | None = None
    """The router of its source."""
    dead_letter_count = 0
    outbox_overdue: float | None = None
    """After a sweep that worked: the seconds by which the outbox's oldest row is overdue."""

    def __init__(
        self,
        source: Source,
        context: Any,
        deadline: Deadline,
        provider: Provider | None,
        destinations: Mapping[Publisher[Any], Source],
        decorators: Decorators | None,
    ) -> None:
        self.source = source
        self.context = context
        """What handlers get as their `context`."""
        self.deadline = deadline
        self.provider = provider
        self.destinations = destinations
        """The function's publishers. Each has its destination, with the options of the deployed stage."""
        self.decorators = decorators
        self.scope = Scope()
        """The services with the scope "invocation", except the shared services, which belong to a lane."""
        self.lanes = [Lane(self)]
        """The first lane is that of the calling thread."""
        self.failures: list[Failure] = []
        self.responses: list[tuple[Message, Any]] = []
        """On a source that responds: each handled message, with the response to it."""
        self.timings: dict[str | None, list[float]] = {}
        """If metrics are on: the milliseconds of each call, by the route's key."""

    @property
    def request_id(self) -> str:
        return str(getattr(self.context, "aws_request_id", ""))

    def flow_of(self, record: Record) -> str:
        """Return the flow of a record whose message is not at hand."""
        if self.reader is not None:
            with suppress(Exception):
                return self.reader.read(record.replacement or record).flow
        return flow_from(record.id + record.id_suffix)

    def __enter__(self) -> Self:
        self._token = current_lane.set(self.lanes[0])
        running.add(self)
        return self

    def __exit__(self, *error: object) -> None:
        running.remove(self)
        current_lane.reset(self._token)
        self.courier = self.outbox_store = None
        self.lanes = []  # They point back here. Without that cycle, a large event is freed at once.


class Lane:
    """Runs one attempt at a time. An invocation has one lane, and more if its source has `concurrency`."""

    def __init__(self, invocation: Invocation) -> None:
        self.invocation = invocation
        self.records: Sequence[Record] = ()
        """The records that the running work is for. They are the ones that fail if it times out."""
        self.message: Message | None = None
        """The message that is being validated or handled."""
        self.handler_name: str | None = None
        """The handler that is running, if one is."""
        self.shared_scopes: list[SharedScope] = []
        """The transactions whose users are not reported yet. All but the last have been rolled back."""
        self._has_started = False
        self._ms_left_at_start = invocation.deadline.total_ms
        self._is_out_of_time = False

    def current_message(self) -> Message | None:
        """Return the message that the calling code works on. In a `Batch.handling` block, that is the one item."""
        message = self.message
        if message is None or not message.items:
            return message
        index: int | None = message.payload.index_in_block()
        return message if index is None else message.items[index]

    def current_shared_scope(self) -> SharedScope:
        if not self.shared_scopes or self.shared_scopes[-1].error is not None:
            self.shared_scopes.append(SharedScope())
        return self.shared_scopes[-1]

    def may_start(self, reserve_ms: int = 0, messages: int = 1) -> bool:
        """Return whether there is time for another attempt, and if so, start to time it.

        The first attempt always may start. A later one needs time to be as slow as the slowest so far, and
        `reserve_ms` more. With a rate, it also needs time for the turns of its `messages`. After one refusal all are
        refused, so that no record overtakes one that was skipped.
        """
        deadline = self.invocation.deadline
        ms_left = self.time_last_attempt()
        is_too_late = ms_left <= deadline.slowest_ms + deadline.margin_ms + reserve_ms
        if (pacer := self.invocation.pacer) and not pacer.has_time_for(messages, deadline):
            is_too_late = True
        if self._has_started and (is_too_late or deadline.is_stopped):
            self._is_out_of_time = True
        self._has_started = True
        self._ms_left_at_start = ms_left
        return not self._is_out_of_time

    def time_last_attempt(self) -> int:
        """Tell the deadline if the attempt that has just ended was the slowest. Return the milliseconds left."""
        deadline = self.invocation.deadline
        ms_left = deadline.milliseconds_left()
        if self._has_started and self._ms_left_at_start - ms_left > deadline.slowest_ms:
            deadline.slowest_ms = self._ms_left_at_start - ms_left
        return ms_left

    def wait_for_turn(self, pacer: Pacer, turn: float, *, is_first_call: bool) -> None:
        """The wait before an attempt's first call is not a part of the attempt's time."""
        pacer.wait_until(turn)
        if is_first_call:
            self._ms_left_at_start = self.invocation.deadline.milliseconds_left()

    def restart_timing(self) -> None:
        """Let the next attempt start with no check of the time, unless one has been refused already.

        The time since the last attempt began is then not taken for that attempt's length.
        """
        self._has_started = False
        self._ms_left_at_start = self.invocation.deadline.milliseconds_left()

    def started_early(self) -> bool:
        """Return whether the running attempt had most of the time-out. Only then is a time-out its own failure."""
        return self._ms_left_at_start >= 0.8 * self.invocation.deadline.total_ms


current_lane: ContextVar[Lane | None] = ContextVar("routed_lane", default=None)
running: set[Invocation] = set()
"""The running invocations. The watchdog needs them, and so does a handler's thread that has no copy of the context."""
is_host_thread: ContextVar[bool] = ContextVar("routed_host", default=False)
"""It is true on a worker's own threads, which never work for an invocation unless their context says so."""


def possible_lanes() -> list[Lane]:
    """Return the lane that the calling code works for. If its context does not say, return one of each invocation."""
    lane = current_lane.get()
    if lane is not None and lane.invocation in running:
        return [lane]
    if is_host_thread.get():
        return []
    return [lane for invocation in tuple(running) for lane in invocation.lanes[:1]]
