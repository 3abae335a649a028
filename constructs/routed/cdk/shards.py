"""Checkpointing mappings with their failure buckets, for streams and change feeds."""

from collections.abc import Mapping, Sequence
from typing import Any

from aws_cdk import Duration
from aws_cdk import aws_lambda as lambda_

from routed.cdk.build import FunctionBuild
from routed.cdk.ids import construct_id
from routed.cdk.retention import apply_removal_policy, new_bucket
from routed.plan.consumer import Consumer, record_age
from routed.plan.options import start_time
from routed.runtime.aws.wiring import KEPT_DAYS, NOTES_PREFIX

MAX_RETRIES = 10_000
_NOTE_ACTIONS = ("s3:DeleteObject", "s3:GetObject")


def poll(
    build: FunctionBuild,
    consumer: Consumer,
    arn: str,
    *,
    retention_hours: int | None,
    filters: Sequence[Mapping[str, Any]] = (),
) -> None:
    """Have Lambda poll a stream, with a bucket for failed records. `retention_hours` is None if it is unknown."""
    name = consumer.source.name
    bucket = build.scope.failure_buckets[name] = new_bucket(build.scope, construct_id("Failures", name), build.key)
    apply_removal_policy(bucket, build.removal_policy)
    build.access.allow(bucket.bucket_arn, "s3:ListBucket", own_account_only=True)
    build.access.allow_objects(bucket.arn_for_objects("*"), "s3:PutObject", own_account_only=True)
    build.access.allow_objects(bucket.arn_for_objects(f"{NOTES_PREFIX}*"), *_NOTE_ACTIONS, own_account_only=True)
    build.access.allow_key(build.key, write=True)
    bucket.add_lifecycle_rule(prefix=NOTES_PREFIX, expiration=Duration.days(KEPT_DAYS))
    if retention_hours and retention_hours > 24:
        build.retention_hours[name] = retention_hours
    # A mapping's maximum record age is a week. With a longer retention, Lambda would dead-letter records too early.
    max_age = record_age(retention_hours) if retention_hours and retention_hours <= 7 * 24 else None

    position = consumer.overrides.get("starting_position", "TRIM_HORIZON")
    time = start_time(position)
    mapping = build.add_mapping(
        consumer,
        build.resource(consumer.source).mapping_id,
        arn,
        starting_position=lambda_.StartingPosition["AT_TIMESTAMP" if time else position],
        starting_position_timestamp=int(time.timestamp()) if time else None,
        parallelization_factor=consumer.overrides.get("parallelization_factor"),
        bisect_batch_on_error=True,
        # The dispatcher dead-letters records itself. Lambda does so only just before they expire or, with no
        # maximum age, after as many retries as it allows.
        retry_attempts=-1 if max_age else MAX_RETRIES,
        max_record_age=Duration.seconds(max_age) if max_age else None,
        metrics_config=lambda_.MetricsConfig(metrics=[lambda_.MetricType.EVENT_COUNT]),
        filters=filters or None,
    )
    # on_failure= is not used, because its grant would also let the function delete what it has stored.
    resource = mapping.node.default_child
    assert isinstance(resource, lambda_.CfnEventSourceMapping)
    resource.destination_config = resource.DestinationConfigProperty(
        on_failure=resource.OnFailureProperty(destination=bucket.bucket_arn)
    )
    build.alarms.for_failure_bucket(consumer, mapping.event_source_mapping_id)
    if consumer.enabled:
        build.alarms.for_stream_mapping(consumer, mapping.event_source_mapping_id)
    build.output(consumer, address=arn, failure_bucket=bucket.bucket_name)
