"""What a process knows about the outbox's SQL table: where it is, and how to connect to it without a handler."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context

from routed.outbox.sql.database import Database, Location, MissingTable, missing
from routed.outbox.sql.statements import WAIT_FOR_OTHER_CREATORS, begin_own, create_statements, locate, quoted
from routed.outbox.store import OutboxError
from routed.runtime.invocation import Invocation
from routed.runtime.route.services import Service, made_alone

_NOT_TEXT = 'the connection gives bytes for text, as it does on a SQL_ASCII database. Give it client_encoding="utf8".'


class SqlTable:
    def __init__(self, table: str, stack: str, service: Service, may_create: bool, key_namespace: str) -> None:
        self._given = self._found = Location(table, stack, quoted(table))
        self._service = service
        self._may_create = may_create
        self.key_namespace = key_namespace
        """What tells this function's idempotency keys from those of others."""
        self.is_prepared = False
        self._lock = threading.Lock()
        self._context = copy_context()
        """It is from before any handler ran. So the factory connects as it does for the sweep, and not for a tenant."""

    @property
    def location(self) -> Location:
        """A test may put one database after another in the service's place."""
        return self._given if self._service.is_overridden else self._found

    def prepare(self, invocation: Invocation) -> None:
        """Find the table, and create it if it is missing. In a handler's transaction, a rollback would undo that."""
        with self._lock:
            if self.is_prepared:
                return
            with self._transaction(invocation) as database:
                identity, name = self._locate(database)
                if self._may_create and (name is None or not database.is_postgresql):
                    self._create(database)
                    identity, name = self._locate(database)
            if name is None:
                raise missing(self._given.table)
            if not self._service.is_overridden:
                self._found = self._found._replace(name=name, database=identity)
            self.is_prepared = True

    @contextmanager
    def own_transaction(self, invocation: Invocation) -> Iterator[Database]:
        self.prepare(invocation)
        with self.looking_again_if_missing(), self._transaction(invocation) as database:
            yield database

    @contextmanager
    def looking_again_if_missing(self) -> Iterator[None]:
        try:
            yield
        except MissingTable:
            self.is_prepared = False
            raise

    def _locate(self, database: Database) -> tuple[str, str | None]:
        [(identity, name)] = database.execute(locate(database.is_postgresql), name=self.location.name)
        if isinstance(identity, bytes):
            raise OutboxError(_NOT_TEXT)
        return identity, name

    def _create(self, database: Database) -> None:
        if database.is_postgresql:
            database.execute(WAIT_FOR_OTHER_CREATORS, name=self._given.name)
        for statement in create_statements(self._given.table, self.location.name):
            database.execute(statement)

    @contextmanager
    def _transaction(self, invocation: Invocation) -> Iterator[Database]:
        """Make the service anew. The outbox commits by itself, since the factory may leave that to handlers."""
        with made_alone(self._service, invocation, self._context) as connection:
            database = Database(connection, self.location, on_loop=False)
            try:
                database.begin()
                if database.is_postgresql:  # A test may keep one transaction open, to roll it back at its end.
                    database.execute(begin_own(None if self._service.is_overridden else self.location.name))
                yield database
                database.commit()
            except Exception:
                database.roll_back()
                raise
