"""The one file that was written to move the five functions in lambdas/ over."""

import os
from pathlib import Path

from aws_cdk import App, Stack
from aws_cdk import aws_sqs as sqs

from routed import Attribute, BodyField
from routed.cdk import RoutedFunction

HERE = Path(__file__).parent
QUEUES = {
    "orders": {},
    "imports": {"key_from": BodyField("type")},
    "alerts": {"key_from": Attribute("event_type"), "default_key": "Alert.Raised"},
    "accounts": {},
}
SCHEDULES = {"reports": {"Report.Daily": "cron(0 6 * * ? *)"}, "accounts": {"Accounts.Sweep": "cron(0 3 * * ? *)"}}


def build(app, stage, journal="journal"):
    stack, is_dev = Stack(app, stage), stage == "dev"

    def existing(name):
        return sqs.Queue.from_queue_arn(stack, name, stack.format_arn(service="sqs", resource=f"{stage}-{name}"))

    for name in dict.fromkeys([*QUEUES, *SCHEDULES]):
        props, options = {}, {}
        if name in QUEUES:
            props = {"sources": {"default": existing(name)}, "dead_letter_queues": {"default": existing(f"{name}-dlq")}}
            options["default"] = QUEUES[name] | ({"batch_size": 2} if is_dev else {})
        if name in SCHEDULES:
            options["schedules"] = {"enabled": not is_dev}
        RoutedFunction(
            stack,
            name.title(),
            entry=HERE / "lambdas" / name,
            include=[HERE / "shared"],
            environment={"JOURNAL": journal, "STAGE": stage},
            schedules=SCHEDULES.get(name),
            options=options,
            alias=None if is_dev else "live",
            alarm_emails=["ops@example.com"],
            **props,
        )
    return stack


if __name__ == "__main__":
    app = App()
    for stage in ("dev", "prod"):
        build(app, stage, os.fspath(HERE.parent / "journal"))
    app.synth()
