"""Where a deployed source keeps its dead letters, and how they get back."""

import json
from functools import partial
from typing import Any

from routed.cli.deployed import DeployedSource, Deployment
from routed.cli.output import note
from routed.dead_letters.archive_store import ArchivedStore
from routed.dead_letters.bucket_store import BucketStore
from routed.dead_letters.model import Store
from routed.dead_letters.queue_store import QueueStore
from routed.dead_letters.reading import from_message
from routed.dead_letters.redrive import Way, as_event, as_record, to_queue
from routed.runtime.aws.sqs import call_queue
from routed.runtime.wires.base import wire_class
from routed.runtime.wires.shards import ShardWire


def store_of(deployment: Deployment, source: DeployedSource) -> Store | None:
    wire, arn = wire_class(source.declared), source.failure_queue
    if source.failure_bucket and issubclass(wire, ShardWire):
        return BucketStore(deployment.call, source.failure_bucket, wire, source.layout)
    if source.queue:
        found = call_queue(deployment.call, "get_queue_attributes", source.queue, AttributeNames=["RedrivePolicy"])
        arn = json.loads(found.get("Attributes", {}).get("RedrivePolicy") or "{}").get("deadLetterTargetArn")
    as_letter = partial(from_message, wire=wire, layout=source.layout)
    queue = QueueStore(deployment.call, arn, as_letter, note) if arn else None
    return (
        ArchivedStore(deployment.call, source.archive, arn, as_letter, queue)
        if arn and queue and source.archive
        else queue
    )


def way_back(deployment: Deployment, source: DeployedSource) -> Way:
    def invoke(event: Any) -> tuple[Any, str | None]:
        return deployment.invoke(source, json.dumps(event).encode())

    if source.queue:
        return to_queue(deployment.call, source.queue)
    if source.failure_bucket:
        return as_record(invoke)
    settings = deployment.call("lambda", "get_function_configuration", FunctionName=source.target)
    return as_event(invoke, settings["Timeout"])
