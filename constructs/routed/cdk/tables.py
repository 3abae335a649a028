"""The tables that the dispatcher uses: one for idempotency keys, and one for the notes on FIFO groups."""

from aws_cdk import RemovalPolicy
from aws_cdk import aws_dynamodb as dynamodb

from routed.cdk import nag
from routed.cdk.build import FunctionBuild


def idempotency_table(build: FunctionBuild) -> dynamodb.Table:
    table = _new_table(build, "Idempotency", build.removal_policy, "DeleteItem", "GetItem", "PutItem", "UpdateItem")
    nag.acknowledge(table, nag.NO_BACKUPS)
    return table


def notes_table(build: FunctionBuild) -> dynamodb.Table:
    """It holds no message, and losing it only makes a failing message wait longer. So it is never retained."""
    table = _new_table(build, "Notes", RemovalPolicy.DESTROY, "DeleteItem", "GetItem", "PutItem")
    nag.acknowledge(table, nag.NO_BACKUPS_OF_NOTES)
    return table


def _new_table(build: FunctionBuild, identifier: str, removal_policy: RemovalPolicy, *actions: str) -> dynamodb.Table:
    """Create a table whose items expire, and let the function use it."""
    table = dynamodb.Table(
        build.scope,
        identifier,
        partition_key=dynamodb.Attribute(name="id", type=dynamodb.AttributeType.STRING),
        billing_mode=dynamodb.BillingMode.PAY_PER_REQUEST,
        time_to_live_attribute="expiration",
        encryption_key=build.key,
        removal_policy=removal_policy,
    )
    build.access.allow(table.table_arn, *(f"dynamodb:{action}" for action in actions))
    build.access.allow_key(build.key)
    return table
