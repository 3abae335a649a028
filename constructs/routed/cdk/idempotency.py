"""The table in which idempotent routes remember what they have handled."""

from aws_cdk import aws_dynamodb as dynamodb

from routed.cdk import nag
from routed.cdk.site import Site


def idempotency_table(site: Site) -> dynamodb.Table:
    """With the attribute names that Powertools expects."""
    table = dynamodb.Table(
        site.scope,
        "Idempotency",
        partition_key=dynamodb.Attribute(name="id", type=dynamodb.AttributeType.STRING),
        billing_mode=dynamodb.BillingMode.PAY_PER_REQUEST,
        time_to_live_attribute="expiration",
        encryption_key=site.key,
        removal_policy=site.removal_policy,
    )
    nag.acknowledge(table, nag.NO_BACKUPS)
    site.access.allow(
        table.table_arn, "dynamodb:DeleteItem", "dynamodb:GetItem", "dynamodb:PutItem", "dynamodb:UpdateItem"
    )
    site.access.allow_key(site.key)
    return table
