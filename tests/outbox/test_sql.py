"""`SqlOutbox`, with each kind of connection."""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest.mock import Mock, patch

import pytest

from routed import Batch, Delivery, EventRegistry, HttpError, Post, PublishError, Queue, RegistryError, Reject, Topic
from routed.outbox import SqlOutbox
from routed.testing import Harness
from routed.testing.services import FakeAws
from tests.support.databases import ASYNC, EACH_DIALECT, SYNC, Connection, Psycopg, kinds
from tests.support.events import Item
from tests.support.handlers import act

every_connection = pytest.mark.parametrize("database", [*SYNC, *ASYNC], indirect=True)
each_dialect = pytest.mark.parametrize("database", EACH_DIALECT, indirect=True)
on_postgres = pytest.mark.parametrize("database", kinds(Psycopg), indirect=True)
QUEUE, MINUTE = Queue("q"), timedelta(minutes=1)


def with_outbox(factory, destination=None, scope="message", **options):
    registry = EventRegistry()
    registry.provide(Connection, factory, scope=scope)
    registry.outbox(SqlOutbox(Connection, **options))
    return registry, registry.publishes(destination or Topic("out"), "K", Item)


def shop(database, factory, *steps, scope="message", source=QUEUE):
    """Its handler takes these steps: "insert", "send", "act", or the name of a method of the connection."""
    registry, out = with_outbox(factory, scope=scope)

    def take(step, item, connection):
        if step == "insert":
            return database.execute(connection, f"INSERT INTO orders VALUES ('{item.id}')")
        if step == "read":
            return database.execute(connection, "SELECT 1")
        if step == "send":
            return out.asend(item) if database.is_async else out.send(item)
        return act(item) if step == "act" else getattr(connection, step)()

    def handle(item: Item, connection: Connection):
        for step in steps:
            take(step, item, connection)

    async def handle_async(item: Item, connection: Connection):
        for step in steps:
            if (work := take(step, item, connection)) is not None:
                await work

    registry.register("K", handle_async if database.is_async else handle, source=source)
    return Harness(registry, allow_failures=True)


def ids(harness):
    return [item.id for item in harness.published("out")]


def stored(database):
    return sorted(row[0] for row in database.query("SELECT id FROM orders"))


def waiting(database):
    return database.query("SELECT count(*) FROM routed_outbox")[0][0]


@every_connection
@pytest.mark.parametrize("scope", ["message", "invocation"])
def test_only_what_is_committed_is_announced(database, scope):
    harness = shop(database, database.committing, "insert", "send", "act", scope=scope)
    harness.send("q", Item(id="1"), Item(id="2", do="reject"), Item(id="3"))
    harness.advance(MINUTE)
    assert sorted(ids(harness)) == stored(database) == ["1", "3"]
    assert waiting(database) == 0


@every_connection
def test_if_publishing_fails_the_sweep_sends_the_row(database):
    harness = shop(database, database.committing, "insert", "send")
    with harness.publishing_fails():
        harness.send("q", Item(id="1"))
        harness.advance(timedelta(minutes=3))
    assert (ids(harness), waiting(database), harness.failures) == ([], 1, [])
    harness.advance(MINUTE)
    assert (ids(harness), waiting(database)) == (["1"], 0)


@every_connection
def test_a_handler_may_commit_by_itself(database):
    harness = shop(database, database.only_closing, "insert", "send", "commit", "read", "act")
    harness.send("q", Item(id="1"), Item(id="2", do="reject"))
    assert ids(harness) == stored(database) == ["1", "2"]
    assert len(harness.failures) == 1
    assert waiting(database) == 0


@every_connection
def test_a_send_that_is_never_committed_fails_its_message(database):
    harness = shop(database, database.only_closing, "insert", "commit", "send")
    harness.send("q", Item(id="1"))
    assert ids(harness) == []
    assert "published in a transaction that was never committed" in harness.failures[0].reason


@every_connection
def test_a_handler_may_roll_its_send_back(database, caplog):
    harness = shop(database, database.only_closing, "insert", "send", "rollback")
    harness.send("q", Item(id="1"))
    assert (ids(harness), harness.failures) == ([], [])
    assert "Its handler rolled it back" in caplog.text


@each_dialect
def test_a_send_before_a_savepoint_that_is_never_committed_fails_its_message(database):
    registry, out = with_outbox(database.only_closing)

    @registry.on(QUEUE, "K")
    def handle(item: Item, connection: Connection):
        out.send(item)
        connection.execute("SAVEPOINT a")
        out.send(item)
        connection.execute("ROLLBACK TO SAVEPOINT a")

    with pytest.raises(PublishError, match="never committed"):
        Harness(registry).send("q", Item(id="1"))


