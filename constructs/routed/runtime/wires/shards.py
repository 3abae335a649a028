"""The wire of every kind that Lambda reads from a checkpoint."""

from typing import Any

from routed.registry.layout import Layout
from routed.runtime.aws.failure_objects import FailureBucket, Position
from routed.runtime.aws.provider import AwsProvider
from routed.runtime.context import Invocation
from routed.runtime.settle.checkpoint import Checkpoint, run_until_failure
from routed.runtime.wires.base import Wire

REPLAY = "routedReplay"
"""Marks an event that a redrive sends. Its records are stored already, so a failure is only answered."""


class ShardWire(Wire):
    def answer(self, event: Any, origin: str | None, invocation: Invocation, provider: AwsProvider | None) -> Any:
        records = self.unpacked(event["Records"])
        if provider and REPLAY not in event:
            checkpoint = Checkpoint(invocation, FailureBucket(provider, self.position), self._part_of)
            passed, failure = checkpoint.settle(records, self.receive, alone=len(event["Records"]) == 1), None
        else:
            passed, failure = run_until_failure(invocation, records, self.receive)
        why = {"reason": failure.reason, "permanent": failure.permanent} if failure and REPLAY in event else {}
        return self.report(invocation, records[passed : passed + 1]) | why

    def record_id(self, record: Any) -> str:
        return self.position(record).sequence

    def sent_at(self, record: Any) -> float | None:
        return self.position(record).arrived

    def raw(self, record: Any) -> Any:
        return record

    def _part_of(self, record: Any) -> int:
        return max(self.position(record).part, 0)

    @staticmethod
    def position(record: Any) -> Position:
        raise NotImplementedError

    @staticmethod
    def unpacked(records: list[Any]) -> list[Any]:
        """With each aggregate replaced by its parts, so that each can succeed or be stored on its own."""
        return records

    @staticmethod
    def stored(record: Any, layout: Layout) -> tuple[Any, str | bytes, str | None]:
        """The key, the body and the group of a record that is a dead letter."""
        raise NotImplementedError
