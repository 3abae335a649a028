"""Schedule: a Scheduler schedule for each key, and one failure queue for the function."""

from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_scheduler as scheduler
from aws_cdk import aws_sqs as sqs

from routed.cdk import nag, queues
from routed.cdk.access import key_statement
from routed.cdk.ids import construct_id
from routed.cdk.internals import is_known, keep
from routed.cdk.site import Site
from routed.cdk.sources import Kind
from routed.plan.consumer import Consumer, schedule_input
from routed.plan.expressions import tidy


class ScheduleKind(Kind):
    def consume(self, site: Site, consumer: Consumer) -> None:
        failures = queues.new_queue(site, site.scope, construct_id("DeadLetters", consumer.source.name))
        keep(failures, site.removal_policy)
        nag.acknowledge(failures, nag.FAILURE_QUEUE)
        queues.use_dead_letter_queue(site, consumer, failures)
        failures_arn, function_arn = failures.queue_arn, site.function.function_arn
        site.output(consumer, failure_queue=failures_arn)

        # Scheduler's own dead-letter queue catches only failed deliveries; a failed handler needs Lambda's.
        config = lambda_.CfnEventInvokeConfig
        retries = config(
            site.scope,
            "ScheduleRetries",
            function_name=site.function.function_name,
            qualifier="$LATEST",
            maximum_retry_attempts=consumer.retries,
            destination_config=config.DestinationConfigProperty(
                on_failure=config.OnFailureProperty(destination=failures_arn)
            ),
        )
        if not (active := site.plan.active_schedules()):
            return
        role_arn = _role(site, failures).role_arn
        for key, schedule in active:
            made = site.scope.schedules[key] = scheduler.CfnSchedule(
                site.scope,
                construct_id("Schedule", key),
                schedule_expression=tidy(schedule.expression) if is_known(schedule.expression) else schedule.expression,
                schedule_expression_timezone=schedule.timezone,
                flexible_time_window=scheduler.CfnSchedule.FlexibleTimeWindowProperty(mode="OFF"),
                target=scheduler.CfnSchedule.TargetProperty(
                    arn=function_arn,
                    role_arn=role_arn,
                    input=schedule_input(key, schedule),
                    dead_letter_config=scheduler.CfnSchedule.DeadLetterConfigProperty(arn=failures_arn),
                ),
            )
            made.node.add_dependency(retries)  # A rate fires as soon as it is created.
            site.triggers.append(made)


def _role(site: Site, failures: sqs.IQueue) -> iam.Role:
    statements = [
        iam.PolicyStatement(actions=["lambda:InvokeFunction"], resources=[site.function.function_arn]),
        iam.PolicyStatement(actions=["sqs:SendMessage"], resources=[failures.queue_arn]),
        *([key_statement(site.key, ["kms:Decrypt", "kms:GenerateDataKey"])] if site.key else []),
    ]
    own_account = {"StringEquals": {"aws:SourceAccount": site.stack.account}}
    return iam.Role(
        site.scope,
        "SchedulerRole",
        assumed_by=iam.ServicePrincipal("scheduler.amazonaws.com", conditions=own_account),
        inline_policies={"Invoke": iam.PolicyDocument(statements=statements)},
    )
