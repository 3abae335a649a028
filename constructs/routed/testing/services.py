"""The AWS API as far as the runtime calls it, in place of the runtime's one seam."""

import json
import threading
import time
from typing import TYPE_CHECKING, Any

from routed.runtime.aws import Aws
from routed.runtime.invocation import Invocation
from routed.runtime.keys import KEY
from routed.testing import shapes
from routed.testing.queues import FakeQueue

if TYPE_CHECKING:
    from routed.testing.cloud import Cloud


class FakeAws(Aws):
    def __init__(self, cloud: "Cloud") -> None:
        super().__init__()
        self._cloud = cloud
        self._one_at_a_time = threading.Lock()
        self._items: dict[tuple[str, str], tuple[dict[str, Any], float]] = {}
        self._shard_of: dict[str, dict[str, int]] = {}

    def call(self, service: str, operation: str, params: dict[str, Any], region: str | None, seconds: float) -> Any:
        with self._one_at_a_time:
            return getattr(self, f"_{operation}")(**params)

    def pause(self, seconds: float) -> None:
        pass

    def record(self, invocation: Invocation) -> None:
        self._cloud.failures += invocation.failures

    def _get_queue_attributes(self, QueueUrl: str, AttributeNames: list[str]) -> Any:
        queue = self._queue(QueueUrl)
        assert queue.dead_letters is not None
        policy = {"deadLetterTargetArn": queue.dead_letters.arn, "maxReceiveCount": queue.max_receives}
        return {"Attributes": {"RedrivePolicy": json.dumps(policy)}}

    def _send_message_batch(self, QueueUrl: str, Entries: list[Any]) -> Any:
        queue, accepted = self._queue(QueueUrl), []
        for entry in Entries:
            hops = self._cloud.note(queue.arn, _key_of(entry), entry["MessageBody"]) if queue.dead_letters else 0
            accepted.append({"Id": entry["Id"], "MessageId": queue.send(entry, hops)})
        return {"Successful": accepted}

    def _change_message_visibility_batch(self, QueueUrl: str, Entries: list[Any]) -> Any:
        for entry in Entries:
            stored = self._queue(QueueUrl).in_flight[entry["ReceiptHandle"]]
            stored.visible_at = self._cloud.clock.seconds + entry["VisibilityTimeout"]
        return {"Successful": Entries}

    def _delete_message_batch(self, QueueUrl: str, Entries: list[Any]) -> Any:
        for entry in Entries:
            self._queue(QueueUrl).in_flight[entry["ReceiptHandle"]].deleted = True
        return {"Successful": Entries}

    def _publish_batch(self, TopicArn: str, PublishBatchRequestEntries: list[Any]) -> Any:
        for entry in PublishBatchRequestEntries:
            hops = self._cloud.note(TopicArn, _key_of(entry), entry["Message"])
            kept = {name: entry[name] for name in ("MessageGroupId", "MessageDeduplicationId") if name in entry}
            body = shapes.sns_envelope(TopicArn, entry, self._cloud.clock)
            for poller in self._cloud.listeners(TopicArn):
                poller.queue.send(kept | {"MessageBody": body}, hops)
        return {"Successful": PublishBatchRequestEntries}

    def _put_events(self, Entries: list[Any]) -> Any:
        for entry in Entries:
            pattern = entry["Source"], entry["DetailType"]
            hops = self._cloud.note(entry["EventBusName"], pattern, entry["Detail"])
            body = shapes.bus_event(entry, self._cloud.clock)
            for poller in self._cloud.listeners((entry["EventBusName"], *pattern)):
                poller.queue.send({"MessageBody": body}, hops)
        return {"Entries": [{} for _ in Entries]}

    def _put_record(self, StreamARN: str, **entry: Any) -> Any:
        hops = self._cloud.note(StreamARN, None, entry["Data"])
        # In turn rather than by hash: keys without a group are random, and a test must repeat.
        shards = self._shard_of.setdefault(StreamARN, {})
        shard = shards.setdefault(entry["PartitionKey"], len(shards) % self._cloud.shard_counts[StreamARN])
        record = shapes.kinesis_record(StreamARN, shard, entry, self._cloud.clock)
        for poller in self._cloud.listeners(StreamARN):
            poller.append(shard, record, hops)
        return {"SequenceNumber": record["kinesis"]["sequenceNumber"]}

    def _put_records(self, StreamARN: str, Records: list[Any]) -> Any:
        return {"Records": [self._put_record(StreamARN, **entry) for entry in Records]}

    def _put_object(self, Bucket: str, Key: str, Body: bytes, ContentType: str) -> None:
        self._cloud.buckets[Bucket][Key] = Body

    def _put_item(self, TableName: str, Item: Any, **condition: Any) -> None:
        """Under Powertools' condition: that no item with this id is still in force."""
        from botocore.exceptions import ClientError

        item, expires = self._items.get((TableName, Item["id"]["S"]), ({}, 0))
        if self._cloud.clock.seconds < expires:
            raise ClientError({"Error": {"Code": "ConditionalCheckFailedException"}, "Item": item}, "PutItem")
        self._store(TableName, Item)

    def _update_item(self, TableName: str, Key: Any, ExpressionAttributeValues: Any, **expression: Any) -> None:
        names = {":expiry": "expiration", ":response_data": "data", ":status": "status"}
        self._store(TableName, Key | {name: ExpressionAttributeValues[value] for value, name in names.items()})

    def _delete_item(self, TableName: str, Key: Any) -> None:
        self._items.pop((TableName, Key["id"]["S"]), None)

    def _store(self, table: str, item: dict[str, Any]) -> None:
        lifetime = int(item["expiration"]["N"]) - int(time.time())  # Powertools reads the real clock.
        self._items[table, item["id"]["S"]] = item, self._cloud.clock.seconds + lifetime

    def _queue(self, url: str) -> FakeQueue:
        return self._cloud.queues[url.rpartition("/")[2]]


def _key_of(entry: Any) -> Any:
    return entry["MessageAttributes"].get(KEY, {}).get("StringValue")
