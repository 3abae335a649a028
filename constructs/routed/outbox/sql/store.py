"""Writes, sends and deletes the rows of a SQL table.

A sender locks rows, sends them and deletes them, all in one transaction. If its process ends, the locks go with it. It
selects rows by what is there, and never by a position, so a transaction that commits late cannot be skipped.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import Any, NamedTuple

from routed.outbox.rows import SECOND, Change, Row, microseconds
from routed.outbox.sql.database import Database, MissingTable
from routed.outbox.sql.sharing import HeldConnections
from routed.outbox.sql.statements import TABLE_EXISTS, WAIT_FOR_OTHER_CREATORS, create_statements, quoted
from routed.outbox.store import EXTRA_ROWS_OF_A_GROUP, OutboxError, Receipt, Selection, SendRows
from routed.runtime.grouping import batches, grouped
from routed.runtime.invocation import Invocation
from routed.runtime.logs import log
from routed.runtime.route.services import Service, made_alone

PAGE_ROWS, PAGE_BYTES = 500, 8 * 1024 * 1024
_STILL_OPEN = (
    "the service's connection is still in a transaction with rows that were never committed. Give a connection that "
    "is kept autocommit=True, and do not share it between handlers that run at once."
)


@dataclass
class SqlTable:
    """What a process knows about the table."""

    name: str
    stack: str
    service: Service
    may_create: bool
    is_known_to_exist: bool = False
    connections: HeldConnections = field(default_factory=HeldConnections)
    creation_lock: threading.Lock = field(default_factory=threading.Lock)


class _Candidate(NamedTuple):
    """A row that a sender means to send, and has not locked yet."""

    id: str
    destination: str
    ordered_group: str | None
    size: int


class SqlStore:
    """See `Store`."""

    def __init__(self, table: SqlTable, invocation: Invocation) -> None:
        self._table = table
        self._invocation = invocation

    @property
    def is_prepared(self) -> bool:
        return self._table.is_known_to_exist or not self._table.may_create

    def prepare(self) -> None:
        """Create the table if it is missing. In a handler's transaction, a rollback would undo that."""
        with self._table.creation_lock:
            if not self.is_prepared:
                self._create_table()
                self._table.is_known_to_exist = True

    def _create_table(self) -> None:
        name = quoted(self._table.name)
        with self._own_transaction() as database:
            if not database.is_postgresql or database.execute(TABLE_EXISTS, table=name)[0][0] is None:
                if database.is_postgresql:
                    database.execute(WAIT_FOR_OTHER_CREATORS, table=name)
                for statement in create_statements(self._table.name):
                    database.execute(statement)

    def join(self, service: Any, on_loop: bool) -> "_Joined":
        return _Joined(self._table, service, on_loop)

    def commit(self, changes: Sequence[Change]) -> None:
        with self._transaction() as database:
            database.write(changes)

    def relay(self, rows: Sequence[Row], receipts: Sequence[Receipt], send: SendRows) -> Iterator[tuple[Receipt, bool]]:
        assert self._invocation.provider is not None
        now = microseconds(self._invocation.provider.now())
        first, *others = _pages([_Candidate(row.id, row.destination, row.ordered_group, row.size) for row in rows])
        with self._transaction() as database:
            yield from _check_receipts(database, receipts)
            _send_page(database, first, now, send, may_wait=True)
        for page in others:
            with self._transaction() as database:
                _send_page(database, page, now, send, may_wait=True)

    def sweep(self, destination: str, now: int, send: SendRows) -> Iterator[None]:
        while True:
            with self._transaction() as database:
                due = database.execute(database.statements.due, destination=destination, now=now, count=PAGE_ROWS)
                page = _pages([_Candidate(*candidate) for candidate in due])[0]
                # If it can lock none of them, another sweep is at work.
                is_done = not _send_page(database, page, now, send, may_wait=False) or len(page) == len(due) < PAGE_ROWS
            if is_done:
                return
            yield

    def earliest(self) -> int | None:
        with self._transaction() as database:
            due_at: int | None = database.execute(database.statements.earliest)[0][0]
        return due_at

    def find(self, selection: Selection, limit: int) -> list[Row]:
        given = {column: value for column, value in selection._asdict().items() if value is not None}
        with self._transaction() as database:
            found = database.execute(database.statements.find(list(given)), **given, count=limit)
        return [_row([*columns, b""]) for columns in found]

    def remove(self, row: Row) -> Row | None:
        with self._transaction() as database:
            removed = database.execute(database.statements.remove, id=row.id)
        return _row(removed[0]) if removed else None

    @contextmanager
    def _transaction(self) -> Iterator[Database]:
        if not self.is_prepared:
            self.prepare()
        with _forget_table_if_missing(self._table), self._own_transaction() as database:
            yield database

    @contextmanager
    def _own_transaction(self) -> Iterator[Database]:
        """Make the service anew. The outbox commits by itself, since the factory may leave that to handlers."""
        with made_alone(self._table.service, self._invocation) as connection:
            database = Database(connection, self._table.name, self._table.stack, on_loop=False)
            try:
                if not database.begin() and not self._table.service.is_overridden:
                    raise OutboxError(_STILL_OPEN)
                yield database
                database.commit()
            except Exception:
                database.roll_back()
                raise


