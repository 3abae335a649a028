"""Timers, order and the sweep, which are the same in every store."""

import json
import threading
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import pytest
from botocore.exceptions import ClientError
from hypothesis import given
from hypothesis import strategies as st

from routed import Event, EventRegistry, Invoke, PublishError, Queue, Stream, Topic
from routed.outbox import DynamoOutbox, SqlOutbox, Transaction
from routed.outbox.rows import Row, message_in, position_of, row_of
from routed.outbox.sql.database import Database
from routed.registry.outbox import OUTBOX_FIELD, SWEEP
from routed.registry.publisher import SendOptions
from routed.runtime.logs import metric_lines
from routed.runtime.provider import Outgoing, TypedValue
from routed.testing import Harness
from routed.testing.harness import START
from routed.testing.outbox_table import OUTBOX_TABLE
from routed.testing.services import FakeAws
from tests.support.databases import Connection, Psycopg, Sqlite, needs_postgres, new_database
from tests.support.dynamodb_local import create_outbox_table, needs_dynamodb_local
from tests.support.events import Item

MINUTE, DAY = timedelta(minutes=1), timedelta(days=1)
FIFO = Queue("out", fifo=True)


class Shop:
    """Functions that share an outbox. `do` runs some code in a handler of the first that has a transaction."""

    def __init__(self, database, *destinations, has_other_key=False, **options):
        self._work = None
        made = [self._function(database, destination, number) for number, destination in enumerate(destinations)]
        self.publishers = [publisher for _, publisher in made]
        self.other_key = made[0][0].publishes(destinations[0], "Other", Item) if has_other_key else None
        self.out = self.publishers[0]
        self.harness = Harness(*(registry for registry, _ in made), **options)

    def _function(self, database, destination, number):
        registry = EventRegistry()
        if database:
            registry.provide(Connection, database.committing, scope="message")
        registry.outbox(SqlOutbox(Connection) if database else DynamoOutbox())

        def handle(item: Item, transaction: Connection if database else Transaction):
            self._work()

        registry.register("K", handle, source=Queue(f"q{number}", max_attempts=1))
        return registry, registry.publishes(destination, "K", Item)

    def do(self, work, function=0):
        self._work = work
        self.harness.send(f"q{function}", Item(id="trigger"))

    def send(self, text, **options):
        self.do(lambda: self.out.send(Item(id=text), **options))

    def sent(self, destination="out"):
        return [item.id for item in self.harness.published(destination)]

    def ask(self, request):
        cloud = self.harness._cloud
        return cloud.invoke(self.harness._functions[0], {OUTBOX_FIELD: request})[0]

    def overdue(self):
        return self.metric_line()["OutboxOverdue"]

    def metric_line(self):
        """Run a sweep, and return the line that it writes."""
        lines = []
        with patch.object(FakeAws, "write_metrics", lambda _, invocation: lines.extend(metric_lines(invocation))):
            self.ask(SWEEP[OUTBOX_FIELD])
        return json.loads(lines[0])


def use_real_table(request, monkeypatch):
    """Have the harness keep its outbox in DynamoDB Local, in place of its own table in memory."""
    client = request.getfixturevalue("dynamodb_local")
    create_outbox_table(client, OUTBOX_TABLE)
    request.addfinalizer(lambda: client.delete_table(TableName=OUTBOX_TABLE))

    def call_directly(self, service, operation, region, /, **params):
        if service == "dynamodb" and not params.get("TableName", "").startswith("notes"):
            return getattr(client, operation)(**params)
        return real(self, service, operation, region, **params)

    real = FakeAws.call_directly
    monkeypatch.setattr(FakeAws, "call_directly", call_directly)


@pytest.fixture(
    params=[
        "DynamoDB",
        pytest.param("DynamoDB Local", marks=needs_dynamodb_local),
        "SQLite",
        pytest.param("PostgreSQL", marks=needs_postgres),
    ]
)
def shop(request, tmp_path, monkeypatch):
    database = None
    if request.param == "DynamoDB Local":
        use_real_table(request, monkeypatch)
    if request.param == "SQLite":
        database = Sqlite(str(tmp_path / "db"))
    if request.param == "PostgreSQL":
        database = Psycopg(new_database(request.getfixturevalue("postgres")))
    return lambda *destinations, **options: Shop(database, *(destinations or [Topic("out")]), **options)


