"""SQS, and Lambda's polling of it."""

from collections import deque
from dataclasses import dataclass, field, replace
from hashlib import md5
from heapq import heappop, heappush
from typing import Any

from routed.letters import EXHAUSTED, DeadLetter, as_record, copy_for_redrive, from_message
from routed.offline import ACCOUNT, REGION
from routed.plan.consumer import Consumer
from routed.testing.clock import Chaos, Clock
from routed.testing.function import Function
from routed.testing.responses import reported

DEDUPLICATION_SECONDS = 300
MAX_EVENT_BYTES = 6_000_000


@dataclass(eq=False, slots=True)
class Stored:
    message: dict[str, Any]
    """As boto3 receives it."""
    hops: int
    receives: int = 0
    visible_at: float = 0
    deleted: bool = False
    repeated: bool = False
    last_reason: str | None = None


@dataclass(eq=False, slots=True)
class Lane:
    """Messages that wait for each other: a FIFO group, or one message of a standard queue."""

    name: str
    messages: deque[Stored] = field(default_factory=deque)


class FakeQueue:
    def __init__(self, name: str, fifo: bool, clock: Clock, dead_letters: "FakeQueue | None" = None) -> None:
        self.name, self.fifo, self.dead_letters = name + ".fifo" * fifo, fifo, dead_letters
        self.arn = f"arn:aws:sqs:{REGION}:{ACCOUNT}:{self.name}"
        self.max_receives = 5
        self.in_flight: dict[str, Stored] = {}
        self._clock = clock
        self._lanes: dict[str, Lane] = {}
        self._ready: deque[Lane] = deque()
        self._hidden: list[tuple[float, int, Lane]] = []
        self._seen: dict[str, tuple[float, str]] = {}

    def send(self, entry: dict[str, Any], hops: int = 0) -> str:
        """Take an entry of SendMessageBatch, and return the message's id."""
        now, message_id = self._clock.seconds, self._clock.new_id()
        system = {"SentTimestamp": str(int(now * 1000)), "SenderId": ACCOUNT}
        system |= {name: entry[name] for name in ("MessageGroupId", "MessageDeduplicationId") if name in entry}
        if self.fifo:
            until, earlier = self._seen.get(entry["MessageDeduplicationId"], (0, ""))
            if now < until:
                return earlier
            self._seen[entry["MessageDeduplicationId"]] = now + DEDUPLICATION_SECONDS, message_id
            system["SequenceNumber"] = f"{self._clock.serial():020}"
        message = {"MessageId": message_id, "Body": entry["MessageBody"], "Attributes": system}
        self._put(Stored(message | {"MessageAttributes": entry.get("MessageAttributes", {})}, hops))
        return message_id

    def receive(self, count: int, visibility: int, chaos: Chaos) -> list[tuple[Lane, list[Stored]]]:
        while self._hidden and self._hidden[0][0] <= self._clock.seconds:
            self._ready.append(heappop(self._hidden)[2])
        received, room = [], MAX_EVENT_BYTES
        while self._ready and count and room > 0:
            self._ready.rotate(-(index := chaos.pick(len(self._ready))))
            lane, taken = self._ready.popleft(), []
            self._ready.rotate(index)
            while lane.messages and count and room > 0:
                stored = lane.messages.popleft()
                if self.dead_letters and stored.receives >= self.max_receives:
                    self.dead_letters._put(stored)
                    continue
                stored.receives += 1
                stored.visible_at = self._clock.seconds + visibility
                self.in_flight[stored.message["MessageId"]] = stored
                taken.append(stored)
                count, room = count - 1, room - len(stored.message["Body"])
            received.append((lane, taken))
        return received

    def release(self, lane: Lane, taken: list[Stored]) -> None:
        """Put back what was received and not deleted. The lane is blocked until all of that is visible again."""
        for stored in taken:
            del self.in_flight[stored.message["MessageId"]]
        kept = [stored for stored in taken if not stored.deleted]
        lane.messages.extendleft(reversed(kept))
        if not lane.messages:
            del self._lanes[lane.name]
        elif kept:
            heappush(self._hidden, (max(stored.visible_at for stored in kept), self._clock.serial(), lane))
        else:
            self._ready.append(lane)

    def next_due(self) -> float | None:
        return self._clock.seconds if self._ready else self._hidden[0][0] if self._hidden else None

    def waiting(self) -> list[Stored]:
        return [stored for lane in self._lanes.values() for stored in lane.messages]

    def drain(self) -> list[Stored]:
        waiting = self.waiting()
        self._lanes, self._ready, self._hidden = {}, deque(), []
        return waiting

    def _put(self, stored: Stored) -> None:
        name = stored.message["Attributes"]["MessageGroupId"] if self.fifo else stored.message["MessageId"]
        if name not in self._lanes:
            self._lanes[name] = Lane(name)
            self._ready.append(self._lanes[name])
        self._lanes[name].messages.append(stored)


