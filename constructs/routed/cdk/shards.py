"""Checkpointing mappings with their failure buckets, for streams and change feeds."""

from collections.abc import Mapping, Sequence
from typing import Any

from aws_cdk import Duration
from aws_cdk import aws_lambda as lambda_

from routed.cdk.build import FunctionBuild
from routed.cdk.holders import keep, new_bucket
from routed.cdk.ids import construct_id
from routed.plan.consumer import Consumer, record_age
from routed.plan.options import start_time

MAX_RETRIES = 10_000


def read(
    build: FunctionBuild,
    consumer: Consumer,
    arn: str,
    *,
    retention_hours: int | None,
    filters: Sequence[Mapping[str, Any]] = (),
) -> None:
    """`retention_hours` is None where it cannot be seen."""
    name = consumer.source.name
    bucket = build.scope.failure_buckets[name] = new_bucket(build.scope, construct_id("Failures", name), build.key)
    keep(bucket, build.removal_policy)
    build.access.allow(bucket.bucket_arn, "s3:ListBucket", own_account_only=True)
    build.access.allow_objects(bucket.arn_for_objects("*"), "s3:PutObject", own_account_only=True)
    build.access.allow_key(build.key, write=True)

    time = start_time(position := consumer.overrides.get("starting_position", "TRIM_HORIZON"))
    mapping = build.add_mapping(
        consumer,
        build.resource(consumer.source).mapping_id,
        arn,
        starting_position=lambda_.StartingPosition["AT_TIMESTAMP" if time else position],
        starting_position_timestamp=time and int(time.timestamp()),
        parallelization_factor=consumer.overrides.get("parallelization_factor"),
        bisect_batch_on_error=True,
        # The dispatcher sets records aside. Lambda does so only before they expire, or failing that, very late.
        retry_attempts=-1 if retention_hours else MAX_RETRIES,
        max_record_age=Duration.seconds(record_age(retention_hours)) if retention_hours else None,
        metrics_config=lambda_.MetricsConfig(metrics=[lambda_.MetricType.EVENT_COUNT]),
        filters=filters or None,
    )
    # Not on_failure=, whose grant would also let the function delete what it has stored.
    resource = mapping.node.default_child
    assert isinstance(resource, lambda_.CfnEventSourceMapping)
    resource.destination_config = resource.DestinationConfigProperty(
        on_failure=resource.OnFailureProperty(destination=bucket.bucket_arn)
    )
    build.alarms.for_failure_bucket(consumer, mapping.event_source_mapping_id)
    if consumer.enabled:
        build.alarms.for_stream_mapping(consumer, mapping.event_source_mapping_id)
    build.output(consumer, address=arn, failure_bucket=bucket.bucket_name)