def refusing(word):
    """Destinations refuse any call that has this word in it."""
    real = FakeAws.call

    def call(self, service, operation, params, region, seconds):
        if service != "dynamodb" and word in str(params):
            raise ClientError({"Error": {"Code": "InvalidParameterValue"}}, operation)
        return real(self, service, operation, params, region, seconds)

    return patch.object(FakeAws, "call", call)


@pytest.mark.parametrize("destination", [Queue("out"), FIFO, Topic("out"), Stream("out"), Event("out", "K")], ids=repr)
def test_a_timer_of_any_length_reaches_any_destination_with_the_next_sweep(shop, destination):
    shop = shop(destination)
    shop.send("in a year", delay=365 * DAY)
    shop.send("at noon", at=datetime.fromisoformat("2026-01-01T13:00:30+01:00"))
    shop.send("late already", at=START - DAY)
    shop.harness.advance(DAY / 2)
    assert shop.sent(destination) == ["late already"]
    shop.harness.advance(MINUTE)
    assert shop.sent(destination) == ["late already", "at noon"]
    shop.harness.advance(365 * DAY)
    assert shop.sent(destination) == ["late already", "at noon", "in a year"]


def test_a_timers_precision_is_that_of_the_sweep(shop):
    shop = shop(sweep_every=5 * MINUTE)
    shop.send("soon", delay=1)
    shop.harness.advance(4 * MINUTE)
    assert shop.sent() == []
    shop.harness.advance(MINUTE)
    assert shop.sent() == ["soon"]


def test_a_name_replaces_the_waiting_timer_and_is_free_once_that_has_fired(shop):
    shop = shop()
    shop.send("first", name="n", delay=DAY)
    shop.do(lambda: [shop.out.send(Item(id=text), name="n", delay=2 * DAY) for text in ("second", "third")])
    shop.harness.advance(3 * DAY)
    shop.send("fourth", name="n", delay=DAY)
    shop.harness.advance(3 * DAY)
    assert shop.sent() == ["third", "fourth"]


def test_a_name_belongs_to_its_key(shop):
    shop = shop(has_other_key=True)
    shop.send("renewal", name="7", delay=DAY)
    shop.do(lambda: shop.other_key.cancel("7"))
    shop.do(lambda: shop.other_key.send(Item(id="reminder"), name="7", delay=2 * DAY))
    rows = shop.ask({"do": "list", "select": {"name": "7"}, "limit": 10})["rows"]
    assert [(row["key"], row["name"]) for row in rows] == [("K", "7"), ("Other", "7")]
    shop.harness.advance(3 * DAY)
    assert shop.sent() == ["renewal", "reminder"]


@pytest.mark.parametrize(
    ("change", "sent"),
    [
        (lambda shop: shop.out.cancel("7"), []),
        (lambda shop: shop.out.send(Item(id="new"), name="7", delay=DAY), ["new"]),
        (lambda shop: shop.other_key.cancel("7"), ["old"]),
        (lambda shop: shop.other_key.send(Item(id="new"), name="7", delay=2 * DAY), ["old", "new"]),
    ],
)
def test_a_timer_that_was_stored_with_its_name_alone_belongs_to_its_key_too(shop, change, sent):
    shop = shop(has_other_key=True)
    with patch("routed.outbox.rows.stored_name", lambda name, key: name):
        shop.send("old", name="7", delay=DAY)
    assert len(shop.ask({"do": "list", "select": {"name": "7"}, "limit": 10})["rows"]) == 1
    shop.do(lambda: change(shop))
    shop.harness.advance(3 * DAY)
    assert shop.sent() == sent


def test_a_stuck_group_costs_a_sweep_one_try_and_no_write_however_long_it_is(shop):
    shop, real_execute, steps = shop(FIFO), Database.execute, []

    def execute(self, sql, **parameters):
        rows = real_execute(self, sql, **parameters)
        steps.append((sql.split()[0], len(rows)))
        return rows

    def steps_of_a_sweep():
        real_call = FakeAws.call

        def call(self, service, operation, params, region, seconds):
            steps.append((operation, params.get("Limit")))
            return real_call(self, service, operation, params, region, seconds)

        steps.clear()
        with patch.object(FakeAws, "call", call), patch.object(Database, "execute", execute):
            shop.harness.advance(MINUTE)
        return list(steps)

    def add_rows(times):
        for _ in range(times):
            shop.do(lambda: shop.out.send_many([Item(id="behind")] * 90, group="stuck"))

    with refusing("poison"), patch("routed.outbox.sweep.position_of", return_value=1):
        shop.send("poison", group="stuck")
        add_rows(1)
        with_few = steps_of_a_sweep()
        add_rows(20)
        assert steps_of_a_sweep() == with_few
        assert not {"UPDATE", "transact_write_items", "batch_write_item"}.intersection(name for name, _ in with_few)
        shop.send("timer", group="other", delay=30)
        shop.harness.advance(MINUTE)
        assert shop.sent() == ["timer"]
    shop.harness.advance(MINUTE)
    assert len(shop.sent()) == 2 + 21 * 90


