"""Writes a shard's records to a failure bucket, in the format that Lambda uses for its own."""

import json
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple
from uuid import NAMESPACE_URL, uuid5

from routed.runtime.aws.client import error_code
from routed.runtime.aws.provider import AwsProvider, AwsStore
from routed.runtime.provider import Failure
from routed.runtime.report.logs import log


class Position(NamedTuple):
    """Where a record is in its source."""

    info_field: str
    """What Lambda calls the description of a batch from this kind of source."""
    shard: str
    sequence: str
    arrived: float | None
    part: int = -1
    """Its index, if it came out of an aggregate."""

    @property
    def order(self) -> tuple[int, str, int]:
        """Sequence numbers are decimal strings of varying length. They rise from a shard to its successors too."""
        digits = self.sequence.lstrip("0")
        return len(digits), digits, self.part


Locate = Callable[[Any], Position]


class FailureBucket(AwsStore):
    def __init__(self, provider: AwsProvider, locate: Locate) -> None:
        self._provider, self._locate = provider, locate

    def dead_letter(self, failures: Sequence[Failure]) -> list[Failure]:
        return [failure for failure in failures if self._store(failure)]

    def _store(self, failure: Failure) -> bool:
        invocation = self._provider.invocation
        try:
            request = {
                "requestId": invocation.request_id,
                "functionArn": getattr(invocation.context, "invoked_function_arn", None),
                "condition": "Rejected" if failure.permanent else "RetryAttemptsExhausted",
                "approximateInvokeCount": 1,
            }
            is_part = self._locate(failure.record).part >= 0
            record = failure.record if is_part else invocation.original(failure.record)
            name, body = failure_object([record], self._locate, request, "routed")
            data = json.dumps(body | {"routed": {"reason": failure.reason, "key": failure.key}}).encode()
            bucket = self._provider.wiring.buckets[invocation.wire.source.name]
            self._provider.call("s3", "put_object", Bucket=bucket, Key=name, Body=data, ContentType="application/json")
        except Exception as error:
            log.warning("Record %s could not be written to the failure bucket: %s.", failure.id, error_code(error))
            return False
        log.info("Record %s is dead-lettered as s3://%s/%s.", failure.id, bucket, name)
        return True


def failure_object(
    records: Sequence[Any], locate: Locate, request: dict[str, Any], mapping: str
) -> tuple[str, dict[str, Any]]:
    """The object's key and body. The key follows from the records, so storing them twice makes one object."""
    first, last = locate(records[0]), locate(records[-1])
    unique = uuid5(NAMESPACE_URL, f"{records[0].get('eventID')}/{first.order}/{last.order}")
    batch = {
        "shardId": first.shard,
        "startSequenceNumber": first.sequence,
        "endSequenceNumber": last.sequence,
        "approximateArrivalOfFirstRecord": _stamp(first.arrived),
        "approximateArrivalOfLastRecord": _stamp(last.arrived),
        "batchSize": len(records),
        "streamArn": records[0].get("eventSourceARN"),
    }
    return f"aws/lambda/{mapping}/{first.shard}/{_time(first.arrived):%Y/%m/%d/%Y-%m-%dT%H.%M.%S}-{unique}", {
        "version": "1.0",
        "timestamp": _stamp(None),
        "requestContext": request,
        "responseContext": {"statusCode": 200, "executedVersion": "$LATEST", "functionError": None},
        first.info_field: batch,
        "payload": json.dumps({"Records": list(records)}),
    }


def _time(seconds: float | None) -> datetime:
    return datetime.fromtimestamp(seconds, UTC) if isinstance(seconds, int | float) else datetime.now(UTC)


def _stamp(seconds: float | None) -> str:
    return _time(seconds).isoformat(timespec="milliseconds").replace("+00:00", "Z")
