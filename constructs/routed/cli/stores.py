"""Where a deployed source keeps its dead letters, and how they get back."""

import json
from functools import partial

from routed.cli.output import note
from routed.dead_letters.archive_store import ArchivedStore
from routed.dead_letters.bucket_store import BucketStore
from routed.dead_letters.model import Store
from routed.dead_letters.queue_store import QueueStore
from routed.dead_letters.reading import from_message
from routed.dead_letters.redrive import Invoke, Way, replaying_events, replaying_records, to_queue
from routed.runtime.aws.client import CallAws
from routed.runtime.aws.outputs import DeployedSource
from routed.runtime.aws.sqs import call_queue
from routed.runtime.wires.base import wire_class
from routed.runtime.wires.shards import ShardWire


def store_of(call: CallAws, source: DeployedSource) -> Store | None:
    wire, arn = wire_class(source.declared), source.failure_queue
    if source.failure_bucket and issubclass(wire, ShardWire):
        return BucketStore(call, source.failure_bucket, wire, source.layout)
    if source.queue:
        found = call_queue(call, "get_queue_attributes", source.queue, AttributeNames=["RedrivePolicy"])
        arn = json.loads(found.get("Attributes", {}).get("RedrivePolicy") or "{}").get("deadLetterTargetArn")
    as_letter = partial(from_message, wire=wire, layout=source.layout)
    queue = QueueStore(call, arn, as_letter, note) if arn else None
    return ArchivedStore(call, source.archive, arn, as_letter, queue) if arn and queue and source.archive else queue


def way_back(call: CallAws, invoke: Invoke, source: DeployedSource) -> Way:
    if source.queue:
        return to_queue(call, source.queue)
    if source.failure_bucket:
        return replaying_records(invoke)
    settings = call("lambda", "get_function_configuration", None, FunctionName=source.target)
    return replaying_events(invoke, settings["Timeout"])