def test_stuck_groups_that_use_up_a_sweeps_time_do_not_hold_back_another_for_ever(shop):
    shop, real = shop(FIFO), FakeAws.call
    groups = sorted(map(str, range(13)), key=position_of)
    with shop.harness.publishing_fails():
        for group in groups[:-1]:
            shop.do(lambda group=group: shop.out.send_many([Item(id="slow")] * 50, group=group))
        shop.send("healthy", group=groups[-1])

    def call(self, service, operation, params, region, seconds):
        if service != "dynamodb" and "slow" in str(params):
            self.pause(5)
            raise ClientError({"Error": {"Code": "InvalidParameterValue"}}, operation)
        return real(self, service, operation, params, region, seconds)

    with patch.object(FakeAws, "call", call):
        shop.harness.advance(15 * MINUTE)
    assert shop.sent() == ["healthy"]


def test_the_waiting_rows_of_many_groups_leave_in_one_sweep(shop):
    shop = shop(FIFO)
    with shop.harness.publishing_fails():
        for start in range(0, 600, 50):
            numbers = range(start, start + 50)
            shop.do(lambda numbers=numbers: [shop.out.send(Item(id=str(n)), group=str(n % 500)) for n in numbers])
    shop.harness.advance(MINUTE)
    assert sorted(map(int, shop.sent())) == list(range(600))


def test_another_function_can_cancel_a_timer_of_the_same_destination(shop):
    shop = shop(Topic("out"), Topic("out"), Topic("other"))
    shop.send("cancelled", name="a", delay=DAY)
    shop.send("kept", name="b", delay=DAY)
    shop.do(lambda: shop.publishers[1].cancel("a") or shop.publishers[1].cancel("unknown"), function=1)
    shop.do(lambda: shop.publishers[2].cancel("b"), function=2)
    shop.harness.advance(2 * DAY)
    assert shop.sent() == ["kept"]


def test_a_cancellation_and_a_replacement_commit_with_their_handler(shop):
    shop = shop(allow_failures=True)
    shop.send("kept", name="n", delay=DAY)
    shop.do(lambda: shop.out.cancel("n") or 1 / 0)
    shop.do(lambda: shop.out.send(Item(id="undone"), name="n", delay=1) or 1 / 0)
    shop.harness.advance(2 * DAY)
    assert shop.sent() == ["kept"]


def test_a_timer_can_be_set_and_cancelled_by_one_handler(shop):
    shop = shop()
    shop.do(lambda: shop.out.send(Item(id="undone"), name="n", delay=1) or shop.out.cancel("n"))
    shop.harness.advance(DAY)
    assert shop.sent() == []


@pytest.mark.parametrize("scope", ["message", "invocation"])
def test_a_timer_from_a_handler_with_no_transaction_can_be_cancelled_by_the_next_of_its_batch(scope, tmp_path):
    registry = EventRegistry()
    registry.provide(Connection, Sqlite(str(tmp_path / "db")).committing, scope=scope)
    registry.outbox(SqlOutbox(Connection))
    out = registry.publishes(Topic("out"), "K", Item)
    source = Queue("q", fifo=True)
    registry.register("Set", lambda item: out.send(item, name=item.id, delay=5), Item, source=source)

    @registry.on(source, "Cancel")
    def cancel(item: Item, connection: Connection):
        out.cancel(item.id)

    harness = Harness(registry)
    steps = [("Cancel", "a"), ("Set", "a"), ("Set", "b"), ("Cancel", "b")]
    harness.send("q", *(json.dumps({"event_type": key, "id": name}) for key, name in steps))
    harness.advance(MINUTE)
    assert [item.id for item in harness.published("out")] == ["a"]


def test_a_timer_whose_destination_is_down_can_still_be_cancelled_or_replaced(shop):
    shop = shop()
    for name in "ab":
        shop.send(name, name=name, delay=1)
    with shop.harness.publishing_fails():
        shop.harness.advance(3 * MINUTE)
        shop.do(lambda: shop.out.cancel("a") or shop.out.send(Item(id="new b"), name="b", delay=1))
    shop.harness.advance(3 * MINUTE)
    assert shop.sent() == ["new b"]


