"""Dead letters in an SQS queue: those of queue-backed sources, and failed schedule ticks."""

import json
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from email.utils import parsedate_to_datetime
from typing import Any

from botocore.exceptions import ClientError

from routed.cli.deployed import DeployedSource, Deployment
from routed.cli.output import note
from routed.cli.store import Advance, Outcome, Pace, Wanted
from routed.letters import DeadLetter, copy_for_redrive, from_message
from routed.runtime.aws import error_code
from routed.runtime.batching import SQS_BYTES, SQS_ENTRIES, batches, message_size

LEASE_SECONDS = 15
"""How long a run that is killed keeps the messages in its hand from the next run."""
_READ_PER_SECOND = 25
_LONGEST_HOLD = 11 * 3600
_COUNTS = ("ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible")
Message = dict[str, Any]
Resolve = Callable[[list[tuple[Message, DeadLetter]]], Iterable[tuple[Message, str | None]]]
"""Tries a batch, and gives each message with why it must stay, or None if it may go."""


def queue_counts(deployment: Deployment, arn: str) -> tuple[int, int]:
    """Waiting and in flight."""
    found = deployment.sqs("get_queue_attributes", arn, AttributeNames=list(_COUNTS))["Attributes"]
    return int(found[_COUNTS[0]]), int(found[_COUNTS[1]])


