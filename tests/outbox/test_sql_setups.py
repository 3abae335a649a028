"""`SqlOutbox` among tenants, poolers, writers whose clocks differ, and unusual settings."""

from contextlib import closing
from contextvars import ContextVar
from datetime import timedelta
from unittest.mock import patch
from uuid import uuid4

import psycopg
import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

from routed import Queue
from routed.outbox import SqlOutbox
from routed.testing import Harness
from routed.testing.services import FakeAws
from tests.outbox.test_sql import each_dialect, ids, on_postgres, shop, waiting, with_outbox
from tests.outbox.test_timers import FIFO, Shop
from tests.support.databases import (
    AlchemyConnection,
    AsyncPsycopg,
    Connection,
    Psycopg,
    Sqlite,
    needs_postgres,
    new_database,
)
from tests.support.events import Item
from tests.support.pgbouncer import needs_pgbouncer

QUEUE, HOUR = Queue("q"), timedelta(hours=1)
tenant = ContextVar("tenant", default=None)


def for_a_tenant(factory, before_send=lambda connection: None, **options):
    registry, out = with_outbox(factory, **options)

    @registry.use
    def choose_tenant(delivery, call_next):
        token = tenant.set("acme")
        try:
            return call_next()
        finally:
            tenant.reset(token)

    @registry.on(QUEUE, "K")
    def handle(item: Item, connection: Connection):
        before_send(connection)
        if item.do == "cancel":
            out.cancel(item.id)
        else:
            out.send(item)
            out.send(Item(id="timer"), delay=600)

    return Harness(registry, allow_failures=True)


@on_postgres
@pytest.mark.parametrize("create", [True, False])
@pytest.mark.parametrize("tenant_has_a_table", [True, False])
@pytest.mark.parametrize("set_by", ["handler", "factory"])
def test_a_tenants_search_path_does_not_move_the_rows(database, set_by, tenant_has_a_table, create):
    database.query("CREATE SCHEMA acme")
    for table in ["acme.routed_outbox"] * tenant_has_a_table + ["routed_outbox"] * (not create):
        for statement in SqlOutbox(Connection, table).ddl():
            database.query(statement)

    def set_path(connection):
        if tenant.get():
            connection.execute(f"SET search_path = {tenant.get()}")

    def factory():
        with database.connect() as connection:
            if set_by == "factory":
                set_path(connection)
            yield connection

    harness = for_a_tenant(factory, set_path, create=create)
    harness.send("q", Item(id="1"))
    harness.advance(HOUR)
    assert (ids(harness), harness.failures) == (["1", "timer"], [])


@each_dialect
@pytest.mark.parametrize("cancels", [False, True])
def test_a_change_in_a_tenants_own_database_fails_its_message(database, cancels, request, tmp_path):
    is_sqlite = type(database) is Sqlite
    other = type(database)(str(tmp_path / "acme") if is_sqlite else new_database(request.getfixturevalue("postgres")))
    for statement in SqlOutbox(Connection).ddl():
        other.query(statement)

    def factory():
        yield from (other if tenant.get() else database).committing()

    harness = for_a_tenant(factory)
    harness.send("q", Item(id="1", do="cancel" if cancels else "ok"))
    assert "another database than the one that the sweep reads" in harness.failures[0].reason
    assert waiting(other) == 0


@on_postgres
def test_a_role_needs_rights_on_the_table_alone(database):
    role = f"role_{uuid4().hex}"
    for statement in (*SqlOutbox(Connection).ddl(), f"CREATE ROLE {role}", f"GRANT ALL ON routed_outbox TO {role}"):
        database.query(statement)

    def factory():
        with database.connect() as connection:
            connection.execute(f"SET ROLE {role}")
            yield connection

    harness = for_a_tenant(factory, create=False)
    harness.send("q", Item(id="1"))
    harness.advance(HOUR)
    assert (ids(harness), harness.failures) == (["1", "timer"], [])


