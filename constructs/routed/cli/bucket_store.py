"""Dead letters in a failure bucket: the records of streams and change feeds, one or more to an object."""

import json
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

from botocore.exceptions import ClientError

from routed.cli.deployed import DeployedSource, Deployment
from routed.cli.store import Advance, Outcome, Pace, Wanted
from routed.letters import DeadLetter, from_failure_object, replay_order
from routed.runtime.aws import error_code
from routed.runtime.failure_objects import failure_object
from routed.runtime.stream_batch import REPLAY

_SAVE_SECONDS = 2


@dataclass(eq=False)
class _Object:
    name: str
    data: bytes
    letters: dict[int, DeadLetter]


class BucketStore:
    def __init__(self, deployment: Deployment, source: DeployedSource, bucket: str) -> None:
        self._deployment, self._source, self._bucket = deployment, source, bucket
        self.unseen = 0

    def count(self) -> int:
        return sum(len(each.letters) for each in self._objects)

    def letters(self, advance: Advance) -> Generator[DeadLetter, None, None]:
        for _, _, letter in self._in_order():
            advance(1)
            yield letter

    def redrive(self, wanted: Wanted, pace: Pace, advance: Advance) -> Outcome:
        """To the function, since the stream's other consumers have seen these records."""
        stopped: set[str | None] = set()
        replayed: set[str] = set()
        reasons: dict[str, str] = {}

        def replay(letter: DeadLetter) -> str | None:
            if letter.replay is None:
                return letter.reason
            if letter.group in stopped:
                return "an earlier record with its partition key failed again"
            if (event := json.dumps({"Records": [letter.replay], REPLAY: True})) in replayed:  # It was stored twice.
                return None
            pace.wait(1)
            try:
                response, error = self._deployment.invoke(self._source, event.encode())
            except ClientError as refused:
                response, error = {}, error_code(refused)
            if not error and response == {"batchItemFailures": []}:
                replayed.add(event)
                return None
            answer = response if isinstance(response, dict) else {}
            if not answer.get("permanent"):  # As on the live stream, a rejected record holds up no other.
                stopped.add(letter.group)
            reasons[letter.id] = str(error or answer.get("reason"))
            return f"it failed again: {reasons[letter.id]}"

        outcome = self._remove(wanted, replay, advance)
        for holder in self._objects:  # An object has one reason, so only one with a single record gets the new one.
            left = list(holder.letters.values())
            if len(left) == 1 and reasons.get(left[0].id, left[0].reason) != left[0].reason:
                self._save(holder, routed={"reason": reasons[left[0].id], "key": left[0].key})
        return outcome

    def purge(self, wanted: Wanted, advance: Advance) -> Outcome:
        return self._remove(wanted, lambda letter: None, advance)

    def _remove(self, wanted: Wanted, resolve: Callable[[DeadLetter], str | None], advance: Advance) -> Outcome:
        outcome, changed, saved_at = Outcome(), set[_Object](), time.monotonic()
        try:
            for holder, index, letter in self._in_order():
                advance(1)
                if not wanted(letter):
                    continue
                if cause := resolve(letter):
                    outcome.kept[cause] += 1
                    continue
                del holder.letters[index]
                changed.add(holder)
                outcome.removed += 1
                if not holder.letters or time.monotonic() > saved_at + _SAVE_SECONDS:
                    while changed:
                        self._save(changed.pop())
                    saved_at = time.monotonic()
        finally:
            for holder in changed:
                self._save(holder)
        return outcome

    def _save(self, holder: _Object, **changes: object) -> None:
        """Write the object again with the records that are left, or delete it."""
        if not holder.letters:
            self._deployment.call("s3", "delete_object", Bucket=self._bucket, Key=holder.name)
            return
        _, rest = failure_object([letter.replay for letter in holder.letters.values()], {}, "")
        body = json.loads(holder.data) | {name: rest[name] for name in rest if name == "payload" or "BatchInfo" in name}
        self._deployment.call(
            "s3", "put_object", Bucket=self._bucket, Key=holder.name, Body=json.dumps(body | changes).encode()
        )

    def _in_order(self) -> list[tuple[_Object, int, DeadLetter]]:
        everything = [(holder, index, letter) for holder in self._objects for index, letter in holder.letters.items()]
        return sorted(everything, key=lambda each: replay_order(each[2]))

    @cached_property
    def _objects(self) -> list[_Object]:
        client = self._deployment.client("s3")

        def read(name: str) -> _Object:
            data = client.get_object(Bucket=self._bucket, Key=name)["Body"].read()
            return _Object(name, data, dict(enumerate(from_failure_object(name, data, self._source.default_key))))

        listed = self._deployment.every("s3", "list_objects_v2", "Contents", Bucket=self._bucket)
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(read, [each["Key"] for each in listed]))
