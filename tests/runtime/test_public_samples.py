"""Powertools' sample events (MIT-0), if they are beside the checkout."""

import json
from pathlib import Path

import pytest

from routed import Blob, Change, Dispatcher, DispatchError, Event, Queue, Reject, Stream, Topic
from tests.support.events import Context
from tests.support.handlers import collecting

SAMPLES = Path(__file__).parents[3] / "shared" / "events"
pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the public samples are not here")
BLOB, HASHED = Blob("b"), "b21b84d653bb07b05b1e6b33684dc11b"
READ = {
    "dynamoStreamEvent": (
        Change("t"),
        "new",
        [{"Message": "New item!", "Id": 101}, {"Message": "This item has changed", "Id": 101}],
    ),
    "eventBridgeEvent": (Event("aws.ec2", "EC2 Instance State-change Notification"), "state", ["terminated"]),
    "kinesisStreamCloudWatchLogsEvent": (Stream("s"), "messageType", ["DATA_MESSAGE"] * 2),
    "kinesisStreamEvent": (Stream("s"), str, ["Hello, this is a test.", "This is only a test."]),
    "kinesisStreamEventOneRecord": (Stream("s"), "username", ["test"]),
    "s3Event": (BLOB, "size", [1305107]),
    "s3EventBridgeNotificationObjectCreatedEvent": (BLOB, "size", [184662]),
    "s3EventBridgeNotificationObjectDeletedEvent": (BLOB, "key", ["IMG_m7fzo3.jpg"]),
    "s3EventBridgeNotificationObjectExpiredEvent": (BLOB, "bucket", ["example-bucket"]),
    "s3EventDecodedKey": (BLOB, "key", ["Happy Face.jpg"]),
    "s3EventDeleteObject": (BLOB, "size", [None]),
    "s3EventGlacier": (BLOB, "key", [HASHED]),
    "s3SqsEvent": (BLOB, "key", ["test.pdf"]),
    "snsEvent": (Topic("t"), str, ["Hello from SNS!"]),
    "snsSqsEvent": (Topic("t"), "message", ["hello world"]),
    "snsSqsFifoEvent": (Queue("q"), "message", ["hello world"]),
    "sqsDlqTriggerEvent": (Queue("q"), str, ["hello world"]),
    "sqsEvent": (Queue("q"), str, ["Test message.", '{"message": "foo1"}']),
}


def sample(name):
    return json.loads((SAMPLES / f"{name}.json").read_bytes())


@pytest.mark.parametrize("name", READ)
def test_a_sample_is_read(name):
    source, field, expected = READ[name]
    registry, seen = collecting(source, str if field is str else None, None)
    Dispatcher(registry)(sample(name), Context())
    assert [each if field is str else each[field] for each in seen] == expected
    with pytest.raises(DispatchError, match="no source"):
        Dispatcher(collecting(Change("t") if source.kind != "change" else BLOB, None, None)[0])(sample(name), Context())


def test_a_restore_is_refused_with_a_reason():
    with pytest.raises(Reject, match="neither"):
        Dispatcher(collecting(BLOB, None, None)[0])(
            sample("s3EventBridgeNotificationObjectRestoreCompletedEvent"), Context()
        )
