"""Settles the messages of an SQS queue."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from math import ceil
from typing import Any

from routed.runtime.aws import sqs
from routed.runtime.aws.client import error_code
from routed.runtime.aws.provider import AwsProvider, AwsStore
from routed.runtime.groups import grouped
from routed.runtime.provider import Failure
from routed.runtime.report.logs import log

LONGEST_RETRY_AFTER = 12 * 3600 - 1500
"""SQS allows 12 hours from the receive, of which the batch window and the invocation may have used some."""


class SqsInbox(AwsStore):
    def __init__(self, provider: AwsProvider, arn: str, fifo: bool) -> None:
        self._provider, self._arn, self._fifo = provider, arn, fifo

    def attempts_allowed(self) -> int | None:
        return int(self._redrive["maxReceiveCount"]) if self._redrive else None

    def acknowledge(self, records: Sequence[Any]) -> None:
        """On a FIFO queue, in rounds of one from each group: a message that is not deleted runs again, and so must
        those behind it, or the older one would have the last word."""
        waiting = list(grouped(records, sqs.group_of if self._fifo else id).values())
        while waiting:
            results = self._send("delete_message_batch", self._arn, [_receipt(group[0]) for group in waiting])
            waiting = [
                group[1:] for group, each in zip(waiting, results, strict=True) if group[1:] and "Code" not in each
            ]

    def renew(self, records: Sequence[Any]) -> list[Any]:
        results = self._send("send_message_batch", self._arn, [self._copy_of(record) for record in records])
        return [record for record, result in zip(records, results, strict=True) if "Code" not in result]

    def retry_after(self, delays: Iterable[tuple[Any, float]]) -> None:
        entries = [
            _receipt(record) | {"VisibilityTimeout": ceil(min(seconds, LONGEST_RETRY_AFTER))}
            for record, seconds in delays
        ]
        self._send("change_message_visibility_batch", self._arn, entries)

    spread = retry_after

    def dead_letter(self, failures: Sequence[Failure]) -> list[Failure]:
        if not self._redrive:
            return []
        results = self._send("send_message_batch", self._redrive["deadLetterTargetArn"], [*map(self._copy, failures)])
        stored = []
        for failure, result in zip(failures, results, strict=True):
            if "Code" not in result:
                about = {"message_id": failure.id, "key": failure.key}
                log.info("Message %s is dead-lettered as %s.", failure.id, result["MessageId"], extra=about)
                stored.append(failure)
        return stored

    def _copy_of(self, record: Any) -> sqs.Entry:
        return sqs.copy_of(self._provider.invocation.original(record), self._fifo)

    def _copy(self, failure: Failure) -> sqs.Entry:
        """With as much of the reason as SQS has room for."""
        entry = self._copy_of(failure.record)
        room = sqs.MAX_BYTES - sqs.entry_size(entry) - len(f"{sqs.REASON}String")
        reason = failure.reason.encode()[: max(room, 0)].decode(errors="ignore").strip()
        if reason and len(entry["MessageAttributes"].keys() - {sqs.REASON}) < sqs.MAX_ATTRIBUTES:
            entry["MessageAttributes"][sqs.REASON] = {"DataType": "String", "StringValue": reason}
        else:
            log.warning("Message %s has no room for its reason, which only this log holds.", failure.id)
        return entry

    @cached_property
    def _redrive(self) -> Any:
        known = self._provider.aws.redrive_policies
        if self._arn not in known:
            answer = sqs.call_queue(self._call, "get_queue_attributes", self._arn, AttributeNames=["RedrivePolicy"])
            if not (policy := answer.get("Attributes", {}).get("RedrivePolicy")):
                log.warning("The queue's dead-letter queue is unknown, so failed messages are only reported.")
                return None
            known[self._arn] = json.loads(policy)
        return known[self._arn]

    def _send(self, operation: str, arn: str, entries: list[sqs.Entry]) -> list[sqs.Entry]:
        results = list(sqs.call_batches(self._call, operation, arn, entries))
        if refused := [each["Code"] for each in results if "Code" in each]:
            log.warning("SQS did not accept %d entries of %s: %s.", len(refused), operation, refused[0])
        return results

    def _call(self, service: str, operation: str, region: str, /, **params: Any) -> Any:
        try:
            return self._provider.call(service, operation, region, **params)
        except Exception as error:
            log.warning("The call %s to SQS failed: %s.", operation, error_code(error))
            return {}


def _receipt(record: Any) -> sqs.Entry:
    return {"ReceiptHandle": record.get("receiptHandle")}
