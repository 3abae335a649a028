"""One function with an outbox, which any release can run: `python outbox_release.py SETTINGS STEPS`.

Both arguments are JSON. It prints where its package is, the jobs whose handlers ran, and what was sent.
"""

import json
import sys
import time
from types import SimpleNamespace

import psycopg

import routed
from routed import Dispatcher, EventRegistry, Queue
from routed.outbox import DynamoOutbox, SqlOutbox, Transaction
from routed.registry.outbox import SWEEP
from routed.runtime.aws.client import Aws
from routed.runtime.aws.wiring import Wiring

ARN = "arn:aws:sqs:us-east-1:000000000000:{}"
settings, steps = map(json.loads, sys.argv[1:])
ran, sent = [], []


class WithQueues(Aws):
    """DynamoDB is real. The queues refuse every message until a step opens them."""

    is_open, seconds_ahead = False, 0

    def call(self, service, operation, params, region, seconds):
        if service == "dynamodb":
            return super().call(service, operation, params, region, seconds)
        entries = params["Entries"] if self.is_open else []
        sent.extend(json.loads(entry["MessageBody"])["id"] for entry in entries)
        return {"Successful": [{"Id": entry["Id"]} for entry in entries]}

    def now(self):
        return time.time() + self.seconds_ahead

    def pause(self, seconds):
        pass

    def write_metrics(self, invocation):
        pass


def connect():
    with psycopg.connect(settings["database"]) as connection:
        yield connection


registry, service = EventRegistry(), psycopg.Connection if settings["database"] else Transaction
registry.provide(psycopg.Connection, connect, scope="message")
registry.outbox(SqlOutbox(service) if settings["database"] else DynamoOutbox())
publishers = {
    "plain": registry.publishes(Queue("plain"), "K", dict),
    "fifo": registry.publishes(Queue("fifo", fifo=True), "K", dict),
    "other key": registry.publishes(Queue("fifo", fifo=True), "Other", dict),
}


def work(job: dict, transaction: service):
    ran.append(job["id"])
    if "cancel" in job:
        publishers[job["to"]].cancel(job["cancel"])
    else:
        publishers[job["to"]].send(job, delay=job.get("delay"), name=job.get("name"))


registry.register("ById", work, source=Queue("jobs"), idempotent=True)
registry.register("ByKey", work, source=Queue("jobs"), idempotent=lambda job: {"é": job["id"], "a": 1})
destinations = {"queue:plain": ARN.format("plain"), "queue:fifo": ARN.format("fifo.fifo")}
wiring = Wiring(
    {"jobs": "jobs"}, destinations=destinations, table=settings["keys"], outbox_table=settings["rows"], stack="S"
)
aws = WithQueues()
function = Dispatcher(registry, report_batch_item_failures=True, wiring=wiring, aws=aws)
context = SimpleNamespace(aws_request_id="1", get_remaining_time_in_millis=lambda: 30_000)
for step in steps:
    if "sweep_after" in step:
        aws.is_open, aws.seconds_ahead = True, step["sweep_after"]
        assert function(SWEEP, context)["error"] is None
        continue
    body = json.dumps({"event_type": step.get("key", "ById")} | step)
    record = {"messageId": step["id"], "body": body, "eventSource": "aws:sqs", "eventSourceARN": ARN.format("jobs")}
    assert function({"Records": [record]}, context) == {"batchItemFailures": []}
print(json.dumps({"package": routed.__file__, "ran": ran, "sent": sent}))
