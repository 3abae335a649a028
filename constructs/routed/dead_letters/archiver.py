"""The function that moves dead letters into a bucket before their queue lets them expire.

A message is deleted only after its object is stored, so a run that is killed loses none.
"""

import json
import logging
import os
import sys
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Any

from routed.dead_letters.archive_store import archive_object, has_archived
from routed.dead_letters.model import DeadLetter
from routed.dead_letters.queue_store import QueueStore
from routed.dead_letters.redrive import RedriveFailure, Redriver, redrive
from routed.runtime.aws import sqs
from routed.runtime.aws.client import Aws
from routed.runtime.aws.wiring import CallAws, resource_name
from routed.runtime.errors import error_code
from routed.runtime.logs import ARCHIVE_RUNS, HELD, log, metric_line

BUCKET = "ROUTED_ARCHIVE"
DAYS_BEFORE_EXPIRY = 3
ARCHIVE_ALL_THRESHOLD = 50_000
"""A queue with this many messages is archived whole, whatever their age.

Finding the old messages means hiding the newer ones, and SQS can hide at most 120,000.
"""
_HOUR, _DAY = 3600, 86_400
_aws = Aws()


def handler(event: Any, context: Any) -> None:
    """Archive or report. `event["queues"]` maps the ARN of each dead-letter queue to its KMS key, if it has one.

    `event["at"]` is the time for which the run was scheduled. A run without one reads every queue.
    """

    def call(service: str, operation: str, region: str | None, /, **params: Any) -> Any:
        return getattr(_aws.client(service, region), operation)(**params)

    log.setLevel(logging.INFO)
    # An alarm fires if this metric stops.
    task = {"FunctionName": context.function_name, "Task": event["do"]}
    sys.stdout.write(metric_line("INFO", task, [list(task)], {ARCHIVE_RUNS: 1}) + "\n")
    sys.stdout.flush()
    if event["do"] == "move":
        archive(call, os.environ[BUCKET], event["queues"], scheduled_hour=_hours_since_1970(event.get("at", "")))
    else:
        report(call, os.environ[BUCKET], event["queues"])


def _hours_since_1970(text: str) -> int | None:
    """Return None for Scheduler's placeholder, which is still there when a person runs the schedule's input."""
    try:
        return int(datetime.fromisoformat(text).timestamp()) // _HOUR
    except ValueError:
        return None


def archive(
    call: CallAws,
    bucket: str,
    queues: dict[str, str | None],
    now: Callable[[], float] = time.time,
    scheduled_hour: int | None = None,
) -> None:
    def archive_queue(arn: str) -> str | None:
        return _archive_queue(call, bucket, arn, queues[arn], now(), scheduled_hour)

    _run_for_queues(queues, archive_queue, "archived")


def report(call: CallAws, bucket: str, queues: dict[str, str | None]) -> None:
    """Write a metric for each queue that has dead letters, archived or not. The DeadLetters alarms watch it."""

    def report_queue(arn: str) -> None:
        # Check the queue first. A message reaches the bucket before it leaves the queue, so this order misses none.
        if QueueStore(call, arn, _unparsed_letter, log.info).count() or has_archived(call, bucket, arn):
            queue = {"QueueName": resource_name(arn)}
            sys.stdout.write(metric_line("ERROR", queue, [list(queue)], {HELD: 1}) + "\n")

    try:
        _run_for_queues(queues, report_queue, "counted")
    finally:
        sys.stdout.flush()


def _run_for_queues(queues: Collection[str], work: Callable[[str], str | None], past_participle: str) -> None:
    """Run `work` for every queue, then raise if it raised or returned a problem for any of them."""

    def attempt(arn: str) -> str | None:
        try:
            return work(arn)
        except Exception as error:
            return error_code(error)

    with ThreadPoolExecutor(8) as pool:
        problems = {arn: problem for arn, problem in zip(queues, pool.map(attempt, queues), strict=True) if problem}
    if problems:
        raise RuntimeError(f"dead letters were not {past_participle}: {json.dumps(problems)}")


def _archive_queue(
    call: CallAws, bucket: str, arn: str, key: str | None, now: float, scheduled_hour: int | None
) -> str | None:
    """Move the messages that will soon expire into the bucket. Return what went wrong, or None."""
    store = QueueStore(call, arn, _unparsed_letter, log.info)
    if not (count := store.count()):
        return None
    settings = sqs.call_queue(call, "get_queue_attributes", arn, AttributeNames=["MessageRetentionPeriod"])
    retention = int(settings["Attributes"]["MessageRetentionPeriod"])
    margin = min(DAYS_BEFORE_EXPIRY * _DAY, retention // 2)
    oldest_kept = now - retention + margin
    # Only receiving a message shows its age. So read three times within the margin: daily for a 14-day queue.
    hours_between_reads = max(margin // 3 // _HOUR, 1)
    if count < ARCHIVE_ALL_THRESHOLD and scheduled_hour is not None and scheduled_hour % hours_between_reads != 0:
        return None
    is_fifo = arn.endswith(".fifo")
    encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": key} if key else {}

    def is_due(letter: DeadLetter) -> bool:
        sent_at = int(letter.original["Attributes"]["SentTimestamp"]) / 1000
        return count >= ARCHIVE_ALL_THRESHOLD or sent_at <= oldest_kept

    def put(letter: DeadLetter) -> RedriveFailure | None:
        name, body = archive_object(arn, letter.original)
        try:
            call("s3", "put_object", None, Bucket=bucket, Key=name, Body=body, **encryption)
        except Exception as error:
            return RedriveFailure(error_code(error), blocks_group=is_fifo)
        log.info("Archived the dead letter %s as %s.", letter.id, name)
        return None

    with ThreadPoolExecutor(sqs.MAX_ENTRIES) as pool:
        # A redrive reads the archive first. So FIFO messages are stored one at a time, and never out of order.
        to_bucket = Redriver(lambda letters: list(pool.map(put, letters)), 1 if is_fifo else sqs.MAX_ENTRIES)
        result = redrive(store, to_bucket, is_due)
    log.info("Archived %d dead letters of %s.", result.removed, arn)
    if result.kept:
        return next(iter(result.kept))
    return f"about {store.unreached} were out of reach" if store.is_incomplete else None


def _unparsed_letter(message: Any) -> DeadLetter:
    group = message["Attributes"].get("MessageGroupId")
    return DeadLetter(message["MessageId"], None, "", "", group=group, original=message)
