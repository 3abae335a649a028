"""Writes stream records to a failure bucket in the format that Lambda uses for its own."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any
from uuid import NAMESPACE_URL, uuid5

from routed.runtime.aws import error_code
from routed.runtime.cursor import log
from routed.runtime.failures import Failure
from routed.runtime.invocation import Invocation


def store(invocation: Invocation, record: Any, failure: Failure) -> bool:
    """Whether the record is now safely in the bucket."""
    assert invocation.wiring is not None
    try:
        request = {
            "requestId": invocation.request_id,
            "functionArn": getattr(invocation.context, "invoked_function_arn", None),
            "condition": "Rejected",
            "approximateInvokeCount": 1,
        }
        name, body = failure_object([record], request, "routed")
        body["routed"] = {"reason": failure.reason, "key": failure.key}
        bucket = invocation.wiring.buckets[invocation.source.name]
        data = json.dumps(body).encode()
        invocation.call("s3", "put_object", Bucket=bucket, Key=name, Body=data, ContentType="application/json")
    except Exception as error:
        log.warning("Record %s could not be written to the failure bucket: %s.", failure.id, error_code(error))
        return False
    log.info("Record %s is dead-lettered as s3://%s/%s.", failure.id, bucket, name)
    invocation.stored += 1
    return True


def failure_object(records: Sequence[Any], request: dict[str, Any], mapping: str) -> tuple[str, dict[str, Any]]:
    """The object's key and body. The key follows from the records, so storing them twice makes one object."""
    first, last = records[0], records[-1]
    shard = str(first.get("eventID", "")).partition(":")[0] if "kinesis" in first else "shardId-unknown"
    arrived = _arrival(first)
    unique = uuid5(NAMESPACE_URL, f"{first.get('eventID')}/{position(first)}/{position(last)}")
    batch = {
        "shardId": shard,
        "startSequenceNumber": sequence_number(first),
        "endSequenceNumber": sequence_number(last),
        "approximateArrivalOfFirstRecord": _stamp(arrived),
        "approximateArrivalOfLastRecord": _stamp(_arrival(last)),
        "batchSize": len(records),
        "streamArn": first.get("eventSourceARN"),
    }
    return f"aws/lambda/{mapping}/{shard}/{arrived:%Y/%m/%d/%Y-%m-%dT%H.%M.%S}-{unique}", {
        "version": "1.0",
        "timestamp": _stamp(datetime.now(UTC)),
        "requestContext": request,
        "responseContext": {"statusCode": 200, "executedVersion": "$LATEST", "functionError": None},
        "KinesisBatchInfo" if "kinesis" in first else "DDBStreamBatchInfo": batch,
        "payload": json.dumps({"Records": list(records)}),
    }


def sequence_number(record: Any) -> str:
    return str(record["kinesis"]["sequenceNumber"] if "kinesis" in record else record["dynamodb"]["SequenceNumber"])


def position(record: Any) -> tuple[int, str, int]:
    """Sorts a shard's records. Sequence numbers are decimal strings of varying length."""
    digits = sequence_number(record).lstrip("0")
    return len(digits), digits, record.get("kinesis", {}).get("subSequenceNumber", -1)


def _arrival(record: Any) -> datetime:
    about = record.get("kinesis") or record["dynamodb"]
    seconds = about.get("approximateArrivalTimestamp", about.get("ApproximateCreationDateTime"))
    return datetime.fromtimestamp(seconds, UTC) if isinstance(seconds, int | float) else datetime.now(UTC)


def _stamp(time: datetime) -> str:
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")
