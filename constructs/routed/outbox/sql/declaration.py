"""`SqlOutbox`, as a registry declares it."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from routed.outbox.loaded import LoadedOutbox
from routed.outbox.sql.joined import HeldConnections
from routed.outbox.sql.statements import create_statements, quoted
from routed.outbox.sql.store import SqlStore
from routed.outbox.sql.table import SqlTable
from routed.registry.errors import RegistryError
from routed.registry.handlers import DELIVERY, Argument, is_view, model_name
from routed.registry.outbox import Outbox
from routed.registry.services import ServiceFactory, required_factories

_NAME = r"[A-Za-z_][A-Za-z0-9_]{0,49}"


class SqlOutbox(Outbox):
    """Keeps messages in a table of the database that a provided service connects to.

    :param service: The type that the registry provides: a psycopg 3 connection, a SQLAlchemy `Connection` or `Session`,
        sync or async, or a `sqlite3.Connection`.
    :param table: The table's name, with its schema if it needs one.
    :param create: Whether the function creates the table if it is missing. Otherwise run `ddl()` in a migration.
    """

    def __init__(self, service: Any, table: str = "routed_outbox", create: bool = True) -> None:
        if isinstance(service, str):  # It is not shown, since a URL may hold a password.
            raise RegistryError(
                "SqlOutbox takes the type of a provided service, as in SqlOutbox(Connection), not a URL."
            )
        self.service = service
        self.table = table
        self.create = create

    @property
    def label(self) -> str:
        return f'the SQL table "{self.table}"'

    def ddl(self) -> list[str]:
        """Return the statements that create the table and its indexes, on PostgreSQL or SQLite."""
        if problem := self._table_problem():
            raise ValueError(problem)
        return create_statements(self.table, quoted(self.table))

    def problems(self, factories: Mapping[Any, ServiceFactory]) -> Iterator[str]:
        if problem := self._table_problem():
            yield problem
        name, factory = model_name(self.service), factories.get(self.service)
        if factory is None or not factory.closes or factory.scope == "process":
            yield (
                f"the outbox needs {name} to stand for one transaction. Provide it with a generator, as in "
                f'registry.provide({name}, transaction, scope="message"). It may yield a longer-lived connection.'
            )
        needed = required_factories([Argument(self.service, None)], factories).values()
        if any(role == DELIVERY or is_view(role) for factory in needed for role, _ in factory.arguments):
            yield f"the factory of {name} depends on the message, but the sweep must connect without one."

    def load(self, service: Any, wiring: Any) -> LoadedOutbox:
        table = SqlTable(self.table, wiring.stack or "", service, self.create, key_namespace=wiring.table or "")
        return LoadedOutbox(self.service, partial(SqlStore, table, HeldConnections()))

    def _table_problem(self) -> str | None:
        if isinstance(self.table, str) and re.fullmatch(rf"({_NAME}\.)?{_NAME}", self.table):
            return None
        return f'table={self.table!r} must be a name of up to 50 letters, digits and _, such as "billing.outbox".'