def test_text_that_sqs_would_refuse_is_escaped():
    shop = Shop(None, FIFO)
    shop.send("\uffff")
    assert "\uffff" not in shop.harness._cloud.published[0].body
    assert shop.sent() == ["\uffff"]


@needs_postgres
def test_on_postgresql_a_locked_group_does_not_hold_back_the_others(postgres):
    database = Psycopg(new_database(postgres))
    shop = Shop(database, FIFO)
    for text in ("1a", "1b", "2b", "1c"):
        shop.send(text, name=text, group=text[1], delay=1)
    with database.connect() as other:
        other.execute("SELECT 1 FROM routed_outbox WHERE name LIKE '1b%' FOR UPDATE")
        shop.harness.advance(MINUTE)
    assert shop.sent() == ["1a", "1c"]
    shop.harness.advance(MINUTE)
    assert shop.sent() == ["1a", "1c", "1b", "2b"]


def test_the_timers_of_a_group_leave_in_the_order_in_which_they_fall_due(shop):
    shop = shop(FIFO)
    for second in (50, 10, 30, 20, 40):
        shop.send(str(second), delay=second, group="g", name=str(second) if second % 20 else None)
    shop.harness.advance(MINUTE)
    assert shop.sent() == ["10", "20", "30", "40", "50"]


@pytest.mark.parametrize("destination", [FIFO, Stream("out")], ids=repr)
def test_a_new_row_does_not_overtake_those_that_wait_in_its_group(shop, destination):
    shop = shop(destination)
    with shop.harness.publishing_fails():
        for number in range(60):
            shop.send(str(number), group="g")
    shop.send("60", group="g")
    assert shop.sent() == [str(number) for number in range(26)]
    shop.harness.advance(2 * MINUTE)
    assert shop.sent() == [str(number) for number in range(61)]


def test_a_row_that_cannot_be_sent_holds_back_only_its_group_and_is_reported(shop, caplog):
    shop = shop(FIFO)
    with refusing("poison"):
        shop.do(lambda: [shop.out.send(Item(id=text), group=text[-1]) for text in ("poison a", "next a", "other b")])
        shop.harness.advance(20 * MINUTE)
        shop.send("later b", group="b")
        assert shop.sent() == ["other b", "later b"]
        shop.harness._clock.seconds += 40
        assert shop.overdue() == 20 * 60 + 40
    assert "1 InvalidParameterValue, 1 HeldBackByItsGroup" in caplog.text
    assert "poison" not in caplog.text

    first, second = shop.ask({"do": "list", "select": {}, "limit": 10})["rows"]
    assert (first["destination"], first["key"], first["group"], second["group"]) == ("queue:out", "K", "a", "a")
    shop.harness.advance(2 * MINUTE)
    assert shop.sent() == ["other b", "later b", "poison a", "next a"]
    assert shop.overdue() == 0


def test_a_row_for_a_destination_of_another_function_is_left_alone_but_reported(shop):
    shop = shop(Topic("out"), Topic("other"))
    shop.do(lambda: shop.publishers[1].send(Item(id="1"), delay=10), function=1)
    shop.harness._clock.seconds += 1010
    assert shop.overdue() == 1000
    assert shop.sent("other") == []


def test_a_destination_that_fails_does_not_hold_back_another(shop):
    shop = shop(Topic("out"), Topic("other"))
    for _ in range(12):
        shop.do(lambda: shop.out.send_many([Item(id="stuck")] * 100, delay=1))
    shop.do(lambda: shop.publishers[1].send(Item(id="free"), delay=2), function=1)
    with shop.harness.publishing_fails("out"):
        shop.harness.advance(MINUTE)
    assert shop.sent("other") == ["free"]
    shop.harness.advance(MINUTE)
    assert len(shop.sent()) == 1200


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"at": datetime(2030, 1, 1)}, "needs a datetime with a time zone"),
        ({"at": datetime(2030, 1, 1, tzinfo=UTC), "delay": 5}, "not both"),
        ({"delay": -1}, "from zero up"),
        ({"delay": float("nan")}, "from zero up"),
        ({"delay": "5"}, "needs seconds or a timedelta"),
        ({"delay": 5, "name": ""}, "1 to 200 printable characters"),
        ({"delay": 5, "name": 1001}, "is a string"),
        ({"delay": 5, "name": "a\0"}, "printable"),
        ({"group": "Jane Doe"}, "a group has up to 128"),
        ({"attributes": {"n": 1e300}}, "up to 38 digits"),
    ],
)
def test_a_row_that_could_never_be_sent_raises_in_the_handler(options, said):
    with pytest.raises(PublishError, match=said):
        Shop(None, Topic("out")).send("1", **options)