class QueuePoller:
    def __init__(
        self, function: Function, consumer: Consumer, queue: FakeQueue, chaos: Chaos, failures: list[Any]
    ) -> None:
        self.function, self.consumer, self.queue = function, consumer, queue
        self._chaos, self._failures = chaos, failures
        queue.max_receives = consumer.max_attempts

    def next_due(self) -> float | None:
        return self.queue.next_due()

    def step(self) -> None:
        size = self._chaos.batch_size(self.consumer.batch_size)
        lanes = self.queue.receive(size, self.consumer.visibility, self._chaos)
        batch = {stored.message["MessageId"]: stored for _, taken in lanes for stored in taken}
        try:
            if batch:
                self._deliver(batch)
                for _, taken in lanes:
                    self._maybe_repeat(taken)
        finally:
            for lane, taken in lanes:
                self.queue.release(lane, taken)

    def dead_letters(self) -> list[DeadLetter]:
        assert self.queue.dead_letters is not None
        source, letters = self.consumer.source, []
        for stored in self.queue.dead_letters.waiting():
            letter = from_message(stored.message, source.kind, getattr(source, "default_key", None))
            last = stored.last_reason
            letters.append(replace(letter, reason=f"{EXHAUSTED}; the last: {last}") if last else letter)
        return letters

    def redrive(self) -> int:
        assert self.queue.dead_letters is not None
        waiting = self.queue.dead_letters.drain()
        for stored in waiting:
            self.queue.send(copy_for_redrive(stored.message, self.queue.fifo))
        return len(waiting)

    def _deliver(self, batch: dict[str, Stored]) -> None:
        noted = len(self._failures)
        event = {"Records": [self._record(stored) for stored in batch.values()]}
        response, error = self.function.invoke(event, max(stored.hops for stored in batch.values()))
        failed = None if error else reported(response, batch)
        for message_id, stored in batch.items():
            stored.deleted = stored.deleted or (failed is not None and message_id not in failed)
        for failure in self._failures[noted:]:
            batch[failure.id].last_reason = failure.reason
            batch[failure.id].repeated = True

    def _maybe_repeat(self, taken: list[Stored]) -> None:
        """As when a deletion is lost: the messages come again, in their order."""
        if taken and all(each.deleted and not each.repeated for each in taken) and self._chaos.repeats(self):
            for stored in taken:
                stored.deleted, stored.repeated, stored.visible_at = False, True, 0
                stored.receives -= 1

    def _record(self, stored: Stored) -> dict[str, Any]:
        record = as_record(stored.message)
        sent = record["attributes"]["SentTimestamp"]
        counts = {"ApproximateReceiveCount": str(stored.receives), "ApproximateFirstReceiveTimestamp": sent}
        return record | {
            "receiptHandle": record["messageId"],
            "attributes": record["attributes"] | counts,
            "md5OfBody": md5(record["body"].encode(), usedforsecurity=False).hexdigest(),
            "eventSource": "aws:sqs",
            "eventSourceARN": self.queue.arn,
            "awsRegion": REGION,
        }
