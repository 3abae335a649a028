"""Kinesis records."""

from binascii import a2b_base64, b2a_base64
from collections.abc import Sequence
from typing import Any

from routed.registry.delivery import Reject
from routed.registry.sources import Source
from routed.runtime.calls import Bound, Message
from routed.runtime.cursor import Cursor
from routed.runtime.shortcuts import by_body
from routed.runtime.stream_batch import Aggregate
from routed.runtime.transports import Transport

KPL_MAGIC = b"\xf3\x89\x9a\xc2"
PART = "subSequenceNumber"


class StreamTransport(Transport):
    origin = "aws:kinesis"

    def __init__(self, source: Source, routes: Sequence[Bound]) -> None:
        super().__init__(source, routes)
        self._by_body = by_body(self.table, str.encode, may_be_wrapped=False)

    def identify(self, record: Any) -> str:
        return str(record["kinesis"]["sequenceNumber"])

    def body_of(self, record: Any) -> bytes:
        return a2b_base64(record["kinesis"]["data"])

    def handle(self, record: Any, cursor: Cursor) -> None:
        try:
            data = a2b_base64(record["kinesis"]["data"])
        except ValueError:
            cursor.key = cursor.unread = None
            raise Reject("the record's data is not base64") from None
        if self._by_body(data, cursor):
            return
        kinesis = record["kinesis"]
        split(record, data)
        identity = f"{record.get('eventID', kinesis['sequenceNumber'])}/{kinesis.get(PART, 0)}"
        attributes = {"partition_key": kinesis.get("partitionKey", "")}
        self.table.deliver(data, Message(kinesis["sequenceNumber"], identity, attributes), cursor)


def split(record: Any, data: bytes) -> None:
    """Raise Aggregate if the record is one."""
    if not data.startswith(KPL_MAGIC) or PART in record["kinesis"]:
        return
    from routed.runtime.kpl import unpack

    if parts := unpack(data):
        changes = (
            {"partitionKey": key, "data": b2a_base64(part, newline=False).decode(), PART: index}
            for index, (key, part) in enumerate(parts)
        )
        raise Aggregate({**record, "kinesis": {**record["kinesis"], **change}} for change in changes)
