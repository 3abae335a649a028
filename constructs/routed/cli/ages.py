"""Asks CloudWatch how old the messages of a source are."""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from routed.runtime.aws.wiring import CallAws


class Age(NamedTuple):
    measured_at: datetime
    length: timedelta

    @property
    def began_at(self) -> datetime:
        return self.measured_at - self.length


def age_of_oldest_message(call: CallAws, queue_name: str, end: datetime) -> Age | None:
    return _latest(call, "AWS/SQS", "ApproximateAgeOfOldestMessage", "QueueName", queue_name, "seconds", end)


def iterator_age(call: CallAws, function_name: str, end: datetime) -> Age | None:
    """Lambda reports one value for all of a function's streams."""
    return _latest(call, "AWS/Lambda", "IteratorAge", "FunctionName", function_name, "milliseconds", end)


def _latest(
    call: CallAws, namespace: str, metric: str, dimension: str, name: str, unit: str, end: datetime
) -> Age | None:
    """Return a metric's last maximum in the quarter of an hour before `end`."""
    points = call(
        "cloudwatch",
        "get_metric_statistics",
        None,
        Namespace=namespace,
        MetricName=metric,
        Dimensions=[{"Name": dimension, "Value": name}],
        StartTime=end - timedelta(minutes=15),
        EndTime=end,
        Period=60,
        Statistics=["Maximum"],
    )["Datapoints"]
    ages = [Age(point["Timestamp"].astimezone(UTC), timedelta(**{unit: point["Maximum"]})) for point in points]
    return max(ages, default=None)
