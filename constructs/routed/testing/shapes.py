"""Messages in the forms that AWS gives them."""

import json
from base64 import b64encode
from collections.abc import Mapping
from decimal import Decimal
from typing import Any
from urllib.parse import quote_plus

from pydantic_core import to_jsonable_python

from routed.offline import ACCOUNT, REGION
from routed.registry.models import BlobEvent
from routed.testing.clock import Clock


def sns_envelope(topic_arn: str, entry: Mapping[str, Any], clock: Clock) -> str:
    attributes = {
        name: {"Type": each["DataType"], "Value": each["StringValue"]}
        for name, each in entry["MessageAttributes"].items()
    }
    envelope = {"Type": "Notification", "MessageId": clock.new_id(), "TopicArn": topic_arn, "Message": entry["Message"]}
    return json.dumps(envelope | {"Timestamp": clock.stamp(), "MessageAttributes": attributes}, indent=2)


def bus_event(entry: Mapping[str, Any], clock: Clock) -> str:
    head = {"version": "0", "id": clock.new_id(), "detail-type": entry["DetailType"], "source": entry["Source"]}
    head |= {"account": ACCOUNT, "time": clock.stamp(), "region": REGION, "resources": []}
    return f'{json.dumps(head)[:-1]}, "detail": {entry["Detail"]}}}'


def s3_notification(key: str, blob: BlobEvent, clock: Clock) -> str:
    about: dict[str, Any] = {
        "key": quote_plus(blob.key, safe="/"),
        "sequencer": blob.sequencer or f"{clock.serial():018X}",
    }
    about |= {"size": blob.size or 0, "eTag": blob.etag or "0" * 32} if key == "created" else {}
    about |= {"versionId": blob.version_id} if blob.version_id else {}
    record = {
        "eventVersion": "2.1",
        "eventSource": "aws:s3",
        "awsRegion": REGION,
        "eventTime": blob.time.isoformat() if blob.time else clock.stamp(),
        "eventName": "ObjectCreated:Put" if key == "created" else "ObjectRemoved:Delete",
        "s3": {"bucket": {"name": blob.bucket, "arn": f"arn:aws:s3:::{blob.bucket}"}, "object": about},
    }
    return json.dumps({"Records": [record]})


def kinesis_record(stream_arn: str, shard: int, entry: Mapping[str, Any], clock: Clock) -> dict[str, Any]:
    sequence = f"49{clock.serial():054}"
    return {
        "kinesis": {
            "kinesisSchemaVersion": "1.0",
            "partitionKey": entry["PartitionKey"],
            "sequenceNumber": sequence,
            "data": b64encode(entry["Data"]).decode(),
            "approximateArrivalTimestamp": clock.seconds,
        },
        "eventSource": "aws:kinesis",
        "eventID": f"shardId-{shard:012}:{sequence}",
        "eventName": "aws:kinesis:record",
        "awsRegion": REGION,
        "eventSourceARN": stream_arn,
    }


def change_record(table: str, key: str, change: Mapping[str, Any], clock: Clock) -> dict[str, Any]:
    """`change` has the fields of a RowChange."""
    parts = {"Keys": change.get("keys") or {}, "OldImage": change.get("old"), "NewImage": change.get("new")}
    about: dict[str, Any] = {name: _typed(item)["M"] for name, item in parts.items() if item is not None}
    about |= {"SequenceNumber": f"1{clock.serial():020}", "ApproximateCreationDateTime": clock.seconds}
    expiry = {"userIdentity": {"type": "Service", "principalId": "dynamodb.amazonaws.com"}}
    return {
        "eventID": clock.new_id().replace("-", ""),
        "eventName": key,
        "eventSource": "aws:dynamodb",
        "awsRegion": REGION,
        "dynamodb": about | {"StreamViewType": "NEW_AND_OLD_IMAGES"},
        "eventSourceARN": f"arn:aws:dynamodb:{REGION}:{ACCOUNT}:table/{table}/stream/2026-01-01T00:00:00.000",
        **(expiry if change.get("expired") else {}),
    }


def _typed(value: Any) -> dict[str, Any]:
    if value is None or isinstance(value, bool):
        return {"NULL": True} if value is None else {"BOOL": value}
    if type(value) in (int, float, Decimal):
        return {"N": str(value)}
    if isinstance(value, bytes):
        return {"B": b64encode(value).decode()}
    if isinstance(value, Mapping):
        return {"M": {name: _typed(item) for name, item in value.items()}}
    if isinstance(value, set | frozenset) and value:
        members = sorted(next(iter(_typed(item).items())) for item in value)
        return {f"{members[0][0]}S": [text for _, text in members]}
    if isinstance(value, list | tuple | set | frozenset):
        return {"L": [_typed(item) for item in value]}
    if hasattr(value, "model_dump"):
        return _typed(value.model_dump(by_alias=True))
    return {"S": value} if type(value) is str else _typed(to_jsonable_python(value))