@each_dialect
def test_a_commit_that_cannot_be_checked_fails_its_message(database):
    connections = iter(range(2))  # For creating the table, and for the handler.

    def failing_later():
        if next(connections, None) is None:
            raise ConnectionError
        yield from database.only_closing()

    harness = shop(database, failing_later, "send")
    harness.send("q", Item(id="1"))
    assert "could not be checked" in harness.failures[0].reason


@on_postgres
def test_a_kept_connection_whose_transaction_never_ends_announces_nothing(database):
    def only_a_savepoint():
        with kept.transaction():
            yield kept

    with database.connect() as kept:
        kept.execute("SET statement_timeout = '5s'")
        harness = shop(database, only_a_savepoint, "insert", "send")
        harness.send("q", Item(id="1"))
        harness.advance(MINUTE)
    assert ids(harness) == []
    assert "Give a connection that is kept autocommit=True" in harness.failures[0].reason


@on_postgres
@pytest.mark.parametrize("scope", ["message", "invocation"])
def test_a_connection_that_two_handlers_hold_at_once_announces_nothing(database, scope):
    rolled_back = threading.Event()

    def kept_connection():
        try:
            yield kept
            kept.commit()
        except Exception:
            kept.rollback()
            rolled_back.set()
            raise

    source = Queue("q", concurrency=2)
    with database.connect() as kept, patch(f"{__name__}.act", lambda item: rolled_back.wait(5)):
        harness = shop(database, kept_connection, "insert", "act", "send", scope=scope, source=source)
        harness.send("q", Item(id="1"), Item(id="2"))
        harness.advance(3 * MINUTE)
    assert ids(harness) == stored(database) == []
    assert all("one connection to two handlers" in failure.reason for failure in harness.failures)


@pytest.mark.parametrize("database", [*SYNC[:3], ASYNC[0]], indirect=True)
@pytest.mark.parametrize("scope", ["message", "invocation"])
def test_a_crash_rolls_the_transaction_back(database, scope):
    harness = shop(database, database.committing, "insert", "send", "act", scope=scope)
    with patch(f"{__name__}.act", lambda item: harness.crash()):
        harness.send("q", Item(id="1"))
    assert ids(harness) == stored(database) == []
    harness.advance(10 * MINUTE)
    assert ids(harness) == stored(database) == ["1"]


