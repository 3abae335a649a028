"""Runs the outbox's statements on one of the user's connections: on the calling thread, or on the event loop."""

import json
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby
from typing import Any

from routed.outbox.rows import Change, Row
from routed.outbox.sql.drivers import driver_for
from routed.outbox.sql.statements import BEGIN_OWN, Statements, quoted
from routed.outbox.store import OutboxError
from routed.runtime.errors import first_line

_UNDEFINED_TABLE = "42P01"
_CAUSES = {
    "25P02": "an earlier statement has failed, and the transaction with it",
    "3F000": "its schema does not exist",
    "42501": "the role lacks a privilege on it",
    "42703": "it lacks a column",
    "55P03": "another transaction has held its rows for too long",
}
_statements = cache(Statements)


class MissingTable(OutboxError):
    pass


class Database:
    """Its methods block. A connection that is async, or that an async handler's factory made, is used on the loop."""

    def __init__(self, connection: Any, table: str, stack: str, *, on_loop: bool) -> None:
        self._driver = driver_for(connection)
        self._table = table
        self._stack = stack
        self._on_loop = on_loop or self._driver.is_async
        self._one_at_a_time: Any = None
        self.is_postgresql = self._driver.is_postgresql
        self.statements = _statements(table, self.is_postgresql)

    @property
    def is_in_transaction(self) -> bool:
        return self._driver.is_in_transaction

    def begin(self) -> bool:
        """Begin a transaction of the outbox's own. Return False if it is inside one that has uncommitted rows."""
        if statement := self._driver.begin_statement():
            self.execute(statement)
        return not (self.is_postgresql and self.execute(BEGIN_OWN, table=quoted(self._table))[0][0])

    def commit(self) -> None:
        self._call(self._driver.commit)

    def roll_back(self) -> None:
        """If this fails, the service's factory still gets the error that led here."""
        with suppress(OutboxError):
            self._call(self._driver.roll_back)

    def execute(self, sql: str, **parameters: Any) -> list[Any]:
        rows: list[Any] = self._call(self._driver.execute, sql, parameters | {"stack": self._stack})
        return rows

    def execute_for_ids(self, sql: str, ids: Iterable[str], **parameters: Any) -> list[Any]:
        listed = list(ids)
        return self.execute(sql, ids=json.dumps(listed), **parameters) if listed else []

    def write(self, changes: Sequence[Change]) -> None:
        for is_row, alike in groupby(changes, key=lambda change: isinstance(change, Row)):
            sql = self.statements.insert if is_row else self.statements.cancel
            parameters = [change._asdict() | {"stack": self._stack} for change in alike]
            if len(parameters) == 1:
                self._call(self._driver.execute, sql, parameters[0])
            else:
                self._call(self._driver.execute_many, sql, parameters)

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._call_in_its_place(method, *arguments)
        except OutboxError:
            raise
        except Exception as error:
            failure = self._describe(error)
        raise failure  # Outside the `except`, so that it is not linked to an error that may quote a row.

    def _call_in_its_place(self, method: Callable[..., Any], *arguments: Any) -> Any:
        if not self._on_loop:
            return method(*arguments)
        from routed.runtime import event_loop

        if threading.current_thread() is not event_loop.thread:
            return event_loop.wait(self._call_on_loop(method, *arguments)).value_or_raise()
        if self._driver.is_async:
            raise OutboxError(
                "the connection is async, so an async handler must use await publisher.asend(…) or acancel."
            )
        return method(*arguments)

    async def _call_on_loop(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """A handler may send several messages at once, but a connection runs one statement at a time."""
        import asyncio

        self._one_at_a_time = self._one_at_a_time or asyncio.Lock()
        async with self._one_at_a_time:
            return await method(*arguments) if self._driver.is_async else method(*arguments)

    def _describe(self, error: Exception) -> OutboxError:
        original: Any = getattr(error, "orig", None) or error  # SQLAlchemy wraps the driver's error.
        code = getattr(original, "sqlstate", None) or getattr(original, "pgcode", None)
        if code == _UNDEFINED_TABLE or str(original).startswith("no such table"):
            return MissingTable(
                f'the outbox\'s table "{self._table}" does not exist. Run the statements of SqlOutbox.ddl() in a '
                "migration, or pass create=True."
            )
        details = _CAUSES.get(code or "") or code or getattr(original, "sqlite_errorname", None)
        if type(error).__module__ == "sqlalchemy.exc" and not hasattr(error, "params"):  # It is about no statement.
            details = first_line(str(error))
        cause = f"{type(original).__name__}: {details}" if details else type(original).__name__
        return OutboxError(f'the outbox\'s table "{self._table}" could not be used ({cause}).')
