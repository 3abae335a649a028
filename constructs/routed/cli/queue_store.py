"""Dead letters in an SQS queue: those of queue-backed sources, and failed schedule ticks."""

import json
from collections.abc import Callable, Generator, Iterable
from contextlib import closing

from botocore.exceptions import ClientError

from routed.cli.deployed import DeployedSource, Deployment
from routed.cli.queue_reader import LEASE_SECONDS, Message, QueueReader, queue_counts
from routed.cli.store import Advance, Outcome, Pace, Wanted
from routed.letters import DeadLetter, copy_for_redrive, from_message
from routed.runtime.aws import error_code
from routed.runtime.batching import SQS_BYTES, SQS_ENTRIES, batches, entry_size

Resolve = Callable[[list[tuple[Message, DeadLetter]]], Iterable[tuple[Message, str | None]]]
"""Tries a batch, and gives each message with why it must stay, or None if it may go."""


class QueueStore:
    def __init__(self, deployment: Deployment, source: DeployedSource, arn: str) -> None:
        self._deployment, self._source, self._arn = deployment, source, arn
        self._fifo = arn.endswith(".fifo")
        self._stopped_groups: set[str | None] = set()
        self._reader = QueueReader(deployment, arn)

    @property
    def unseen(self) -> int:
        return self._reader.unseen

    def count(self) -> int:
        return sum(queue_counts(self._deployment, self._arn))

    def letters(self, advance: Advance) -> Generator[DeadLetter, None, None]:
        with closing(self._reader.receive(SQS_ENTRIES, None, 0)) as received:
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
        with closing(self._reader.receive(size, LEASE_SECONDS + int(size * seconds_each), seconds_each)) as received:
            for batch in received:
                chosen = [(message, letter) for message in batch if wanted(letter := self._letter(message))]
                pace.wait(len(chosen))
                results = list(resolve(chosen))
                outcome.kept.update(cause for _, cause in results if cause)
                done = [message for message, cause in results if cause is None]
                deleted = self._reader.delete(done)
                outcome.removed += deleted
                outcome.kept.update(["it could not be deleted"] * (len(done) - deleted))
                advance(len(batch))
        return outcome

    def _letter(self, message: Message) -> DeadLetter:
        return from_message(message, self._source.kind, self._source.default_key)

    def _send_back(self, chosen: list[tuple[Message, DeadLetter]]) -> Iterable[tuple[Message, str | None]]:
        assert self._source.queue is not None
        copies = [(message, copy_for_redrive(message, self._fifo)) for message, _ in chosen]
        # One at a time on FIFO: in a batch, an entry that fails is overtaken by those after it.
        for batch in batches(copies, 1 if self._fifo else SQS_ENTRIES, SQS_BYTES, lambda copy: entry_size(copy[1])):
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