@on_postgres
def test_a_commit_that_fails_announces_nothing(database):
    database.query("CREATE TABLE payments (id text UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    registry, out = with_outbox(database.committing)

    @registry.on(QUEUE, "K")
    def pay(item: Item, connection: Connection):
        connection.execute("INSERT INTO payments VALUES ('same')")
        out.send(item)

    harness = Harness(registry, allow_failures=True)
    harness.send("q", Item(id="1"), Item(id="2"))
    harness.advance(timedelta(hours=2))
    assert ids(harness) == ["1"]
    assert "UniqueViolation" in harness.dead_letters("q")[0].reason


@on_postgres
def test_a_database_error_that_the_handler_swallows_still_fails_its_message(database):
    registry, out = with_outbox(database.committing)

    @registry.on(QUEUE, "K")
    def careless(item: Item, connection: Connection):
        out.send(item)
        with pytest.raises(Exception, match="division by zero"):
            connection.execute("SELECT 1 / 0")

    with pytest.raises(PublishError, match="an earlier statement has failed"):
        Harness(registry).send("q", Item(id="1"))


@every_connection
def test_a_handler_without_the_service_gets_a_transaction_of_its_own(database):
    registry, out = with_outbox(database.only_closing, scope="invocation")
    registry.register("K", lambda item: out.send_many([item, item]) or act(item), Item, source=QUEUE)
    harness = Harness(registry, allow_failures=True)
    with harness.publishing_fails():
        harness.send("q", Item(id="1"), Item(id="2", do="reject"))
    assert waiting(database) == 2
    harness.advance(MINUTE)
    assert ids(harness) == ["1", "1"]


@each_dialect
def test_a_service_that_is_made_from_the_connection_publishes_in_its_transaction(database):
    class UnitOfWork(list):
        pass

    def unit_of_work(connection: Connection):
        yield (events := UnitOfWork())
        out.send_many(events)
        connection.execute("INSERT INTO orders VALUES ('same')")

    registry, out = with_outbox(database.committing)
    registry.provide(UnitOfWork, unit_of_work, scope="message")

    @registry.on(QUEUE, "K")
    def handle(item: Item, events: UnitOfWork):
        events.append(item)

    harness = Harness(registry, allow_failures=True)
    harness.send("q", Item(id="1"), Item(id="2"))
    assert ids(harness) == ["1"]


@each_dialect
def test_an_async_handler_may_use_a_sync_connection(database):
    registry, out = with_outbox(database.committing)

    @registry.on(QUEUE, "K")
    async def handle(item: Item, connection: Connection):
        out.send(item)
        await asyncio.gather(out.asend(item), asyncio.to_thread(out.send, item))

    harness = Harness(registry)
    harness.send("q", Item(id="1"))
    assert ids(harness) == ["1"] * 3


@pytest.mark.parametrize("database", ASYNC, indirect=True)
def test_an_async_connection_takes_sends_at_once_but_no_blocking_one(database):
    registry, out = with_outbox(database.committing)

    @registry.on(Queue("q", concurrency=3), "K")
    async def handle(item: Item, connection: Connection):
        await asyncio.gather(out.asend(item), out.asend_many([item, item]))
        with pytest.raises(PublishError, match="await publisher.asend"):
            out.send(item)

    harness = Harness(registry)
    harness.send("q", *(Item(id=str(number)) for number in range(4)))
    assert sorted(ids(harness)) == sorted("0123" * 3)


@each_dialect
@pytest.mark.parametrize("concurrency", [1, 3])
def test_a_failed_item_of_a_batch_is_not_announced(database, concurrency):
    registry, out = with_outbox(database.committing)

    @registry.on(Queue("q", concurrency=concurrency), "K")
    def handle(batch: Batch[Item], connection: Connection):
        for item in batch:
            with batch.handling(item):
                out.send(item)
                act(item)

    harness = Harness(registry, allow_failures=True)
    harness.send("q", *(Item(id=str(number), do="reject" if number == 4 else "ok") for number in range(9)))
    assert sorted(ids(harness)) == list("01235678")


@each_dialect
def test_a_request_succeeds_once_its_rows_are_committed(database):
    registry, out = with_outbox(database.committing)

    @registry.on(Post("/orders", public=True))
    def place(item: Item, connection: Connection) -> None:
        out.send(item)
        if item.do != "ok":
            raise HttpError(409)

    harness = Harness(registry)
    with harness.publishing_fails():
        assert harness.http.post("/orders", json={"id": "1"}).status_code == 204
    assert harness.http.post("/orders", json={"id": "2", "do": "no"}).status_code == 409
    harness.advance(MINUTE)
    assert ids(harness) == ["1"]


@each_dialect
def test_a_missing_table_is_named_and_nothing_is_half_done(database):
    registry, out = with_outbox(database.committing, table="events", create=False)

    @registry.on(QUEUE, "K")
    def handle(item: Item, connection: Connection):
        connection.execute("INSERT INTO orders VALUES ('1')")
        out.send(item)

    harness = Harness(registry)
    with pytest.raises(PublishError, match=r'table "events" does not exist. Run the statements of SqlOutbox.ddl\(\)'):
        harness.send("q", Item(id="1"))
    assert stored(database) == []
    for statement in SqlOutbox(Connection, "events").ddl():
        database.query(statement)
    harness.advance(MINUTE)
    assert ids(harness) == stored(database) == ["1"]


@each_dialect
def test_a_sweep_that_cannot_work_fails_the_test(database):
    registry, _ = with_outbox(database.committing, create=False)
    with pytest.raises(PublishError, match="the sweep of function failed: the outbox's table"):
        Harness(registry).advance(MINUTE)


@on_postgres
def test_the_table_may_be_in_a_schema_and_is_created_once_by_many_processes(database):
    database.query('CREATE SCHEMA "Billing"')

    def start(number):
        registry, _ = with_outbox(database.committing, table="Billing.order")
        Harness(registry).advance(MINUTE)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(start, range(6)))
    assert database.query('SELECT count(*) FROM "Billing"."order"') == [(0,)]


@every_connection
def test_names_and_bodies_stay_text(database):
    text = "'; DROP TABLE orders; -- %s %(id)s :id \\ é"
    registry, out = with_outbox(database.committing, Queue("out"))
    seen = []

    @registry.on(QUEUE, "K")
    def handle(item: Item, connection: Connection):
        out.send(Item(id=f"{text}\0"), name=text, delay=5, attributes={"a": text, "b": b"\0\xff"})

    @registry.on(Queue("out"), "K")
    def receive(item: Item, delivery: Delivery):
        seen.append((item.id, delivery.attributes["a"], delivery.attributes["b"]))

    harness = Harness(registry)
    harness.send("q", Item(id="1"))
    assert database.query("SELECT name FROM routed_outbox") == [(f'{text}\x1f"K"',)]
    harness.advance(MINUTE)
    assert seen == [(f"{text}\0", text, b"\0\xff")]


