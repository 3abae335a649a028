"""A worker on NATS, with an outbox in PostgreSQL."""

import signal

import pytest

from tests.support.databases import Psycopg, needs_postgres, new_database
from tests.support.deployed import eventually
from tests.support.projects import function_folder
from tests.support.systems import needs_nats

pytestmark = [needs_nats, needs_postgres]
HANDLERS = """
import os, psycopg
from routed.outbox import *
def transaction():
    with psycopg.connect(os.environ["DATABASE"]) as connection:
        yield connection
r.provide(psycopg.Connection, transaction, scope="message")
r.outbox(SqlOutbox(psycopg.Connection))
out = r.publishes(Queue("out"), "Job", dict)
@r.on(Queue("q"), "Job")
def work(job: dict, connection: psycopg.Connection):
    if connection.execute("INSERT INTO orders VALUES (%s) ON CONFLICT DO NOTHING", [job["id"]]).rowcount:
        out.send(job, delay=job.get("delay"))
    if job.get("fail"):
        raise Reject("told to")
@r.on(Queue("out"), "Job")
def receive(job: dict):
    with open(os.environ["JOURNAL"], "a") as journal:
        journal.write(f"out {job['id']}\\n")
"""


@pytest.fixture
def database(postgres):
    made = Psycopg(new_database(postgres))
    made.query("CREATE TABLE orders (id text PRIMARY KEY)")
    return made


def test_an_outbox_on_nats_needs_the_name_of_its_stage(nats):
    function_folder(nats.root / "f", HANDLERS)
    worker = nats.start(entry="f", DATABASE="unused")
    assert (worker.process.wait(30), "needs --stage" in worker.output) == (2, True)


def test_killed_workers_announce_every_committed_change_and_no_other(nats, database):
    function_folder(nats.root / "f", HANDLERS)

    def start():
        options = ("--sweep-every", "1", "--lease", "2", "--concurrency", "2", "--stage", "test")
        return nats.start(*options, entry="f", DATABASE=database.place).ready()

    worker = start()
    nats.send("q", {"id": "timer", "delay": 2}, *({"id": str(n), "fail": n % 10 == 0} for n in range(400)))
    for stored in (50, 200):
        eventually(lambda stored=stored: len(database.query("SELECT id FROM orders")) > stored, pause=0.01)
        worker.end(signal.SIGKILL)
        worker = start()
    nats.settle("q")
    eventually(lambda: database.query("SELECT count(*) FROM routed_outbox") == [(0,)])
    nats.settle("out")
    assert set(nats.finished("out")) == {"timer", *(str(n) for n in range(400) if n % 10)}
    assert worker.end() == 0


def test_a_published_message_keeps_its_stable_id_when_it_is_redriven(nats):
    code = """
import os
from routed import Delivery
out = r.publishes(Queue("out"), "Job", dict)
r.register("Job", lambda job: out.send(job), dict, source=Queue("q"))
@r.on(Queue("out"), "Job")
def receive(job: dict, delivery: Delivery):
    with open(os.environ["JOURNAL"], "a") as journal:
        journal.write(f"out {delivery.stable_id}\\n")
    raise Reject("told to")
"""
    function_folder(nats.root / "f", code)
    nats.start(entry="f").ready()
    nats.send("q", {"id": "1"})
    eventually(lambda: nats.reasons("out"))
    nats.redrive("out")
    eventually(lambda: len(nats.finished("out")) == 2)
    first, second = nats.finished("out")
    assert (first, len(first)) == (second, 32)


def test_a_dynamodb_outbox_is_refused(nats):
    code = 'from routed.outbox import *\nr.outbox(DynamoOutbox())\nr.register("K", handle, source=Queue("q"))'
    function_folder(nats.root / "f", code)
    assert "On NATS, use SqlOutbox" in nats.routed("work", "f", status=2)
