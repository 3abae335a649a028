"""One pass over a queue. SQS has no way to look but to hide each message, and to show it again afterwards."""

import time
from collections.abc import Generator
from email.utils import parsedate_to_datetime
from typing import Any

from routed.cli.deployed import Deployment
from routed.cli.output import note
from routed.runtime.batching import SQS_ENTRIES, batches

LEASE_SECONDS = 15
"""How long a run that is killed keeps the messages in its hand from the next run."""
_READ_PER_SECOND = 25
_LONGEST_HOLD = 11 * 3600
_COUNTS = ("ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible")
Message = dict[str, Any]


def queue_counts(deployment: Deployment, arn: str) -> tuple[int, int]:
    """Waiting and in flight."""
    found = deployment.sqs("get_queue_attributes", arn, AttributeNames=list(_COUNTS))["Attributes"]
    return int(found[_COUNTS[0]]), int(found[_COUNTS[1]])


class QueueReader:
    def __init__(self, deployment: Deployment, arn: str) -> None:
        self._deployment, self._arn, self._fifo = deployment, arn, arn.endswith(".fifo")
        self._held: dict[str, Message] = {}
        """Received and not deleted."""
        self._removed = 0
        self.unseen = 0
        """After a pass: about how many messages it could not reach."""

    def delete(self, messages: list[Message]) -> int:
        """How many are gone."""
        deleted = self._each("delete_message_batch", messages)
        for message in deleted:
            del self._held[message["MessageId"]]
        self._removed += len(deleted)
        return len(deleted)

    def receive(self, size: int, lease: int | None, seconds_each: float) -> Generator[list[Message], None, None]:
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
            note(f"{hidden} dead letters are in another reader's hands; waiting for them too.")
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
