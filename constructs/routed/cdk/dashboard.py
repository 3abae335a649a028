"""One dashboard for a function."""

from collections.abc import Mapping

from aws_cdk import aws_cloudwatch as cloudwatch
from aws_cdk import aws_sqs as sqs

from routed.cdk.alarms import metric_of
from routed.cdk.build import FunctionBuild
from routed.runtime.logs import COUNT, DEAD_LETTERS, DURATION, FAILURES, NAMESPACE


def build_dashboard(build: FunctionBuild, per_route: bool) -> cloudwatch.Dashboard:
    scope, function = build.scope, {"FunctionName": build.function.function_name}

    def queue_metrics(queues: Mapping[str, sqs.IQueue], name: str) -> list[cloudwatch.IMetric]:
        return [
            metric_of("AWS/SQS", name, {"QueueName": queue.queue_name}, "Maximum").with_(label=source)
            for source, queue in queues.items()
            if source in build.plan.consumers
        ]

    def route_metrics(name: str, statistic: str) -> list[cloudwatch.IMetric]:
        query = f'{{{NAMESPACE},FunctionName,Source,Key}} FunctionName="{function["FunctionName"]}" MetricName="{name}"'
        search = cloudwatch.MathExpression(expression=f"SEARCH('{query}', '{statistic}')", using_metrics={}, label="")
        return [search] if per_route else []

    has_stream = any(consumer.source.settles == "checkpoint" for consumer in build.plan.consumers.values())
    graphs: dict[str, list[cloudwatch.IMetric]] = {
        "Invocations": [metric_of("AWS/Lambda", name, function) for name in ("Invocations", "Errors", "Throttles")],
        "Duration": [metric_of("AWS/Lambda", "Duration", function, statistic) for statistic in ("p50", "p99")],
        "Failed messages": [metric_of(NAMESPACE, name, function) for name in (FAILURES, DEAD_LETTERS)],
        "Backlog": queue_metrics(scope.queues, "ApproximateNumberOfMessagesVisible"),
        "Oldest message": queue_metrics(scope.queues, "ApproximateAgeOfOldestMessage"),
        "Dead letters": queue_metrics(scope.dead_letter_queues, "ApproximateNumberOfMessagesVisible"),
        "Iterator age": [metric_of("AWS/Lambda", "IteratorAge", function, "Maximum")] if has_stream else [],
        "Messages by route": route_metrics(COUNT, "Sum"),
        "Duration by route, p99": route_metrics(DURATION, "p99"),
    }
    alarms: list[cloudwatch.IAlarm] = list(build.alarms.by_name.values())
    widgets: list[cloudwatch.IWidget] = []
    if alarms:
        widgets.append(cloudwatch.AlarmStatusWidget(title="Alarms", alarms=alarms[:100], width=24))
    widgets += [
        cloudwatch.GraphWidget(title=title, left=metrics, width=8) for title, metrics in graphs.items() if metrics
    ]
    return cloudwatch.Dashboard(scope, "Dashboard", widgets=[widgets])
