"""The outbox's part in a handler's own SQL transaction: its rows, their receipt, and its idempotency key."""

import threading
from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import Any

from routed.outbox.rows import SECOND, Change, Row
from routed.outbox.sql.database import Database
from routed.outbox.sql.table import SqlTable
from routed.outbox.store import OutboxError, Receipt
from routed.runtime.provider import REMEMBER_SECONDS, Claim

_SHARED = (
    "the factory gave one connection to two handlers that run at once, so neither has a transaction of its own. "
    "Take connections from a pool, or remove concurrency=."
)


class HeldConnections:
    """Refuses a connection that two handlers hold at once. Each could commit or roll back half of the other's work."""

    def __init__(self) -> None:
        self._held: set[int] = set()
        self._shared: dict[int, Any] = {}
        """These stay refused, since the next overlap could fall just before a commit, where it cannot be seen."""
        self._lock = threading.Lock()

    def take(self, connection: Any) -> None:
        with self._lock:
            if id(connection) in self._held:
                self._shared[id(connection)] = connection
            self.check(connection)
            self._held.add(id(connection))

    def check(self, connection: Any) -> None:
        if id(connection) in self._shared:
            raise OutboxError(_SHARED)

    def give_back(self, connection: Any) -> None:
        self._held.discard(id(connection))


class Joined:
    """See `JoinedTransaction`. Each change is written at once, since the handler may commit at any moment."""

    def __init__(
        self, table: SqlTable, held: HeldConnections, connection: Any, on_loop: bool, now: Callable[[], int]
    ) -> None:
        self._table, self._held, self._now = table, held, now
        self._connection = connection
        self._database = Database(connection, table.location, on_loop=on_loop)
        held.take(connection)
        self._last_change: Change | None = None
        self._has_expired_key = False
        self.written: list[Row] = []
        self.receipt: Receipt | None = None

    def look_up(self, claim: Claim) -> None:
        was_in_transaction = self._database.is_in_transaction
        with self._table.looking_again_if_missing():
            found = self._database.execute(self._database.statements.find_key, id=self._id_of(claim))
        if not was_in_transaction and self._database.is_in_transaction:  # The handler may want to begin one itself.
            self._database.roll_back()
        for expires_at, result in found:
            if expires_at <= self._now():
                self._has_expired_key = True
            else:
                claim.is_handled, claim.result = True, result or None

    def write(self, changes: Sequence[Change]) -> None:
        self._held.check(self._connection)
        with self._table.looking_again_if_missing():
            self._database.write(changes, self._now())
        self.written += [change for change in changes if isinstance(change, Row)]
        self._last_change = changes[-1]

    def end(self, claim: Claim | None) -> None:
        self._held.check(self._connection)
        if self._last_change is not None:
            row_id = self._last_change.id if isinstance(self._last_change, Row) else ""
            self.receipt = Receipt(row_id, None)
            if self._database.is_in_transaction:
                self.receipt = self._receipt_for(row_id) or self._receipt_for_earlier_row() or self.receipt
        if claim is not None and self._database.is_in_transaction:
            with self._table.looking_again_if_missing():
                self._write_key(claim)

    def leave(self) -> None:
        self._held.give_back(self._connection)

    def _write_key(self, claim: Claim) -> None:
        """If another delivery has written this key meanwhile, the insert fails, and the transaction with it."""
        database, statements, now = self._database, self._database.statements, self._now()
        if self._has_expired_key:
            database.execute(statements.remove_key_if_expired, id=self._id_of(claim), now=now)
        sql = statements.insert_key if database.writes_at_commit() else statements.insert_key_if_written
        expires_at = now + REMEMBER_SECONDS * SECOND
        database.execute(sql, id=self._id_of(claim), due_at=expires_at, result=claim.result or "", body=b"")

    def _id_of(self, claim: Claim) -> str:
        """Deployed tables hold these ids, so their form must never change."""
        return "key-" + sha256(f"{self._table.key_namespace} {claim.key}".encode()).hexdigest()

    def _receipt_for(self, row_id: str) -> Receipt | None:
        """Return None if the handler has rolled this row back."""
        found = self._database.execute(self._database.statements.open_transaction, id=row_id)
        return Receipt(row_id, found[0][0]) if found else None

    def _receipt_for_earlier_row(self) -> Receipt | None:
        """Rolling back to a savepoint may have left some."""
        left = self._database.execute_for_ids(self._database.statements.existing, (row.id for row in self.written))
        return self._receipt_for(left[-1][0]) if left else None
