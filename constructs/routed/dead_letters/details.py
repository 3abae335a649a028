"""Reads what is known about a dead letter's failure. Anyone may have written it, so a wrong field is left out."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from routed.runtime.failures import Frame, cause_at, kind_of, last_place
from routed.runtime.record import is_flow

_FRAME = r'File "(.+)", line (\d{1,9}), in (\S+)'


def read_details(stored: Any) -> dict[str, Any]:
    """Return the fields of a DeadLetter that are in the JSON value of `Failure.details`."""
    if not isinstance(stored, dict):
        return {}
    details = {name: stored[name] for name in ("cause", "original_id", "flow") if isinstance(stored.get(name), str)}
    if not is_flow(details.get("flow")):  # A redrive puts it in a traceparent.
        details.pop("flow", None)
    if type(stored.get("attempts")) is int:
        details["attempts"] = stored["attempts"]
    with suppress(ValueError, TypeError, OverflowError):
        time = datetime.fromisoformat(stored.get("failed_at"))  # type: ignore[arg-type]
        details["failed_at"] = time.replace(microsecond=0, tzinfo=time.tzinfo or UTC).astimezone(UTC)
    return details


def details_of_invocation(record: Any) -> dict[str, Any]:
    """Return those fields from the record that Lambda puts on a failure queue."""
    match record:
        case {"requestPayload": _}:
            request = record.get("requestContext")
            request = request if isinstance(request, dict) else {}
            return read_details(
                {
                    "cause": _cause_of_response(record.get("responsePayload")),
                    "failed_at": record.get("timestamp"),
                    "attempts": request.get("approximateInvokeCount"),
                    "original_id": request.get("requestId"),
                }
            )
    return {}


def _cause_of_response(response: Any) -> str | None:
    match response:
        case {"errorType": str(error_type)}:
            lines = response.get("stackTrace")
            found = re.findall(_FRAME, "\n".join(map(str, lines))) if isinstance(lines, list) else []
            place = last_place([Frame(file, int(line), function) for file, line, function in found])
            if error_type == "Reject" and found and place is None:  # The runtime rejected it.
                return kind_of(str(response.get("errorMessage")))
            return cause_at(error_type, place)
        case {"errorMessage": str(text)} if "Task timed out" in text:  # The text also has a time and a request id.
            return "it timed out"
    return None
