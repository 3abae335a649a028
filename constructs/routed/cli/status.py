"""`routed status`."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from routed.cli.deployed import AT_ONCE, DeployedSource, Deployment
from routed.cli.output import print_json, print_table, step
from routed.cli.stores import store_of
from routed.dead_letters.queue_store import queue_counts


def print_status(deployment: Deployment, as_json: bool) -> None:
    with step("Counting"):
        sources = deployment.sources()
        with ThreadPoolExecutor(AT_ONCE) as pool:
            rows = list(pool.map(partial(_status, deployment), sources))
    if as_json:
        return print_json(rows)
    cells = (
        (each.function, each.source, each.kind, _backlog(each, row), row["dead_letters"])
        for each, row in zip(sources, rows, strict=True)
    )
    return print_table(("Function", "Source", "Kind", "Backlog", "Dead letters"), cells, deployment.name)


def _status(deployment: Deployment, source: DeployedSource) -> dict[str, Any]:
    waiting, in_flight = queue_counts(deployment.call, source.queue) if source.queue else (None, None)
    store = store_of(deployment, source)
    return {
        "function": source.function,
        "source": source.source,
        "kind": source.kind,
        "waiting": waiting,
        "in_flight": in_flight,
        "seconds_behind": _seconds_behind(deployment, source) if source.failure_bucket else None,
        "dead_letters": store.count() if store else None,
    }


def _seconds_behind(deployment: Deployment, source: DeployedSource) -> int | None:
    """Lambda's latest iterator age, which is of all the function's streams together."""
    now = datetime.now(UTC)
    points = deployment.call(
        "cloudwatch",
        "get_metric_statistics",
        Namespace="AWS/Lambda",
        MetricName="IteratorAge",
        Dimensions=[{"Name": "FunctionName", "Value": source.lambda_name}],
        StartTime=now - timedelta(minutes=15),
        EndTime=now,
        Period=60,
        Statistics=["Maximum"],
    )["Datapoints"]
    return round(max(points, key=lambda point: point["Timestamp"])["Maximum"] / 1000) if points else None


def _backlog(source: DeployedSource, row: dict[str, Any]) -> str:
    if row["waiting"] is not None:
        return f"{row['waiting']} waiting, {row['in_flight']} in flight"
    if row["seconds_behind"] is not None:
        return f"{row['seconds_behind']} s behind"
    return "no recent reads" if source.failure_bucket else ""
