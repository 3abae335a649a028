"""What a function with an outbox gets: the sweep's schedule, alias and alarms, and the stack's table if needed."""

import json
from collections.abc import Iterator
from typing import cast

from aws_cdk import CfnOutput, Duration
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_scheduler as scheduler
from constructs import Construct

from routed.cdk.access import scheduler_role
from routed.cdk.alias import SWEEP_ALIAS
from routed.cdk.build import FunctionBuild
from routed.cdk.resolution import arn_of_key
from routed.cdk.retention import RETENTION_ORDER
from routed.cdk.stack import OutboxTable, StackResources
from routed.outbox.dynamo.items import INDEX, INDEX_KEY, PARTITION_KEY, SHARD, SORT_KEY
from routed.plan.function import FunctionPlan
from routed.registry.outbox import MAX_SWEEP_MINUTES, SWEEP
from routed.runtime.aws.outputs import OUTBOX_DESCRIPTION

_ACTIONS = ("BatchWriteItem", "DeleteItem", "PutItem", "Query", "UpdateItem")


def outbox_problems(
    plan: FunctionPlan, shared: StackResources, sweep_every: Duration | None, key: kms.IKey | None
) -> Iterator[str]:
    if sweep_every is not None and plan.outbox is None:
        yield "sweep_every= is for an outbox, and the registry has none. Add registry.outbox(…), or remove it."
    elif _minutes(sweep_every) not in range(1, MAX_SWEEP_MINUTES + 1):
        yield f"sweep_every= must be a Duration of 1 to {MAX_SWEEP_MINUTES} whole minutes, such as Duration.minutes(5)."
    earlier = shared.outbox if plan.outbox and plan.outbox.needs_table else None
    if earlier and arn_of_key(earlier.table.encryption_key) != arn_of_key(key):
        yield "the outbox's table is shared with a function that has another encryption_key. Give both the same one."


def outbox_table(build: FunctionBuild) -> dynamodb.Table:
    """Return the stack's table, which is created on first use, and let the function use it."""
    shared = build.shared.outbox = build.shared.outbox or OutboxTable(_new_table(build))
    if RETENTION_ORDER.index(build.removal_policy) > shared.retention_rank:
        shared.retention_rank = RETENTION_ORDER.index(build.removal_policy)
        shared.table.apply_removal_policy(build.removal_policy)
    build.access.allow(shared.table.table_arn, *(f"dynamodb:{action}" for action in _ACTIONS))
    build.access.allow(f"{shared.table.table_arn}/index/{INDEX}", "dynamodb:Query")
    build.access.allow_key(build.key)
    return shared.table


def add_sweep(build: FunctionBuild, sweep_every: Duration | None) -> scheduler.CfnSchedule:
    """A sweep that is missed needs no retry and no dead letter. The next one finds the same rows."""
    scope, minutes = Construct(build.scope, "Outbox"), int(_minutes(sweep_every) or 1)
    alias = _sweep_alias(scope, build, minutes)
    invoke = iam.PolicyStatement(actions=["lambda:InvokeFunction"], resources=[alias.function_arn])
    schedule = scheduler.CfnSchedule(
        scope,
        "Sweep",
        schedule_expression="rate(1 minute)" if minutes == 1 else f"rate({minutes} minutes)",
        flexible_time_window=scheduler.CfnSchedule.FlexibleTimeWindowProperty(mode="OFF"),
        target=scheduler.CfnSchedule.TargetProperty(
            arn=alias.function_arn,
            role_arn=scheduler_role(scope, [invoke]).role_arn,
            input=json.dumps(SWEEP),
            retry_policy=scheduler.CfnSchedule.RetryPolicyProperty(maximum_retry_attempts=0),
        ),
    )
    schedule.node.add_dependency(alias)  # This includes its settings. A rate fires as soon as it is created.
    build.triggers.append(schedule)
    build.alarms.for_outbox(schedule)
    assert build.plan.outbox is not None
    details = {
        "function": build.plan.name,
        "store": build.plan.outbox.label,
        "alias": build.alias and build.alias.alias_name,
    }
    value = json.dumps(details | {"lambda": build.function.function_name}, separators=(",", ":"))
    CfnOutput(scope, "Address", value=value, description=OUTBOX_DESCRIPTION)
    return schedule


def _sweep_alias(scope: Construct, build: FunctionBuild, minutes: int) -> lambda_.Alias:
    """Lambda keeps retries and failure destinations for each alias, so those of the routes do not apply to this one."""
    alias = lambda_.Alias(
        scope,
        "Alias",
        alias_name=SWEEP_ALIAS,
        version=build.version,
        retry_attempts=0,
        max_event_age=Duration.minutes(minutes),  # Otherwise throttled sweeps pile up for six hours.
    )
    if build.alias:
        # The sweep gets a new version only after the handlers have, so never one that a canary rejects.
        alias.node.add_dependency(cast(Construct, build.alias.node.default_child))
    return alias


def _minutes(sweep_every: Duration | None) -> float | None:
    if sweep_every is None:
        return 1
    is_known = isinstance(sweep_every, Duration) and not sweep_every.is_unresolved()
    return sweep_every.to_minutes(integral=False) if is_known else None


def _new_table(build: FunctionBuild) -> dynamodb.Table:
    """It has no time to live, which could delete a row that was never sent."""

    def text(name: str) -> dynamodb.Attribute:
        return dynamodb.Attribute(name=name, type=dynamodb.AttributeType.STRING)

    table = dynamodb.Table(
        build.shared,
        "Outbox",
        partition_key=text(PARTITION_KEY),
        sort_key=text(SORT_KEY),
        billing_mode=dynamodb.BillingMode.PAY_PER_REQUEST,
        encryption_key=build.key,
        point_in_time_recovery_specification=dynamodb.PointInTimeRecoverySpecification(
            point_in_time_recovery_enabled=True
        ),
    )
    table.add_global_secondary_index(index_name=INDEX, partition_key=text(SHARD), sort_key=text(INDEX_KEY))
    return table