def test_a_caller_of_invoke_routes_cannot_reach_the_outbox():
    registry = EventRegistry()
    registry.outbox(DynamoOutbox())
    registry.register(None, lambda request: "the route", source=Invoke())
    assert Harness(registry).send("invoke", SWEEP) == "the route"


def test_a_timer_that_is_cancelled_as_it_falls_due_is_sent_once_or_not_at_all():
    """The cancellation comes before each of the sweep's calls in turn."""
    outcomes, real = set(), FakeAws.call
    for moment in range(1, 25):
        shop, calls = Shop(None, Topic("out")), iter(range(1, 100))
        shop.send("timer", name="n", delay=1)
        table = shop.harness._functions[0].dispatcher._aws.outbox_table

        def call(self, *arguments, moment=moment, calls=calls, table=table):
            if next(calls) == moment:
                for key in [key for key in table.items if key[0].startswith("name#")]:
                    table._remove(table.items[key])
            return real(self, *arguments)

        with patch.object(FakeAws, "call", call):
            shop.harness.advance(MINUTE)
        shop.harness.advance(5 * MINUTE)
        outcomes.add((*shop.sent(),))
        assert table.items == {}
    assert outcomes == {(), ("timer",)}


@needs_postgres
def test_on_postgresql_a_timer_whose_cancellation_is_still_open_waits_for_the_outcome(postgres):
    database = Psycopg(new_database(postgres))
    sweeping, cancelling = Shop(database, Topic("out")), Shop(database, Topic("out"), allow_failures=True)
    for name, commits in (("cancelled", True), ("kept", False)):
        sweeping.send(name, name=name, delay=1)

        def cancel(name=name, commits=commits):
            cancelling.out.cancel(name)
            sweep = threading.Thread(target=sweeping.harness.advance, args=(MINUTE,))
            sweep.start()
            sweep.join()
            if not commits:
                raise ConnectionError

        cancelling.do(cancel)
        assert sweeping.sent() == []
    sweeping.harness.advance(MINUTE)
    assert sweeping.sent() == ["kept"]


VERSION_1 = Row(
    "0123",
    "queue:out",
    "name",
    None,
    1_800_000_005_000_000,
    0,
    1,
    '{"key":"K","group":"g","attributes":{"a":["String","\\u00e9"],"b":["Binary","AP8="]},"text":true}',
    b'{"id":"\xc3\xa9"}',
)


def test_rows_of_version_1_keep_their_form():
    """Deployed tables hold these. Add a version, and never edit this one."""
    attributes = {"a": TypedValue("String", "é"), "b": TypedValue("Binary", b"\0\xff")}
    message = Outgoing("0123", Queue("out"), "K", '{"id":"é"}', attributes, "g", 0)
    row = row_of(message, SendOptions(delay=5, name="name"), 1_800_000_000)
    assert row._replace(serial=0) == VERSION_1._replace(name='name\x1f"K"')
    assert position_of("g") == 51634563129509
    assert message_in(VERSION_1, Queue("out")) == message
    assert message_in(VERSION_1._replace(version=2), Queue("out")) is None


@given(
    st.text() | st.binary(),
    st.dictionaries(
        st.text(),
        st.builds(TypedValue, st.just("Binary"), st.binary()) | st.builds(TypedValue, st.just("String"), st.text()),
    ),
    st.none() | st.text(),
    st.text(),
)
def test_a_row_gives_its_message_back_and_a_damaged_one_gives_none(body, attributes, group, damage):
    message = Outgoing("1", Stream("out"), "K", body, attributes, group, 0)
    row = row_of(message, SendOptions(), 0)
    assert message_in(row, Stream("out")) == message
    assert message_in(row._replace(envelope=damage), Stream("out")) is None


@pytest.mark.parametrize(("configured", "level"), [("", "INFO"), ("DEBUG", "INFO"), ("WARN", "WARN")])
def test_a_healthy_sweep_logs_at_the_lowest_level_that_lambda_keeps(shop, monkeypatch, configured, level):
    monkeypatch.setenv("AWS_LAMBDA_LOG_LEVEL", configured)
    assert shop().metric_line()["level"] == level
