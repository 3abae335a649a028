"""Answers what is asked of a function's outbox: by the sweep's schedule, and by `routed outbox`."""

import json
from base64 import b64encode
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from routed.outbox.failures import log_failure
from routed.outbox.rows import Row, name_alone, stored_name
from routed.outbox.store import Selection, Store
from routed.outbox.sweep import sweep
from routed.runtime.invocation import Invocation

MAX_LISTED = 5000
_EPOCH = datetime.fromtimestamp(0, UTC)


def answer(request: dict[str, Any], store: Store, invocation: Invocation) -> dict[str, Any]:
    """This does not raise. Lambda would repeat a failed sweep and store it as a dead letter, to no purpose."""
    try:
        match request:
            case {"do": "sweep"}:
                return sweep(store, invocation, request.get("seconds"))
            case {"do": "list", "select": dict(selection), "limit": int(limit)}:
                found = _find(store, invocation, Selection(**selection), min(limit, MAX_LISTED))
                return {"rows": [_summary(row) for row in found]}
            case {"do": "cancel", "select": dict(selection)}:
                removed = [store.remove(row) for row in _find(store, invocation, Selection(**selection), 1)]
                return {"rows": [_summary(row) | _contents(row) for row in removed if row]}
        return {"error": "this version of the function does not know that request"}
    except Exception as error:
        return {"error": log_failure("The outbox cannot be reached", error)}


def _find(store: Store, invocation: Invocation, selection: Selection, limit: int) -> list[Row]:
    """A name is looked for alone, and with each key that this function publishes."""
    names = {selection.name}
    if selection.name is not None:
        names |= {stored_name(selection.name, publisher.key) for publisher in invocation.publishers.destinations}
    found = [row for name in names for row in store.find(selection._replace(name=name), limit)]
    return sorted(found, key=lambda row: row.place)[:limit]


def _summary(row: Row) -> dict[str, Any]:
    key = None
    with suppress(ValueError, LookupError, TypeError):  # A row that cannot be read must still be listed.
        key = json.loads(row.envelope)["key"]
    due_at = (_EPOCH + timedelta(microseconds=row.due_at)).isoformat(timespec="seconds")
    return {
        "id": row.id,
        "destination": row.destination,
        "key": key,
        "name": row.name and name_alone(row.name),
        "group": row.ordered_group,
        "due_at": due_at,
    }


def _contents(row: Row) -> dict[str, Any]:
    return {"envelope": row.envelope, "body_base64": b64encode(row.body).decode()}