class _Joined:
    """See `JoinedTransaction`. Each change is written at once, since the handler may commit at any moment."""

    def __init__(self, table: SqlTable, connection: Any, on_loop: bool) -> None:
        self._table = table
        self._connection = connection
        self._database = Database(connection, table.name, table.stack, on_loop=on_loop)
        table.connections.take(connection)
        self._last_change: Change | None = None
        self.written: list[Row] = []
        self.receipt: Receipt | None = None

    def write(self, changes: Sequence[Change]) -> None:
        self._table.connections.check(self._connection)
        with _forget_table_if_missing(self._table):
            self._database.write(changes)
        self.written += [change for change in changes if isinstance(change, Row)]
        self._last_change = changes[-1]

    def leave(self) -> None:
        self._table.connections.give_back(self._connection)

    def end(self) -> None:
        self._table.connections.check(self._connection)
        if self._last_change is None:
            return
        row_id = self._last_change.id if isinstance(self._last_change, Row) else ""
        self.receipt = Receipt(row_id, None)
        if self._database.is_in_transaction:
            self.receipt = self._receipt_for(row_id) or self._receipt_for_earlier_row() or self.receipt

    def _receipt_for(self, row_id: str) -> Receipt | None:
        """Return None if the handler has rolled this row back."""
        found = self._database.execute(self._database.statements.open_transaction, id=row_id)
        return Receipt(row_id, found[0][0]) if found else None

    def _receipt_for_earlier_row(self) -> Receipt | None:
        """Rolling back to a savepoint may have left some."""
        left = self._database.execute_for_ids(self._database.statements.existing, (row.id for row in self.written))
        return self._receipt_for(left[-1][0]) if left else None


@contextmanager
def _forget_table_if_missing(table: SqlTable) -> Iterator[None]:
    try:
        yield
    except MissingTable:
        table.is_known_to_exist = False
        raise


def _check_receipts(database: Database, receipts: Sequence[Receipt]) -> Iterator[tuple[Receipt, bool]]:
    """A missing row alone proves nothing, since another sender may have sent it."""
    existing = database.execute_for_ids(database.statements.existing, (receipt.row_id for receipt in receipts))
    open_ids = {receipt.open_transaction for receipt in receipts if receipt.open_transaction}
    committed = {found for (found,) in (*existing, *database.execute_for_ids(database.statements.committed, open_ids))}
    for receipt in receipts:
        is_missing = receipt.row_id not in committed and receipt.open_transaction not in committed
        if is_missing and receipt.row_id and not receipt.open_transaction:
            log.warning(
                "Row %s is not in the outbox. Its handler rolled it back, or another sender took it.", receipt.row_id
            )
        yield receipt, is_missing and receipt.open_transaction is not None


def _pages(candidates: list[_Candidate]) -> list[list[_Candidate]]:
    return list(batches(candidates, PAGE_ROWS, PAGE_BYTES, lambda candidate: candidate.size)) or [[]]


def _send_page(database: Database, page: list[_Candidate], now: int, send: SendRows, *, may_wait: bool) -> bool:
    """Lock, send and delete. Return whether any row could be locked.

    Rows that another transaction holds are skipped, and so are the later rows of their groups.
    """
    runs = [[candidate.id] for candidate in page if candidate.ordered_group is None]
    runs += _first_of_groups(database, page, now, may_wait)
    found = database.execute_for_ids(database.statements.lock_rows, chain.from_iterable(runs))
    locked = {row.id: row for row in map(_row, found)}
    sendable = [locked[row_id] for run in runs for row_id in takewhile(locked.__contains__, run)]
    sent = {row.id for row in send(sendable)}
    database.execute_for_ids(database.statements.delete, sent)
    # What is left goes behind the rows that have not been tried yet.
    left = (candidate.id for candidate in page if candidate.id not in sent)
    database.execute_for_ids(database.statements.postpone, left, try_at=now + SECOND)
    return bool(locked)


def _first_of_groups(database: Database, page: list[_Candidate], now: int, may_wait: bool) -> list[list[str]]:
    """Return the ids of the first rows of each group on the page, whoever wrote them.

    A handler's invocation waits for another sender of the same group, so that its own rows need not wait for the sweep.
    All lock the groups in the same order, so they cannot deadlock.
    """
    ordered = [candidate for candidate in page if candidate.ordered_group is not None]
    groups = grouped(ordered, lambda candidate: (candidate.destination, str(candidate.ordered_group)))
    sql = database.statements.wait_for_group if may_wait else database.statements.first_of_group
    runs, bytes_left = [], 2 * PAGE_BYTES
    for (destination, group), members in sorted(groups.items()):
        run, count = [], len(members) + EXTRA_ROWS_OF_A_GROUP
        for row_id, size in database.execute(sql, destination=destination, group=group, now=now, count=count):
            if bytes_left > 0:
                run.append(row_id)
                bytes_left -= size
        runs.append(run)
    return runs


def _row(columns: Sequence[Any]) -> Row:
    row = Row(*columns)
    return row._replace(body=bytes(row.body))  # Some drivers give a memoryview.
