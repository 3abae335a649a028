"""The example: a small shop. Its queues, stream, topic and schedule come from the two registries."""

from pathlib import Path

from aws_cdk import App, CfnOutput, Stack
from aws_cdk import aws_dynamodb as dynamodb

from routed.cdk import RoutedFunction

FUNCTIONS = Path(__file__).parent / "functions"


def build(app: App) -> Stack:
    stack = Stack(app, "Shop")
    table = dynamodb.Table(
        stack,
        "Table",
        partition_key=dynamodb.Attribute(name="id", type=dynamodb.AttributeType.STRING),
        billing_mode=dynamodb.BillingMode.PAY_PER_REQUEST,
        point_in_time_recovery_specification=dynamodb.PointInTimeRecoverySpecification(
            point_in_time_recovery_enabled=True
        ),
    )
    CfnOutput(stack, "TableName", value=table.table_name)

    for name in ("Orders", "Insights"):
        function = RoutedFunction(
            stack,
            name,
            entry=FUNCTIONS / name.lower(),
            include=[FUNCTIONS / "shop"],
            environment={"TABLE_NAME": table.table_name},
        )
        table.grant_read_write_data(function)
    return stack


if __name__ == "__main__":
    app = App()
    build(app)
    app.synth()
