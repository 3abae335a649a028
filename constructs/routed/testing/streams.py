"""Lambda's reading of a stream or a change feed: checkpoints, bisection and the failure destination."""

import json
from collections import deque
from typing import Any, NamedTuple

from routed.letters import DeadLetter, from_failure_object, replay_order
from routed.plan.consumer import Consumer
from routed.runtime.failure_objects import failure_object, sequence_number
from routed.runtime.stream_batch import REPLAY
from routed.testing.clock import Chaos, Clock
from routed.testing.function import Function
from routed.testing.responses import reported


class _Batch(NamedTuple):
    records: list[Any]
    hops: int
    retries: int = 0
    repeated: bool = False


class StreamPoller:
    def __init__(self, function: Function, consumer: Consumer, clock: Clock, chaos: Chaos) -> None:
        self.function, self.consumer, self._clock, self._chaos = function, consumer, clock, chaos
        self.bucket: dict[str, bytes] = {}
        self._shards: dict[int, deque[tuple[Any, int]]] = {}
        self._begun: list[_Batch] = []
        """A stack: the batch in hand, and the later halves of those that were split."""

    def append(self, shard: int, record: Any, hops: int) -> None:
        self._shards.setdefault(shard, deque()).append((record, hops))

    def next_due(self) -> float | None:
        return self._clock.seconds if self._begun or self._shards else None

    def step(self) -> None:
        batch = self._begun.pop() if self._begun else self._read()
        records, ids = batch.records, [sequence_number(record) for record in batch.records]
        response, error = self.function.invoke({"Records": records}, batch.hops)
        failed = None if error else reported(response, set(ids))
        if failed is not None and not failed:
            if not batch.repeated and self._chaos.repeats(self):  # As when a checkpoint is lost.
                self._begun.append(batch._replace(repeated=True))
            return
        checkpoint = min(map(ids.index, failed)) if failed else 0
        if checkpoint:
            self._begun.append(batch._replace(records=records[checkpoint:]))
        elif failed is None and len(records) > 1:
            half = len(records) // 2
            self._begun += [batch._replace(records=records[half:]), batch._replace(records=records[:half])]
        elif batch.retries < self.consumer.retries:
            self._begun.append(batch._replace(retries=batch.retries + 1))
        else:
            request = {"condition": "RetryAttemptsExhausted", "approximateInvokeCount": batch.retries + 1}
            name, body = failure_object(records, request, "harness")
            self.bucket[name] = json.dumps(body).encode()

    def dead_letters(self) -> list[DeadLetter]:
        default_key = getattr(self.consumer.source, "default_key", None)
        letters = (each for name, data in self.bucket.items() for each in from_failure_object(name, data, default_key))
        return sorted(letters, key=replay_order)

    def redrive(self) -> int:
        letters, held = self.dead_letters(), set()
        self.bucket.clear()
        for letter in letters:
            reason = letter.reason
            if letter.group not in held:
                response, _ = self.function.invoke({"Records": [letter.replay], REPLAY: True})
                if not response["batchItemFailures"]:
                    continue
                reason = response["reason"]
                held.update([] if response["permanent"] else [letter.group])
            name, body = failure_object([letter.replay], {}, "harness")
            self.bucket[name] = json.dumps(body | {"routed": {"reason": reason}}).encode()
        return len(letters)

    def _read(self) -> _Batch:
        shard = next(iter(self._shards))
        waiting = self._shards.pop(shard)
        taken = [waiting.popleft() for _ in range(min(len(waiting), self._chaos.batch_size(self.consumer.batch_size)))]
        if waiting:
            self._shards[shard] = waiting
        return _Batch([record for record, _ in taken], max(hops for _, hops in taken))
