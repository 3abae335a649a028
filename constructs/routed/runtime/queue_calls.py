"""The dispatcher's own calls to SQS. None of them raises: a message whose call failed is simply reported."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from math import ceil
from typing import Any
from zlib import crc32

from routed.registry.delivery import Retry
from routed.runtime.aws import error_code
from routed.runtime.batching import SQS_ATTRIBUTES, SQS_BYTES, SQS_ENTRIES, batches, entry_size
from routed.runtime.cursor import log
from routed.runtime.failures import Failure
from routed.runtime.invocation import Invocation
from routed.runtime.transports.sqs import attribute_value, receive_count
from routed.runtime.wiring import queue_url, region_of

REASON = "routed_reason"
FIRST_DELAY, LONGEST_DELAY = 30, 900
LONGEST_RETRY_AFTER = 12 * 3600 - 1500
"""SQS allows 12 hours from the receive, of which the batch window and the invocation may have used some."""


class QueueCalls:
    def __init__(self, invocation: Invocation, arn: str, fifo: bool) -> None:
        self._invocation, self._arn, self._fifo = invocation, arn, fifo

    def is_last_attempt(self, record: Any) -> bool:
        return self._redrive is not None and receive_count(record) >= int(self._redrive["maxReceiveCount"])

    def dead_letter(self, failed: Sequence[tuple[Any, Failure]]) -> list[Any]:
        """Copy messages to the dead-letter queue, and return those that it accepted."""
        if not failed or self._redrive is None:
            return []
        entries = []
        for index, (record, failure) in enumerate(failed):
            entry = self._copy(record, failure.reason) | {"Id": str(index)}
            if len(entry["MessageAttributes"]) <= SQS_ATTRIBUTES and entry_size(entry) <= SQS_BYTES:
                entries.append(entry)
            else:
                log.warning("Message %s has no room for a reason, so SQS will dead-letter it.", failure.id)
        stored = []
        for batch in batches(entries, SQS_ENTRIES, SQS_BYTES, entry_size):
            for accepted in self._send("send_message_batch", self._redrive["deadLetterTargetArn"], batch):
                record, failure = failed[int(accepted["Id"])]
                about = {"message_id": failure.id, "key": failure.key}
                log.info("Message %s is dead-lettered as %s.", failure.id, accepted.get("MessageId"), extra=about)
                stored.append(record)
        self._invocation.stored += len(stored)
        return stored

    def back_off(self, failed: Iterable[tuple[Any, Failure, list[Any]]]) -> None:
        """Set when each failed message comes back, with those held behind it, which would otherwise block its group."""
        self._each(
            "change_message_visibility_batch",
            (
                {"ReceiptHandle": each.get("receiptHandle"), "VisibilityTimeout": delay(record, failure)}
                for record, failure, behind in failed
                for each in (record, *behind)
            ),
        )

    def delete(self, records: Sequence[Any]) -> None:
        self._each("delete_message_batch", ({"ReceiptHandle": record.get("receiptHandle")} for record in records))

    @cached_property
    def _redrive(self) -> Any:
        known = self._invocation.aws.redrive_policies
        if self._arn not in known:
            answer = self._call("get_queue_attributes", self._arn, AttributeNames=["RedrivePolicy"])
            if not (policy := answer.get("Attributes", {}).get("RedrivePolicy")):
                log.warning("The queue's dead-letter queue is unknown, so failed messages are only reported.")
                return None
            known[self._arn] = json.loads(policy)
        return known[self._arn]

    def _copy(self, record: Any, reason: str) -> dict[str, Any]:
        attributes = {}
        for name, each in (record.get("messageAttributes") or {}).items():
            value = attribute_value(each)
            field = "StringValue" if isinstance(value, str) else "BinaryValue"
            attributes[name] = {"DataType": each.get("dataType", "String"), field: value}
        attributes[REASON] = {"DataType": "String", "StringValue": reason}
        entry = {"MessageBody": record["body"], "MessageAttributes": attributes}
        return entry | carried_over(record.get("attributes") or {}, record["messageId"], self._fifo)

    def _each(self, operation: str, entries: Iterable[dict[str, Any]]) -> None:
        for batch in batches((entry | {"Id": str(index)} for index, entry in enumerate(entries)), SQS_ENTRIES):
            self._send(operation, self._arn, batch)

    def _send(self, operation: str, arn: str, entries: list[dict[str, Any]]) -> list[Any]:
        answer = self._call(operation, arn, Entries=entries)
        if refused := answer.get("Failed"):
            log.warning("SQS refused %d entries of %s: %s.", len(refused), operation, refused[0].get("Code"))
        return list(answer.get("Successful", ()))

    def _call(self, operation: str, arn: str, **params: Any) -> Any:
        try:
            return self._invocation.call("sqs", operation, region_of(arn), QueueUrl=queue_url(arn), **params)
        except Exception as error:
            log.warning("The call %s to SQS failed: %s.", operation, error_code(error))
            return {}


def carried_over(system: dict[str, str], message_id: str, fifo: bool) -> dict[str, Any]:
    """What a copy of a message keeps of the original's system attributes."""
    kept: dict[str, Any] = {"MessageDeduplicationId": message_id} if fifo else {}
    if "MessageGroupId" in system:
        kept["MessageGroupId"] = system["MessageGroupId"]
    if "AWSTraceHeader" in system:
        trace = {"DataType": "String", "StringValue": system["AWSTraceHeader"]}
        kept["MessageSystemAttributes"] = {"AWSTraceHeader": trace}
    return kept


def delay(record: Any, failure: Failure) -> int:
    if isinstance(failure.error, Retry) and failure.error.after is not None:
        return ceil(min(failure.error.after, LONGEST_RETRY_AFTER))
    attempt = receive_count(record)
    # Jitter from the message's id spreads a burst as well as a random number does, and repeats in tests.
    jitter = crc32(f"{record['messageId']}/{attempt}".encode()) / 2**32
    return round(min(FIRST_DELAY << min(attempt - 1, 10), LONGEST_DELAY) * (1 - jitter / 5))