@each_dialect
@pytest.mark.parametrize("is_sent_at_once", [True, False])
def test_a_writer_whose_clock_is_behind_does_not_overtake(database, is_sent_at_once):
    shop, real = Shop(database, FIFO), FakeAws.now
    with shop.harness.publishing_fails():
        for number, ahead in enumerate([0.05, 0, 30, -30]):
            with patch.object(FakeAws, "now", lambda self, ahead=ahead: real(self) + ahead):
                shop.send(str(number), group="g")
    if is_sent_at_once:
        shop.send("4", group="g")
    else:
        shop.harness.advance(HOUR)
    assert shop.sent() == list("01234" if is_sent_at_once else "0123")


@needs_pgbouncer
@pytest.mark.parametrize("kind", [Psycopg, AsyncPsycopg, AlchemyConnection])
def test_many_messages_leave_through_pgbouncer(kind, postgres, pgbouncer):
    name = new_database(postgres).rpartition("/")[2]
    with closing(kind(f"{pgbouncer.rpartition('/')[0]}/{name}")) as database:
        registry, out = with_outbox(database.committing)

        def handle(item: Item, connection: Connection):
            out.send_many([item] * 8)

        async def handle_async(item: Item, connection: Connection):
            await out.asend_many([item] * 8)

        registry.register("K", handle_async if database.is_async else handle, source=QUEUE)
        harness = Harness(registry)
        harness.send("q", *[Item(id="1")] * 10)
        assert len(ids(harness)) == 80
        assert database.query("SELECT name FROM pg_prepared_statements") == []


@on_postgres
@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_with_autocommit_a_row_is_locked_while_it_is_sent(database, driver):
    url, options = database.place.replace(":", f"+{driver}:", 1), {"poolclass": sqlalchemy.NullPool}

    def factory():
        with sqlalchemy.create_engine(url, isolation_level="AUTOCOMMIT", **options).connect() as connection:
            yield connection

    async def async_factory():
        async with create_async_engine(url, isolation_level="AUTOCOMMIT", **options).connect() as connection:
            yield connection

    real, unlocked = FakeAws.call, []

    def call(*arguments):
        unlocked.append(database.query("SELECT id FROM routed_outbox FOR UPDATE SKIP LOCKED"))
        return real(*arguments)

    registry, out = with_outbox(factory if driver == "psycopg" else async_factory)
    registry.register("K", lambda item: out.send(item), Item, source=QUEUE)
    with patch.object(FakeAws, "call", call):
        Harness(registry).send("q", Item(id="1"))
    assert (unlocked, waiting(database)) == ([[]], 0)


def test_a_session_with_no_database_of_its_own_is_refused():
    def factory():
        yield Session(binds={sqlalchemy.table("orders"): sqlalchemy.create_engine("sqlite://")})

    harness = for_a_tenant(factory)
    harness.send("q", Item(id="1"))
    assert "Also give it bind=" in harness.failures[0].reason


@needs_postgres
@pytest.mark.parametrize("encoding", [None, "utf8"])
def test_a_sql_ascii_database_needs_a_client_encoding(postgres, encoding):
    name = f"ascii_{uuid4().hex}"
    with psycopg.connect(postgres, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name} ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0")

    def factory():
        with psycopg.connect(postgres, dbname=name, client_encoding=encoding) as connection:
            yield connection

    harness = for_a_tenant(factory)
    harness.send("q", Item(id="é"))
    if encoding:
        assert ids(harness) == ["é"]
    else:
        assert 'SQL_ASCII database. Give it client_encoding="utf8"' in harness.failures[0].reason


@on_postgres
def test_a_server_that_lacks_a_feature_is_named_as_the_cause(database):
    harness = shop(database, database.committing, "send")
    with patch("routed.outbox.sql.table.begin_own", return_value="DO $$ BEGIN RAISE feature_not_supported; END $$"):
        harness.send("q", Item(id="1"))
    assert "as Aurora DSQL lacks row locks" in harness.failures[0].reason
