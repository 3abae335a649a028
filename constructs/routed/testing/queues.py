"""An SQS queue."""

from collections import deque
from collections.abc import Collection, Generator
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import Any

from routed.dead_letters.model import DeadLetter
from routed.dead_letters.reading import from_message
from routed.offline import ACCOUNT, REGION
from routed.registry.source import Source
from routed.runtime.wires.base import wire_class
from routed.testing.chain import START, Chain
from routed.testing.clock import Chaos, Clock

DEDUPLICATION_SECONDS = 300
MAX_EVENT_BYTES = 6_000_000


@dataclass(eq=False, slots=True)
class Stored:
    message: dict[str, Any]
    """As boto3 receives it."""
    chain: Chain
    receives: int = 0
    visible_at: float = 0
    deleted: bool = False
    repeated: bool = False


@dataclass(eq=False, slots=True)
class Group:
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
        self._groups: dict[str, Group] = {}
        self._ready: deque[Group] = deque()
        self._hidden: list[tuple[float, int, Group]] = []
        self._seen: dict[str, tuple[float, str]] = {}

    def send(self, entry: dict[str, Any], chain: Chain = START) -> str:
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
        stored = Stored(message | {"MessageAttributes": entry.get("MessageAttributes", {})}, chain)
        self._put(stored, entry.get("DelaySeconds", 0))
        return message_id

    def receive(self, count: int, visibility: int, chaos: Chaos) -> list[tuple[Group, list[Stored]]]:
        while self._hidden and self._hidden[0][0] <= self._clock.seconds:
            self._ready.append(heappop(self._hidden)[2])
        received, room = [], MAX_EVENT_BYTES
        while self._ready and count and room > 0:
            self._ready.rotate(-(index := chaos.pick(len(self._ready))))
            group, taken = self._ready.popleft(), []
            self._ready.rotate(index)
            while group.messages and count and room > 0:
                stored = group.messages.popleft()
                if self.dead_letters and stored.receives >= self.max_receives:
                    self.dead_letters._put(stored)
                    continue
                stored.receives += 1
                stored.visible_at = self._clock.seconds + visibility
                self.in_flight[stored.message["MessageId"]] = stored
                taken.append(stored)
                count, room = count - 1, room - len(stored.message["Body"])
            received.append((group, taken))
        return received

    def release(self, group: Group, taken: list[Stored], free_at: float) -> None:
        """Put back what was not deleted. The group is blocked until `free_at`, and until all that is visible again."""
        for stored in taken:
            del self.in_flight[stored.message["MessageId"]]
        kept = [stored for stored in taken if not stored.deleted]
        group.messages.extendleft(reversed(kept))
        if not group.messages:
            del self._groups[group.name]
        elif (free_at := max([free_at, *(stored.visible_at for stored in kept)])) > self._clock.seconds or kept:
            heappush(self._hidden, (free_at, self._clock.serial(), group))
        else:
            self._ready.append(group)

    def next_due(self) -> float | None:
        return self._clock.seconds if self._ready else self._hidden[0][0] if self._hidden else None

    def waiting(self) -> list[Stored]:
        return [stored for group in self._groups.values() for stored in group.messages]

    def discard(self, ids: Collection[str]) -> None:
        """From a queue that nothing polls."""
        kept = [stored for stored in self.waiting() if stored.message["MessageId"] not in ids]
        self._groups, self._ready = {}, deque()
        for stored in kept:
            self._put(stored)

    def _put(self, stored: Stored, delay: int = 0) -> None:
        name = stored.message["Attributes"]["MessageGroupId"] if self.fifo else stored.message["MessageId"]
        if name not in self._groups:
            self._groups[name] = Group(name)
            if delay:
                heappush(self._hidden, (self._clock.seconds + delay, self._clock.serial(), self._groups[name]))
            else:
                self._ready.append(self._groups[name])
        self._groups[name].messages.append(stored)


class FakeQueueStore:
    """Unlike SQS, it shows all of a FIFO group."""

    unseen, missed = 0, False

    def __init__(self, queue: FakeQueue, source: Source) -> None:
        self._queue, self._source = queue, source
        self._removed: set[str] = set()

    def count(self) -> int:
        return len(self._queue.waiting())

    def read(self, size: int, seconds_each: float | None = None) -> Generator[list[DeadLetter], None, None]:
        try:
            yield from ([self._letter(stored)] for stored in self._queue.waiting())
        finally:
            self._queue.discard(self._removed)

    def remove(self, letters: list[DeadLetter]) -> int:
        self._removed.update(letter.id for letter in letters)
        return len(letters)

    def explain(self, letter: DeadLetter, reason: str) -> None:
        """A message cannot be changed."""

    def _letter(self, stored: Stored) -> DeadLetter:
        return from_message(stored.message, wire_class(self._source), self._source.layout)