class QueueStore:
    def __init__(self, deployment: Deployment, source: DeployedSource, arn: str) -> None:
        self._deployment, self._source, self._arn = deployment, source, arn
        self._fifo = arn.endswith(".fifo")
        self._held: dict[str, Message] = {}
        """Received and not deleted. SQS has no way to look but to hide a message, and to show it again afterwards."""
        self._stopped_groups: set[str | None] = set()
        self._removed = self.unseen = 0

    def count(self) -> int:
        return sum(queue_counts(self._deployment, self._arn))

    def letters(self, advance: Advance) -> Generator[DeadLetter, None, None]:
        with closing(self._receive(SQS_ENTRIES, None, 0)) as received:
            for batch in received:
                advance(len(batch))
                yield from map(self._letter, batch)

    def redrive(self, wanted: Wanted, pace: Pace, advance: Advance) -> Outcome:
        gap = 1 / pace.rate if pace.rate else 0
        if self._source.kind == "schedule":
            settings = self._deployment.call(
                "lambda", "get_function_configuration", FunctionName=self._source.lambda_name
            )
            return self._remove(wanted, self._invoke, pace, advance, 1, gap + settings["Timeout"])
        size = min(SQS_ENTRIES, max(int(pace.rate or SQS_ENTRIES), 1))
        return self._remove(wanted, self._send_back, pace, advance, size, gap)

    def purge(self, wanted: Wanted, advance: Advance) -> Outcome:
        """Not PurgeQueue, which also deletes whatever arrives in the next minute."""
        return self._remove(
            wanted, lambda batch: [(each, None) for each, _ in batch], Pace(None), advance, SQS_ENTRIES, 0
        )

    def _remove(
        self, wanted: Wanted, resolve: Resolve, pace: Pace, advance: Advance, size: int, seconds_each: float
    ) -> Outcome:
        outcome = Outcome()
        with closing(self._receive(size, LEASE_SECONDS + int(size * seconds_each), seconds_each)) as received:
            for batch in received:
                chosen = [(message, letter) for message in batch if wanted(letter := self._letter(message))]
                pace.wait(len(chosen))
                results = list(resolve(chosen))
                outcome.kept.update(cause for _, cause in results if cause)
                done = [message for message, cause in results if cause is None]
                deleted = self._each("delete_message_batch", done)
                for message in deleted:
                    del self._held[message["MessageId"]]
                outcome.removed = self._removed = self._removed + len(deleted)
                outcome.kept.update(["it could not be deleted"] * (len(done) - len(deleted)))
                advance(len(batch))
        return outcome

    def _receive(self, size: int, lease: int | None, seconds_each: float) -> Generator[list[Message], None, None]:
        """Each message that was there at the start, once. Later ones are left, so that it ends if they fail again."""
        answer = self._deployment.sqs("get_queue_attributes", self._arn, AttributeNames=list(_COUNTS))
        visible, hidden = (int(answer["Attributes"][name]) for name in _COUNTS)
        cutoff = parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"]).timestamp() + 1
        if lease:
            time.sleep(1)  # SQS's clock is read to the second, and every copy must be sent after the cutoff.
        total, seen, passed_over = visible + hidden, set[str](), 0
        hold = min(LEASE_SECONDS + int(total * (1 / _READ_PER_SECOND + seconds_each)), _LONGEST_HOLD)
        patience = time.monotonic() + (max(hold, lease or 0) + 5 if hidden else 0)
        if hidden:
            note(f"{hidden} dead letters of {self._source.label} are in another reader's hands; waiting for them too.")
        reached = removed_before = 0
        try:
            while passed_over <= 12 * total + 1000:
                batch = self._poll(size, lease or hold)
                fresh = [each for each in batch if each["MessageId"] not in seen]
                old = [each for each in fresh if int(each["Attributes"]["SentTimestamp"]) < cutoff * 1000]
                seen.update(each["MessageId"] for each in fresh)
                reached, passed_over = reached + len(old), passed_over + len(batch) - len(old)
                if old:
                    yield old
                if lease:
                    self._each("change_message_visibility_batch", self._still_held(batch), VisibilityTimeout=hold)
                if batch or (time.monotonic() < patience and self._others_hold_any()):
                    continue
                # A FIFO group shows nothing behind held messages; once some have gone, its next ten reach further.
                if not (self._fifo and self._held and reached < total and self._removed > removed_before):
                    break
                removed_before = self._removed
                self._release()
            blocked = (self._fifo and self._held) or (hidden and self._others_hold_any())
            self.unseen = max(total - reached, 0) if blocked else 0
        finally:
            self._release()

    def _release(self) -> None:
        self._each("change_message_visibility_batch", list(self._held.values()), VisibilityTimeout=0)
        self._held.clear()

    def _others_hold_any(self) -> bool:
        return queue_counts(self._deployment, self._arn)[1] > len(self._held)

    def _still_held(self, batch: list[Message]) -> list[Message]:
        return [each for each in batch if each["MessageId"] in self._held]

    def _poll(self, size: int, visibility: int) -> list[Message]:
        batch: list[Message] = self._deployment.sqs(
            "receive_message",
            self._arn,
            MaxNumberOfMessages=size,
            VisibilityTimeout=visibility,
            WaitTimeSeconds=1,  # A short poll asks only some of SQS's servers, and can come back empty too early.
            AttributeNames=["All"],
            MessageAttributeNames=["All"],
        ).get("Messages", [])
        self._held |= {
            each["MessageId"]: {name: each[name] for name in ("MessageId", "ReceiptHandle")} for each in batch
        }
        return batch

    def _letter(self, message: Message) -> DeadLetter:
        return from_message(message, self._source.kind, self._source.default_key)

    def _each(self, operation: str, messages: list[Message], **values: Any) -> list[Message]:
        """Those for which it succeeded."""
        done = []
        for batch in batches(messages, SQS_ENTRIES):
            entries = [{"Id": str(n), "ReceiptHandle": each["ReceiptHandle"], **values} for n, each in enumerate(batch)]
            done += [
                batch[int(each["Id"])]
                for each in self._deployment.sqs(operation, self._arn, Entries=entries).get("Successful", ())
            ]
        return done

    def _send_back(self, chosen: list[tuple[Message, DeadLetter]]) -> Iterable[tuple[Message, str | None]]:
        assert self._source.queue is not None
        copies = [(message, copy_for_redrive(message, self._fifo)) for message, _ in chosen]
        # One at a time on FIFO: in a batch, an entry that fails is overtaken by those after it.
        for batch in batches(copies, 1 if self._fifo else SQS_ENTRIES, SQS_BYTES, _size):
            group = batch[0][1].get("MessageGroupId")
            if self._fifo and group in self._stopped_groups:
                yield batch[0][0], "an earlier message of its group was not accepted"
                continue
            entries = [entry | {"Id": str(index)} for index, (_, entry) in enumerate(batch)]
            answer = self._deployment.sqs("send_message_batch", self._source.queue, Entries=entries)
            accepted = {int(each["Id"]) for each in answer.get("Successful", ())}
            codes = {int(each["Id"]): each.get("Code") for each in answer.get("Failed", ())}
            if len(accepted) < len(batch):
                self._stopped_groups.add(group)
            for index, (message, _) in enumerate(batch):
                yield message, None if index in accepted else f"its copy was refused: {codes.get(index)}"

    def _invoke(self, chosen: list[tuple[Message, DeadLetter]]) -> Iterable[tuple[Message, str | None]]:
        for message, letter in chosen:
            if letter.replay is None:
                yield message, "it holds no event"
                continue
            try:
                _, error = self._deployment.invoke(self._source, json.dumps(letter.replay).encode())
            except ClientError as refused:
                error = error_code(refused)
            yield message, error and f"it failed again: {error}"


def _size(copy: tuple[Message, dict[str, Any]]) -> int:
    return message_size(copy[1]["MessageBody"], copy[1]["MessageAttributes"])
