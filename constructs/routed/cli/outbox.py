"""`routed outbox list` and `cancel`. They ask the deployed function, which can reach the rows wherever they are."""

import json
from base64 import b64decode
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any

from routed.cli.deployed import Deployment
from routed.cli.output import MISUSED, CommandError, note, print_json, print_table, say, step
from routed.cli.system import MAX_PARALLEL_SOURCES
from routed.registry.errors import quoted
from routed.registry.outbox import OUTBOX_FIELD
from routed.runtime.aws.outputs import DeployedOutbox

Row = dict[str, Any]
_ENOUGH_TO_CHOOSE_FROM = 20


def list_rows(deployment: Deployment, name: str | None, limit: int, as_json: bool) -> None:
    found = [row for row, _ in _find(deployment, {"name": name}, limit + 1)]
    if as_json:
        print_json(found[:limit])
    elif found:
        columns = ("Due (UTC)", "Destination", "Key", "Name", "Group", "Id")
        cells = [(_due(row), row["destination"], row["key"], row["name"], row["group"], row["id"]) for row in found]
        print_table(columns, cells[:limit], f"The outbox of {deployment.name}")
    else:
        say("No row is waiting." if name is None else f'No waiting timer has the name "{name}".')
    if len(found) > limit:
        note(f"These are the first {limit}. Raise --limit for more.")


def cancel_row(deployment: Deployment, row_id: str | None, name: str | None, confirm: Callable[[str], bool]) -> None:
    if row_id is None and name is None:
        raise CommandError("give a row's id, or a timer's name with --name. `routed outbox list` shows both.", MISUSED)
    found = _find(deployment, {"id": row_id, "name": name}, _ENOUGH_TO_CHOOSE_FROM)
    if not found:
        raise CommandError("no such row is waiting. It may have been sent.")
    if len(found) > 1:
        choices = quoted(f"{row['id']} for {row['key']} on {row['destination']}" for row, _ in found)
        raise CommandError(f"several timers have that name. Add one of these ids: {choices}.", MISUSED)
    [(row, outbox)] = found
    if not confirm(f"Delete the message for {row['destination']} that is due at {_due(row)}, and never send it?"):
        raise CommandError("nothing was deleted.")
    selection = {"id": row["id"], "destination": row["destination"], "name": name}
    removed = _ask(deployment, outbox, {"do": "cancel", "select": selection})
    if not removed:
        raise CommandError("it was sent or replaced meanwhile.")
    say(f"Cancelled {row['id']}. It held:")
    say(removed[0]["envelope"])
    say(b64decode(removed[0]["body_base64"]).decode(errors="backslashreplace"))


def _find(deployment: Deployment, selection: dict[str, str | None], limit: int) -> list[tuple[Row, DeployedOutbox]]:
    """Ask every function, since each may have another database. Those that share one give the same rows."""
    request = {"do": "list", "select": selection, "limit": limit}
    with step("Asking the functions"), ThreadPoolExecutor(MAX_PARALLEL_SOURCES) as pool:
        outboxes = deployment.outboxes()
        answers = list(pool.map(lambda outbox: _ask(deployment, outbox, request), outboxes))
    by_id = {row["id"]: (row, outbox) for outbox, rows in zip(outboxes, answers, strict=True) for row in rows}
    return sorted(by_id.values(), key=lambda found: found[0]["due_at"])[:limit]


def _ask(deployment: Deployment, outbox: DeployedOutbox, request: dict[str, Any]) -> list[Row]:
    answer, error = deployment.invoke(outbox, json.dumps({OUTBOX_FIELD: request}).encode())
    if error := error or answer.get("error"):
        raise CommandError(f"{outbox.function} could not use its outbox in {outbox.store}: {error}")
    rows: list[Row] = answer["rows"]
    return rows


def _due(row: Row) -> str:
    due_at = datetime.fromisoformat(row["due_at"])
    return f"{due_at.replace(tzinfo=None)}{' (overdue)' if due_at < datetime.now(UTC) else ''}"
