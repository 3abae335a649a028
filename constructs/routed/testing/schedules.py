"""Scheduler, and the retries of Lambda's asynchronous invocations."""

import json
from collections.abc import Iterator
from datetime import datetime
from heapq import heappop, heappush
from typing import Any

from routed.letters import DeadLetter, from_message
from routed.plan.consumer import Consumer, schedule_input
from routed.plan.expressions import runs
from routed.registry.sources import UNSCHEDULED, Schedule
from routed.runtime.transports.schedule import BY_HAND
from routed.testing.clock import Chaos, Clock
from routed.testing.function import Function

RETRY_DELAYS = (60, 120)


class Scheduler:
    def __init__(self, function: Function, consumer: Consumer, clock: Clock, chaos: Chaos) -> None:
        self.function, self.consumer, self._clock, self._chaos = function, consumer, clock, chaos
        self._ticks: list[tuple[float, str, Iterator[datetime]]] = []
        self._events: list[tuple[float, int, Any, int, bool]] = []
        self._failed: list[DeadLetter] = []
        for key, schedule in function.plan.active_schedules():
            self._plan_tick(key, runs(schedule, clock.now))

    def fire(self, key: str, prefix: str = BY_HAND) -> None:
        route = self.consumer.route_for(key)
        schedule = route.source if route and isinstance(route.source, Schedule) else UNSCHEDULED
        text = schedule_input(key, schedule).replace("<aws.scheduler.execution-id>", prefix + self._clock.new_id())
        self._enqueue(json.loads(text.replace("<aws.scheduler.scheduled-time>", self._clock.stamp())))

    def next_due(self) -> float | None:
        return min((heap[0][0] for heap in (self._ticks, self._events) if heap), default=None)

    def step(self) -> None:
        if not (self._events and self._events[0][0] <= self._clock.seconds):
            _, key, times = heappop(self._ticks)
            self._plan_tick(key, times)
            return self.fire(key, "")
        _, _, event, retries, repeated = heappop(self._events)
        _, error = self.function.invoke(event)
        if error is None:
            if not repeated and self._chaos.repeats(self):
                self._enqueue(event, repeated=True)
        elif retries < self.consumer.retries:
            self._enqueue(event, RETRY_DELAYS[retries], retries + 1, repeated)
        else:
            about = {"errorType": type(error).__name__, "errorMessage": str(error)}
            body = json.dumps({"requestPayload": event, "responsePayload": about})
            self._failed.append(from_message({"MessageId": self._clock.new_id(), "Body": body}, "schedule"))
        return None

    def dead_letters(self) -> list[DeadLetter]:
        return list(self._failed)

    def redrive(self) -> int:
        letters = self._failed
        self._failed = [letter for letter in letters if self.function.invoke(letter.replay)[1]]
        return len(letters)

    def _plan_tick(self, key: str, times: Iterator[datetime]) -> None:
        if time := next(times, None):
            heappush(self._ticks, (time.timestamp(), key, times))

    def _enqueue(self, event: Any, delay: int = 0, retries: int = 0, repeated: bool = False) -> None:
        heappush(self._events, (self._clock.seconds + delay, self._clock.serial(), event, retries, repeated))
