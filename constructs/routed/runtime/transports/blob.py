"""S3 notifications, from the buffer queue or delivered directly, in S3's own form or EventBridge's."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote_plus

from routed.registry.delivery import Reject
from routed.registry.models import BlobEvent
from routed.registry.sources import Blob, Source
from routed.runtime.calls import Bound, Message
from routed.runtime.cursor import Cursor, log
from routed.runtime.decoding import Document, parse
from routed.runtime.keys import showable
from routed.runtime.table import run_document
from routed.runtime.transports.sqs import SqsTransport

_KEYS = {
    "ObjectCreated": "created",
    "Object Created": "created",
    "ObjectRemoved": "removed",
    "LifecycleExpiration": "removed",
    "Object Deleted": "removed",
}


class BlobTransport(SqsTransport):
    def __init__(self, source: Source, routes: Sequence[Bound]) -> None:
        super().__init__(source, routes)
        filters = [(declared, bound) for bound in routes if isinstance(declared := bound.route.source, Blob)]
        self._filters = sorted(
            filters, key=lambda each: (-len(each[0].prefix), -len(each[0].suffix), each[1].route.key is None)
        )

    def deliver(self, body: str, message: Message, cursor: Cursor) -> None:
        event = parse(body).value
        if isinstance(event, dict) and event.get("Event") == "s3:TestEvent":
            return
        records = event.get("Records") if isinstance(event, dict) else None
        for record in records if isinstance(records, list) and records else [event]:
            self._route(record, message, cursor)

    def receive(self, event: Any, cursor: Cursor) -> None:
        self._route(event, Message(str(cursor.message_id()), str(cursor.message_id())), cursor)

    def _route(self, record: Any, message: Message, cursor: Cursor) -> None:
        key, blob = read_notification(record)
        cursor.key = key
        if key in self.table.ignored:
            return
        for declared, bound in self._filters:
            if bound.route.key in (key, None) and declared.matches(blob["key"]):
                if blob["sequencer"]:
                    message = message._replace(identity=f"{key}:{blob['bucket']}/{blob['key']}:{blob['sequencer']}")
                run_document(bound, Document(blob), message, cursor)
                return
        # S3 forbids overlapping filters, so the notification can be wider than the routes.
        log.info("No route subscribes to this object.")


def read_notification(record: Any) -> tuple[str, dict[str, Any]]:
    """The route key and the fields of a BlobEvent."""
    try:
        if "s3" in record:
            name, about, time = record["eventName"], record["s3"], record.get("eventTime")
            object_key = unquote_plus(about["object"]["key"])
        else:  # EventBridge does not encode the key.
            name, about, time = record["detail-type"], record["detail"], record.get("time")
            object_key = str(about["object"]["key"])
        found = about["object"]
        key = _KEYS.get(name.removeprefix("s3:").partition(":")[0])
        values = (
            about["bucket"]["name"],
            object_key,
            found.get("size"),
            found.get("eTag", found.get("etag")),
            found.get("versionId", found.get("version-id")),
            found.get("sequencer"),
            time,
        )
    except (LookupError, TypeError, AttributeError):
        raise Reject("the body is no S3 notification") from None
    if key is None:
        raise Reject(f'the S3 event "{showable(name)}" is neither "created" nor "removed"')
    return key, dict(zip(BlobEvent.model_fields, values, strict=True))