@pytest.mark.parametrize("database", kinds(Psycopg) + SYNC[-1:], indirect=True)
def test_a_database_error_does_not_bring_a_row_into_the_log(database, caplog):
    registry, out = with_outbox(database.committing)

    @registry.on(QUEUE, "K")
    def handle(item: Item, connection: Connection):
        out.send(Item(id="top" + "secret"), name="who" + "@example.com")

    harness = Harness(registry, allow_failures=True)
    harness.advance(MINUTE)
    database.query("ALTER TABLE routed_outbox ADD CHECK (CAST(name AS integer) > 0)")
    harness.send("q", Item(id="1"))
    assert "InvalidTextRepresentation" in harness.failures[0].reason
    assert "topsecret" not in caplog.text
    assert "who@example.com" not in caplog.text


@each_dialect
def test_stages_that_share_a_database_keep_to_their_own_rows(database):
    harness = shop(database, database.committing, "send")
    with harness.publishing_fails():
        harness.send("q", Item(id="1"))
    database.query("UPDATE routed_outbox SET stack = 'Production'")
    harness.advance(timedelta(hours=1))
    assert (ids(harness), waiting(database)) == ([], 1)


def process_for(database, handle):
    """Each harness stands for a process of its own. They share only the database."""
    registry, out = with_outbox(database.committing, Queue("out", fifo=True))

    def handler(item: Item, connection: Connection):
        handle(item, out)

    registry.register("K", handler, source=QUEUE)
    return Harness(registry)


@on_postgres
def test_a_transaction_that_commits_late_is_not_skipped(database):
    has_written, may_commit = threading.Event(), threading.Event()

    def slowly(item, out):
        out.send(item)
        has_written.set()
        assert may_commit.wait(10)

    slow, quick = process_for(database, slowly), process_for(database, lambda item, out: out.send(item))
    with slow.publishing_fails(), ThreadPoolExecutor(1) as pool:
        running = pool.submit(slow.send, "q", Item(id="written first"))
        assert has_written.wait(10)
        quick.send("q", Item(id="committed first"))
        quick.advance(MINUTE)
        may_commit.set()
        running.result()
    quick.advance(MINUTE)
    assert ids(quick) == ["committed first", "written first"]


@on_postgres
def test_a_sender_waits_for_another_that_has_earlier_rows_of_its_group(database):
    first, second = (process_for(database, lambda item, out: out.send(item)) for _ in range(2))
    is_sending, order, real = threading.Event(), [], FakeAws.call

    def slow_call(self, service, operation, params, region, seconds):
        if "first" in str(params):
            is_sending.set()
            threading.Event().wait(0.5)
        order.extend(entry["MessageBody"] for entry in params.get("Entries", ()))
        return real(self, service, operation, params, region, seconds)

    with patch.object(FakeAws, "call", slow_call), ThreadPoolExecutor(1) as pool:
        running = pool.submit(first.send, "q", Item(id="first"))
        assert is_sending.wait(10)
        second.send("q", Item(id="second"))
        running.result()
    assert [Item.model_validate_json(body).id for body in order] == ["first", "second"]


def test_a_test_may_override_the_service_with_sqlite_but_not_with_a_mock():
    def unreachable():
        raise ConnectionError
        yield

    registry, out = with_outbox(unreachable)

    @registry.on(QUEUE, "K")
    def handle(item: Item, connection: Connection):
        out.send(item)
        if item.do == "reject":
            raise Reject("no")

    harness = Harness(registry)
    harness.override(Connection, sqlite3.connect(":memory:"))
    harness.send("q", Item(id="1"))
    assert ids(harness) == ["1"]
    harness.override(Connection, Mock())
    with pytest.raises(PublishError, match="cannot use a Mock"):
        harness.send("q", Item(id="2"))


def generator():
    yield


def for_a_tenant(delivery: Delivery):
    yield


@pytest.mark.parametrize(
    ("factory", "scope", "options", "said"),
    [
        (Connection, "process", {}, "needs Connection to stand for one transaction"),
        (Connection, "message", {}, "needs Connection to stand for one transaction"),
        (for_a_tenant, "message", {}, "the sweep must connect without one"),
        (generator, "message", {"table": 'x"; DROP TABLE y'}, "must be a name of up to 50 letters"),
        (generator, "message", {"destination": Queue("default")}, "belongs to one function"),
    ],
)
def test_an_outbox_that_cannot_work_is_refused(factory, scope, options, said):
    registry, _ = with_outbox(factory, scope=scope, **options)
    with pytest.raises(RegistryError, match=said):
        Harness(registry)
