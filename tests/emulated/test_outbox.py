"""Both outboxes after a real deploy: one on MiniStack's DynamoDB, and one on a real PostgreSQL."""

import json
import logging
from contextlib import ExitStack

import pytest

from bench.postgres_server import INITDB, running_postgres
from routed.cdk.alias import SWEEP_ALIAS
from routed.registry.outbox import SWEEP
from tests.acceptance.account import somewhere_to_deploy
from tests.acceptance.run import RUN
from tests.support.databases import Psycopg, needs_postgres
from tests.support.deployed import SETTLING_SECONDS, Deployed, eventually, small_app
from tests.support.outbox_storm import Storm, check
from tests.support.projects import write

pytestmark = [pytest.mark.emulator, pytest.mark.acceptance]
APP = """
    from aws_cdk import aws_dynamodb as dynamodb
    key = dynamodb.Attribute(name="id", type=dynamodb.AttributeType.STRING)
    orders = dynamodb.Table(stack, "Orders", partition_key=key, billing_mode=dynamodb.BillingMode.PAY_PER_REQUEST)
    props["environment"] |= {"DATABASE": "URL", "ORDERS": orders.table_name}
    props |= dict(archive_dead_letters=False, timeout=Duration.seconds(10))
    orders.grant_write_data(RoutedFunction(stack, "Dynamo", entry="dynamo", alias="live", **props))
    if props["environment"]["DATABASE"]:
        RoutedFunction(stack, "Sql", entry="sql", **props)
"""
COMMON = """
    import os
    from journal import finished
    from routed.outbox import *
    out = r.publishes(Queue("NAME-out", fifo=True), "Job", dict)
    def announce(job):
        if job.get("cancel"):
            out.cancel(job["cancel"])
        else:
            out.send(job, delay=job.get("delay"), name=job.get("name"))
        if job.get("fail"):
            raise Reject("told to")
    @r.on(Queue("NAME-out", fifo=True), "Job")
    def receive(job: dict):
        finished("NAME", job["id"])
"""
DYNAMO = """
    from boto3.dynamodb.conditions import Attr
    r.outbox(DynamoOutbox())
    @r.on(Queue("dynamo", max_attempts=1), "Job")
    def work(job: dict, transaction: Transaction):
        row = {"id": job.get("row", job["id"])}
        transaction.put(os.environ["ORDERS"], Item=row, ConditionExpression=Attr("id").not_exists())
        announce(job)
"""
SQL = """
    import psycopg
    def transaction():
        with psycopg.connect(os.environ["DATABASE"]) as connection:
            yield connection
    r.provide(psycopg.Connection, transaction, scope="message")
    r.outbox(SqlOutbox(psycopg.Connection))
    @r.on(Queue("sql", max_attempts=1), "Job")
    def work(job: dict, connection: psycopg.Connection):
        connection.execute("INSERT INTO orders VALUES (%s)", [job.get("row", job["id"])])
        announce(job)
"""
on_loopback = pytest.mark.not_in_acceptance("its PostgreSQL is on this computer, which Lambda cannot reach")
each_store = pytest.mark.parametrize("store", ["dynamo", pytest.param("sql", marks=[needs_postgres, on_loopback])])


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outbox")
    with ExitStack() as stack:
        url = stack.enter_context(running_postgres()) if INITDB and RUN is None else ""
        if url:
            Psycopg(url).query("CREATE TABLE orders (id text UNIQUE DEFERRABLE INITIALLY DEFERRED)")
        functions = {name: COMMON.replace("NAME", name) + code for name, code in (("dynamo", DYNAMO), ("sql", SQL))}
        root = write(
            small_app(folder, APP.replace("URL", url), **functions), {"sql/requirements.txt": "psycopg[binary]"}
        )
        yield Deployed(stack.enter_context(somewhere_to_deploy()), root)


def sweep(app, store):
    """The schedule would do this within a minute."""
    target = f"{app.read_sources()[store].lambda_name}:{SWEEP_ALIAS}"
    return json.load(app.emulator.client("lambda").invoke(FunctionName=target, Payload=json.dumps(SWEEP))["Payload"])


def handle(app, store, *jobs):
    app.send(store, *jobs)
    eventually(lambda: app.held(store) == 0)


@each_store
def test_only_a_committed_change_is_announced(app, store):
    handle(app, store, {"id": "a1"}, {"id": "a2", "fail": True})
    handle(app, store, {"id": "a3", "row": "a1"}, {"id": "a4"})
    eventually(lambda: app.finished(store, "a4"))
    assert app.finished(store, "a") == ["a1", "a4"]
    assert app.held(store, dead=True) == 2


@each_store
def test_timers_are_listed_cancelled_and_sent(app, store):
    handle(app, store, *({"id": f"b{n}", "name": f"{store}{n}", "delay": 9000} for n in range(3)))
    handle(app, store, {"id": "b3", "cancel": f"{store}0"}, {"id": "b4", "delay": 9999}, {"id": "b5", "delay": 0.01})
    assert sweep(app, store)["error"] is None
    assert eventually(lambda: app.finished(store, "b")) == ["b5"]

    function = ("--function", store.title())
    rows = app.routed("outbox", "list", *function, "--json")
    assert sorted(str(row["name"]) for row in rows) == ["None", f"{store}1", f"{store}2"]
    assert '"id":"b1"' in app.routed("outbox", "cancel", "--name", f"{store}1", "--yes")
    assert "nothing was deleted" in app.routed("outbox", "cancel", rows[-1]["id"], status=1, typed="n\n")
    assert '"id":"b4"' in app.routed("outbox", "cancel", rows[-1]["id"], typed="y\n")
    assert [row["name"] for row in app.routed("outbox", "list", *function, "--json")] == [f"{store}2"]


@pytest.mark.not_in_acceptance("its virtual clock leaves no time for the lag of a real index")
def test_a_storm_on_the_deployed_table(app, caplog):
    caplog.set_level(logging.CRITICAL, "routed")
    dynamodb = app.emulator.client("dynamodb")
    app.routed("outbox", "cancel", "--name", "dynamo2", "--yes")
    [table] = [name for name in dynamodb.list_tables()["TableNames"] if "Outbox" in name]
    storm = Storm(dynamodb=lambda operation, params: getattr(dynamodb, operation)(**params), table=table)
    check(storm, storm.run(80, seed=3))


def test_a_row_outlives_a_deploy_that_renames_its_function_and_changes_its_model(app):
    handle(app, "dynamo", {"id": "c1", "delay": 20 + 8 * SETTLING_SECONDS})
    registry = app.root / "dynamo/registry.py"
    registry.write_text(registry.read_text().replace('"Job", dict)', '"Job", Item)'))
    app.redeploy("app.py", '"Dynamo"', '"Renamed"')
    assert eventually(lambda: app.finished("dynamo", "c"), 150) == ["c1"]  # The deployed schedule sends it.
