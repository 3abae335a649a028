"""Schedule: a Scheduler schedule for each key, and one failure queue for the function."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from aws_cdk import aws_iam as iam
from aws_cdk import aws_scheduler as scheduler
from aws_cdk import aws_sqs as sqs

from routed.cdk import queues
from routed.cdk.access import key_statement, scheduler_role
from routed.cdk.build import FunctionBuild
from routed.cdk.ids import construct_id
from routed.cdk.internals import is_known
from routed.cdk.kinds import KindCdk
from routed.plan.consumer import Consumer
from routed.sources.schedule import Schedule, normalize_expression
from routed.sources.schedule.expressions import skipped_run
from routed.sources.schedule.plan import schedule_input


class ScheduleCdk(KindCdk):
    def prop_problems(self, props: Mapping[str, Any]) -> Iterator[str]:
        for name in ("on_failure", "on_success", "retry_attempts", "max_event_age"):
            if props.get(name) is not None:
                yield f"{name}= would replace the schedules' retries and failure queue. Use Schedule(max_attempts=)."

    def consume(self, build: FunctionBuild, consumer: Consumer) -> None:
        failures = queues.failure_queue(build, consumer)
        failures_arn, function_arn = failures.queue_arn, build.target.function_arn
        build.output(consumer, failure_queue=failures_arn)

        # Scheduler's own dead-letter queue catches only failed deliveries; a failed handler needs Lambda's.
        retries = build.add_default_failure_destination(failures, consumer.max_attempts - 1)
        active = [(str(key), schedule) for schedule, key in consumer.declarations(Schedule)]
        if not active:
            return
        role_arn = _role(build, failures).role_arn
        for key, schedule in active:
            is_literal = is_known(schedule.expression + schedule.timezone)
            time = skipped_run(schedule, datetime.now(UTC)) if is_literal else None
            if time:
                build.warn(
                    "skipped-run",
                    f'The schedule "{key}" will not run on {time:%Y-%m-%d}: daylight saving skips {time:%H:%M} in '
                    f"{schedule.timezone}. Choose another hour, or UTC.",
                )
            cfn_schedule = build.scope.schedules[key] = scheduler.CfnSchedule(
                build.scope,
                construct_id("Schedule", key),
                schedule_expression=normalize_expression(schedule.expression)
                if is_known(schedule.expression)
                else schedule.expression,
                schedule_expression_timezone=schedule.timezone,
                state=None if consumer.enabled else "DISABLED",
                flexible_time_window=scheduler.CfnSchedule.FlexibleTimeWindowProperty(mode="OFF"),
                target=scheduler.CfnSchedule.TargetProperty(
                    arn=function_arn,
                    role_arn=role_arn,
                    input=schedule_input(key, schedule),
                    dead_letter_config=scheduler.CfnSchedule.DeadLetterConfigProperty(arn=failures_arn),
                ),
            )
            cfn_schedule.node.add_dependency(retries)  # A rate fires as soon as it is created.
            build.triggers.append(cfn_schedule)


def _role(build: FunctionBuild, failures: sqs.IQueue) -> iam.Role:
    statements = [
        iam.PolicyStatement(actions=["lambda:InvokeFunction"], resources=[build.target.function_arn]),
        iam.PolicyStatement(actions=["sqs:SendMessage"], resources=[failures.queue_arn]),
    ]
    if build.key:
        statements.append(key_statement(build.key, ["kms:Decrypt", "kms:GenerateDataKey"]))
    return scheduler_role(build.scope, statements)
