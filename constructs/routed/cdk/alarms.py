"""A function's alarms. Each description says what to do."""

from math import ceil

from aws_cdk import Stack
from aws_cdk import aws_cloudwatch as cloudwatch
from aws_cdk import aws_sqs as sqs
from constructs import Construct

from routed.cdk.ids import construct_id
from routed.plan.consumer import MAX_TIMEOUT, QUEUE_RETENTION_DAYS, Consumer
from routed.plan.function import FunctionPlan
from routed.runtime.logs import DEAD_LETTERS, FAILURES, HELD, NAMESPACE, OUTBOX_OVERDUE

_HOUR, _PERIOD, _OVERDUE_SECONDS = 3600, 300, 900
FAILING_PERIODS, FAILURE_PERIODS = 3, 5
_MISSING = cloudwatch.TreatMissingData


class Alarms:
    def __init__(
        self,
        scope: Construct,
        plan: FunctionPlan,
        function_name: str,
        timeout: int | None,
        actions: list[cloudwatch.IAlarmAction],
        enabled: bool,
    ) -> None:
        self._scope, self._plan, self.actions, self.enabled = scope, plan, actions, enabled
        self._stack_name = Stack.of(scope).stack_name
        self._function_dimensions = {"FunctionName": function_name}
        self._periods_of_an_invocation = periods_of_an_invocation(timeout or MAX_TIMEOUT)
        self.by_name: dict[str, cloudwatch.Alarm] = {}

    def for_function(self) -> None:
        name, sources = self._plan.name, [consumer.source for consumer in self._plan.consumers.values()]
        self._add_for_invocations(
            "Errors",
            "Errors",
            f"An invocation of {name} failed or timed out. Search its log group for the level ERROR.",
        )
        self._add_for_invocations(
            "Throttles",
            "Throttles",
            f"Lambda is throttling {name}, so its messages are late. Raise its reserved concurrency or "
            "the account's limit, or lower max_concurrency on its queues.",
        )
        self._add_for_invocations(
            "Recursion",
            "RecursiveInvocationsDropped",
            f"Lambda took a chain of messages through {name} for a loop, and refuses its 17th. That message will be "
            "dead-lettered. End the loop, or pass recursive_loop=RecursiveLoop.ALLOW if the chain is meant.",
        )
        if any(source.settles != "reply" for source in sources):
            self._add(
                "Failures",
                metric_of(NAMESPACE, FAILURES, self._function_dimensions),
                f"Messages of {name} keep failing. Search its log group for the level ERROR, and fix the cause before "
                "they are dead-lettered. If that takes longer than an hour, run `routed pause`.",
                # The back-off of a lone message leaves some periods without a failure.
                periods=FAILURE_PERIODS,
                datapoints_to_alarm=FAILING_PERIODS,
            )
        if any(source.settles == "checkpoint" for source in sources):
            self._add_for_invocations(
                "IteratorAge",
                "IteratorAge",
                f"{name} is an hour behind on a stream, whose records expire. Look in its logs for a slow or failing "
                "handler, or add shards or memory.",
                threshold=_HOUR * 1000,
                statistic="Maximum",
            )
        if self._sources_have_destinations():
            self._add_for_invocations(
                "DestinationFailures",
                "DestinationDeliveryFailures",
                f"Lambda could not store a failed message of {name}, and dropped it. Check that the role may write to "
                "the failure bucket or queue and use its key, then recover the records from the stream.",
            )

    def for_callers_destination(self) -> None:
        if not self._sources_have_destinations():  # Otherwise `for_function` adds the alarm.
            self._add_for_invocations(
                "DestinationFailures",
                "DestinationDeliveryFailures",
                f"Lambda could not store a failed call of {self._plan.name}, and dropped it. Check that the role may "
                "write to the failure queue and use its key, then ask the caller to send it again.",
            )

    def for_function_dead_letters(self) -> None:
        self._add_for_invocations(
            "DeadLetterErrors",
            "DeadLetterErrors",
            f"Lambda could not store a failed call of {self._plan.name}, and dropped it. Check that the role may "
            "write to the failure queue and use its key, then ask the caller to send it again.",
        )

    def for_queue(self, consumer: Consumer, queue: sqs.IQueue) -> None:
        self._add(
            "OldestMessage",
            metric_of("AWS/SQS", "ApproximateAgeOfOldestMessage", {"QueueName": queue.queue_name}, "Maximum"),
            f"Messages are waiting too long on {self._subject(consumer)}, and expire after "
            f"{QUEUE_RETENTION_DAYS} days by default. Run `routed status`, then look for throttles, failures or a "
            "disabled mapping.",
            consumer,
            threshold=max(_HOUR, 2 * consumer.visibility),
        )

    def for_dead_letter_queue(self, consumer: Consumer, queue: sqs.IQueue, *, archived: bool) -> None:
        name = {"QueueName": queue.queue_name}
        if archived:
            # The archive reports on the queue and the bucket together. SQS would miss what the archive holds or hides.
            held = metric_of(NAMESPACE, HELD, name, "Maximum")
            self._add(
                "DeadLetters",
                held,
                self._dead_letters_description(consumer, "dead letters"),
                consumer,
                periods=2,
                datapoints_to_alarm=1,
            )
        else:
            visible = metric_of("AWS/SQS", "ApproximateNumberOfMessagesVisible", name, "Maximum")
            description = self._dead_letters_description(consumer, "dead letters, which expire within 14 days")
            self._add("DeadLetters", visible, description, consumer)

    def for_failure_bucket(self, consumer: Consumer, mapping_id: str) -> None:
        rejected = metric_of(NAMESPACE, DEAD_LETTERS, self._function_dimensions | {"Source": consumer.source.name})
        self._add(
            "DeadLetters",
            rejected,
            self._dead_letters_description(consumer, "records that the dispatcher dead-lettered"),
            consumer,
        )
        exhausted = metric_of(
            "AWS/Lambda", "OnFailureDestinationDeliveredEventCount", {"EventSourceMappingUUID": mapping_id}
        )
        self._add(
            "RetriesExhausted",
            exhausted,
            self._dead_letters_description(consumer, "records that Lambda dead-lettered"),
            consumer,
        )

    def for_stream_mapping(self, consumer: Consumer, mapping_id: str) -> None:
        """Add an alarm for a stream that is not polled. IteratorAge has no data while the function is not invoked."""
        self._add(
            "NotPolled",
            metric_of("AWS/Lambda", "PolledEventCount", {"EventSourceMappingUUID": mapping_id}, "SampleCount"),
            f"Lambda has not read {self._subject(consumer)} for an hour, and its records expire. Check that the "
            "mapping is enabled, its last processing result, and that the role may read the stream and use its key.",
            consumer,
            periods=12,
            on_silence=True,
        )

    def for_outbox(self, sweep: Construct) -> None:
        """Each sweep that works reports how overdue the oldest row is. So one metric also shows whether sweeps run."""
        name, listing = self._plan.name, f"`routed outbox list --stack {self._stack_name}`"
        self._add(
            "OutboxOverdue",
            metric_of(NAMESPACE, OUTBOX_OVERDUE, self._function_dimensions, "Maximum"),
            f"A row in the outbox of {name} is 15 minutes overdue. Run {listing}, and search the logs for its id. "
            "Either its destination refuses it, or no function publishes there any more.",
            threshold=_OVERDUE_SECONDS,
            periods=3,
            datapoints_to_alarm=1,
        )
        self._add(
            "OutboxNotSwept",
            metric_of(NAMESPACE, OUTBOX_OVERDUE, self._function_dimensions, "SampleCount"),
            f"No sweep of the outbox of {name} has worked for 20 minutes, so timers and unsent rows wait. Check that "
            "its Sweep schedule is enabled, and search the log group for the source outbox.",
            periods=4,
            on_silence=True,
        )
        if self.enabled:
            self.by_name["OutboxNotSwept"].node.add_dependency(sweep)  # A rate fires as soon as it is created.

    def for_api(self, consumer: Consumer, metric: cloudwatch.IMetric) -> None:
        self._add(
            "ServerErrors",
            metric,
            f'The API "{consumer.source.name}" has answered with a 5xx. Its access log has the route and the '
            f"request id. Search the log group of {self._plan.name} for that id.",
            consumer,
        )

    def for_sender(self, consumer: Consumer, sender: str, metric: cloudwatch.IMetric, *names: str) -> None:
        self._add(
            "Undelivered",
            metric,
            f"{sender} could reach neither the queue nor the dead-letter queue of {self._subject(consumer)}, and "
            "dropped a message. Check their policies and key, then have it sent again.",
            consumer,
            sender_names=names,
        )

    def _add_for_invocations(
        self, name: str, metric: str, description: str, threshold: int = 1, statistic: str = "Sum"
    ) -> None:
        """Add an alarm on one of Lambda's metrics for the function, which any one period can set off."""
        self._add(
            name,
            metric_of("AWS/Lambda", metric, self._function_dimensions, statistic),
            description,
            threshold=threshold,
            periods=self._periods_of_an_invocation,
            datapoints_to_alarm=1,
        )

    def _sources_have_destinations(self) -> bool:
        sources = [consumer.source for consumer in self._plan.consumers.values()]
        return any(source.store and source.settles != "per_item" for source in sources)

    def _subject(self, consumer: Consumer) -> str:
        return f'the source "{consumer.source.name}" of {self._plan.name}'

    def _dead_letters_description(self, consumer: Consumer, what: str) -> str:
        arguments = f"{consumer.source.name} --stack {self._stack_name}"
        return (
            f"There are {what}, on {self._subject(consumer)}. Run `routed dlq list {arguments}` for the reasons, "
            f"fix the cause, then run `routed dlq redrive {arguments}`."
        )

    def _add(
        self,
        name: str,
        metric: cloudwatch.IMetric,
        description: str,
        consumer: Consumer | None = None,
        threshold: int = 1,
        periods: int = 1,
        datapoints_to_alarm: int | None = None,
        on_silence: bool = False,
        sender_names: tuple[str, ...] = (),
    ) -> None:
        if not self.enabled:
            return
        names = [consumer.source.name, *sender_names] if consumer else []
        alarm = self.by_name["/".join([*names, name])] = cloudwatch.Alarm(
            self._scope,
            construct_id(f"{name}Alarm", *names),
            metric=metric,
            threshold=threshold,
            evaluation_periods=periods,
            datapoints_to_alarm=datapoints_to_alarm,
            comparison_operator=cloudwatch.ComparisonOperator.LESS_THAN_THRESHOLD if on_silence else None,
            treat_missing_data=_MISSING.BREACHING if on_silence else _MISSING.NOT_BREACHING,
            alarm_description=description,
        )
        if self.actions:
            alarm.add_alarm_action(*self.actions)


def periods_of_an_invocation(timeout: int) -> int:
    """Return how far back an alarm must look. Lambda reports at an invocation's end, but dates that at its start."""
    return ceil(timeout / _PERIOD) + 1


def metric_of(namespace: str, name: str, dimensions: dict[str, str], statistic: str = "Sum") -> cloudwatch.Metric:
    """Return a metric with CDK's default period of five minutes."""
    return cloudwatch.Metric(namespace=namespace, metric_name=name, dimensions_map=dimensions, statistic=statistic)
