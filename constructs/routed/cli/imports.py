"""Finds the resources that an app imports and a fresh emulator lacks."""

import json
import re
from collections.abc import Iterator
from typing import Any

from botocore.exceptions import ClientError

from routed.cli.emulator import Emulator
from routed.plan.description import Described
from routed.runtime.aws.wiring import destination_id, resource_name

_LOOKS = {
    "sqs": ("get_queue_url", "QueueName"),
    "sns": ("get_topic_attributes", "TopicArn"),
    "kinesis": ("describe_stream_summary", "StreamName"),
    "s3": ("head_bucket", "Bucket"),
    "dynamodb": ("describe_table", "TableName"),
    "events": ("describe_event_bus", "Name"),
}


def missing(emulator: Emulator, functions: list[Described]) -> list[str]:
    return list(dict.fromkeys(text for each in functions for text in _missing(emulator, each)))


def _missing(emulator: Emulator, function: Described) -> Iterator[str]:
    for source, where in function.plan.declarations():
        identity = function.identities.get(destination_id(source), "")
        arn = _filled(json.loads(identity), emulator) if identity.startswith(('"', "{")) else ""
        if (found := re.fullmatch(r"arn:[\w-]+:(\w+):[^?]+", arn)) and found[1] in _LOOKS:
            operation, parameter = _LOOKS[found[1]]
            try:
                getattr(emulator.client(found[1]), operation)(
                    **{parameter: arn if parameter.endswith("Arn") else resource_name(arn)}
                )
            except ClientError:
                yield f"{where}: {source.label} of {function.plan.name} is imported as {arn}, which the emulator lacks."


def _filled(value: Any, emulator: Emulator) -> str:
    """With ? for what only a deploy can tell."""
    match value:
        case {"Fn::Join": [separator, parts]}:
            return str(separator).join(_filled(each, emulator) for each in parts)
        case {"Ref": name}:
            known = {"AWS::Partition": "aws", "AWS::Region": emulator.region, "AWS::AccountId": emulator.account}
            return known.get(name, "?")
    return value if isinstance(value, str) else "?"
