"""SQS's batch calls, and the form in which Lambda delivers its messages."""

from binascii import a2b_base64
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from routed.runtime.aws.batching import batches
from routed.runtime.aws.client import CallAws
from routed.runtime.aws.wiring import queue_url, region_of
from routed.runtime.route.decoding import json_or_none

MAX_ENTRIES, MAX_BYTES, MAX_ATTRIBUTES = 10, 1024 * 1024, 10
REASON = "routed_reason"
Entry = dict[str, Any]


def call_queue(call: CallAws, operation: str, arn: str, **params: Any) -> Any:
    return call("sqs", operation, region_of(arn), QueueUrl=queue_url(arn), **params)


def call_batches(call: CallAws, operation: str, arn: str, entries: Iterable[Entry]) -> Iterator[Entry]:
    """The result of each entry, in order. One that was not accepted has a "Code"."""
    for batch in batches(entries, MAX_ENTRIES, MAX_BYTES, entry_size):
        yield from results(call_queue(call, operation, arn, Entries=numbered(batch)), len(batch))


def numbered(entries: list[Entry]) -> list[Entry]:
    return [entry | {"Id": str(index)} for index, entry in enumerate(entries)]


def results(answer: Any, count: int) -> list[Entry]:
    """Of numbered entries. SNS answers in the same form."""
    found = {each["Id"]: {"Code": each.get("Code") or "Failed"} for each in answer.get("Failed", ())}
    found |= {each["Id"]: {"MessageId": each.get("MessageId")} for each in answer.get("Successful", ())}
    return [found.get(str(index), {"Code": "Unanswered"}) for index in range(count)]


def entry_size(entry: Mapping[str, Any], body_field: str = "MessageBody") -> int:
    """As SQS and SNS count it: the body, and each attribute's name, type and value."""
    body, attributes = entry.get(body_field, ""), entry.get("MessageAttributes", {})
    parts = [body, *attributes, *(value for attribute in attributes.values() for value in attribute.values())]
    return sum(len(part.encode(errors="replace") if isinstance(part, str) else part) for part in parts)


def copy_of(record: Any, fifo: bool, without: Iterable[str] = ()) -> Entry:
    """The entry that sends a record's message again. On a FIFO queue, sending it twice makes one message."""
    attributes, system = {}, record.get("attributes") or {}
    for name, each in (record.get("messageAttributes") or {}).items():
        if name not in without:
            value = attribute_value(each)
            field = "StringValue" if isinstance(value, str) else "BinaryValue"
            attributes[name] = {"DataType": each.get("dataType", "String"), field: value}
    entry: Entry = {"MessageBody": record["body"], "MessageAttributes": attributes}
    if fifo:
        entry["MessageDeduplicationId"] = record["messageId"]
    if "MessageGroupId" in system:
        entry["MessageGroupId"] = system["MessageGroupId"]
    # Lambda counts a chain's invocations in "Lineage". A copy that kept it would be stopped as a loop again.
    header = ";".join(part for part in system.get("AWSTraceHeader", "").split(";") if not part.startswith("Lineage="))
    if header:
        trace = {"DataType": "String", "StringValue": header}
        entry["MessageSystemAttributes"] = {"AWSTraceHeader": trace}
    return entry


def any_redelivered(records: Iterable[Any]) -> bool:
    try:
        return {record["attributes"]["ApproximateReceiveCount"] for record in records} != {"1"}
    except (KeyError, TypeError):
        return True


def filterable(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """A record's attributes as SNS's filters see them, which is without the binary ones."""
    texts = {name: each for name, each in attributes.items() if "stringValue" in each}
    return {
        name: each["stringValue"] if each.get("dataType") == "String" else json_or_none(str(each["stringValue"]))
        for name, each in texts.items()
    }


def group_of(record: Any) -> str | None:
    group: str | None = (record.get("attributes") or {}).get("MessageGroupId")
    return group


def attribute_value(attribute: Any) -> str | bytes:
    text: str | None = attribute.get("stringValue")
    return binary(attribute.get("binaryValue") or "") if text is None else text


def binary(text: str) -> bytes:
    return a2b_base64(text + "==")
