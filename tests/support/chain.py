"""Three functions move money through their outboxes, while their processes are killed and their databases restart.

    python -m tests.support.chain --store dynamodb --transfers 10000 --kills 500

No handler looks for repeats. Still, each transfer must be debited, credited and recorded exactly once.
"""

import argparse
import gc
import importlib
import itertools
import json
import logging
import mmap
import os
import pkgutil
import random
import signal
import sqlite3
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import psycopg
from pydantic import BaseModel

from bench.postgres_server import postgres_server
from routed import Dispatcher, EventRegistry, Queue
from routed.offline import ACCOUNT, REGION, offline_environment
from routed.outbox import DynamoOutbox, SqlOutbox, Transaction
from routed.registry.outbox import SWEEP
from routed.runtime.aws.client import Aws
from routed.runtime.aws.sqs import SqsRecord
from routed.runtime.aws.wiring import Wiring
from tests.support.dynamodb_local import create_outbox_table, create_table, running_dynamodb_local
from tests.support.pgbouncer import running_pgbouncer

STORES = ("dynamodb", "postgresql", "pgbouncer")
STEPS = ("debit", "credit", "record")
"""Each is a function, and the queue that it reads."""
DEAD_LETTERS, KEY = "dead-letters", "Transfer"
ACCOUNTS = [f"account-{number}" for number in range(10)]
TURNOVER = "turnover"
"""The last step adds each amount to this account."""

TIMEOUT_SECONDS, VISIBILITY_SECONDS, BATCH_SIZE = 3, 2, 10
DUPLICATE_SHARE = 0.02
"""This share of deliveries leaves the message visible to others, and this share of deletions has no effect."""
MAX_BACKLOG = 300
"""Transfers are fed in as the queues empty, so that all three functions are at work for the whole run."""
SWEEP_PAUSE_SECONDS, SWEEP_LEAD_SECONDS, SWEEP_CLOCK_RATE = 0.5, 30, 10
"""A sweep's clock is ahead, so it takes new rows. It is also fast, so the rows of a killed sweep fall due soon."""


class Transfer(BaseModel):
    id: int
    payer: str
    payee: str
    cents: int

    def booking(self, step):
        """Return the account that a step changes, and the amount that it adds."""
        account = {"debit": self.payer, "credit": self.payee, "record": TURNOVER}[step]
        return account, -self.cents if step == "debit" else self.cents


def arn_of(queue):
    return f"arn:aws:sqs:{REGION}:{ACCOUNT}:{queue}"


class Queues:
    """Standard queues in a SQLite file. A receipt handle is the number of the message's row."""

    def __init__(self, file):
        self._database = sqlite3.connect(file, timeout=30, check_same_thread=False)
        self._database.execute("PRAGMA synchronous = OFF")  # A write outlasts its process without waiting for the disk.
        self._lock = threading.Lock()

    def create(self):
        self._database.executescript("""
            PRAGMA journal_mode = WAL;
            CREATE TABLE messages (
                number INTEGER PRIMARY KEY AUTOINCREMENT, id, queue, body, attributes, sent_at, visible_at,
                first_received_at, receives DEFAULT 0
            );
            CREATE INDEX visible ON messages (queue, visible_at);
            CREATE TABLE duplicates (number);
        """)

    def close(self):
        self._database.close()

    def call(self, operation, params):
        """Answer a call to SQS."""
        if operation == "get_queue_attributes":
            policy = {"deadLetterTargetArn": arn_of(DEAD_LETTERS), "maxReceiveCount": 1000}
            return {"Attributes": {"RedrivePolicy": json.dumps(policy), "MessageRetentionPeriod": "345600"}}
        entries = params["Entries"]
        results = [{"Id": entry["Id"]} for entry in entries]
        if operation == "send_message_batch":
            ids = self.send(params["QueueUrl"].rpartition("/")[2], entries)
            results = [result | {"MessageId": new_id} for result, new_id in zip(results, ids, strict=True)]
        elif operation == "delete_message_batch":
            self.delete([entry["ReceiptHandle"] for entry in entries])
        elif operation == "change_message_visibility_batch":
            changes = [(_after(entry["VisibilityTimeout"]), entry["ReceiptHandle"]) for entry in entries]
            with self._transaction() as database:
                database.executemany("UPDATE messages SET visible_at = ? WHERE number = ?", changes)
        else:
            raise NotImplementedError(operation)
        return {"Successful": results}

    def send(self, queue, entries):
        ids = [str(uuid4()) for _ in entries]
        with self._transaction() as database:
            for new_id, entry in zip(ids, entries, strict=True):
                attributes, delay = json.dumps(entry.get("MessageAttributes", {})), entry.get("DelaySeconds", 0)
                database.execute(
                    "INSERT INTO messages (id, queue, body, attributes, sent_at, visible_at) VALUES (?, ?, ?, ?, ?, ?)",
                    (new_id, queue, entry["MessageBody"], attributes, time.time(), _after(delay)),
                )
        return ids

    def receive(self, queue):
        """Return a batch of records, in the form of Lambda's events."""
        now = time.time()
        with self._transaction() as database:
            rows = database.execute(
                "UPDATE messages SET receives = receives + 1, first_received_at = coalesce(first_received_at, ?), "
                "visible_at = ? WHERE number IN "
                "(SELECT number FROM messages WHERE queue = ? AND visible_at <= ? ORDER BY visible_at LIMIT ?) "
                "RETURNING number, id, body, attributes, sent_at, first_received_at, receives",
                (now, now + VISIBILITY_SECONDS, queue, now, BATCH_SIZE),
            ).fetchall()
            for number, *_ in rows:
                if self._is_duplicated(number):
                    database.execute("UPDATE messages SET visible_at = 0 WHERE number = ?", (number,))
        return [_record(queue, *row) for row in rows]

    def delete(self, receipts):
        with self._transaction() as database:
            for receipt in receipts:
                if not self._is_duplicated(receipt):
                    database.execute("DELETE FROM messages WHERE number = ?", (receipt,))

    def counts(self):
        sent, waiting, dead = self._database.execute(
            "SELECT (SELECT coalesce(max(seq), 0) FROM sqlite_sequence), count(*) FILTER (WHERE queue != :dead), "
            "count(*) FILTER (WHERE queue = :dead) FROM messages",
            {"dead": DEAD_LETTERS},
        ).fetchone()
        (duplicates,) = self._database.execute("SELECT count(*) FROM duplicates").fetchone()
        return SimpleNamespace(sent=sent, waiting=waiting, dead=dead, duplicates=duplicates)

    def _is_duplicated(self, number):
        if is_duplicated := random.random() < DUPLICATE_SHARE:
            self._database.execute("INSERT INTO duplicates VALUES (?)", (number,))
        return is_duplicated

    @contextmanager
    def _transaction(self):
        with self._lock, self._database:
            self._database.execute("BEGIN IMMEDIATE")
            yield self._database


def _after(seconds):
    return time.time() + min(seconds, VISIBILITY_SECONDS)


def _record(queue, number, message_id, body, attributes, sent_at, first_received_at, receives):
    message = {
        "MessageId": message_id,
        "ReceiptHandle": str(number),
        "Body": body,
        "MessageAttributes": json.loads(attributes),
        "Attributes": {
            "ApproximateReceiveCount": str(receives),
            "SentTimestamp": str(int(sent_at * 1000)),
            "ApproximateFirstReceiveTimestamp": str(int(first_received_at * 1000)),
        },
    }
    return SqsRecord.from_api(message, arn_of(queue)).raw


class LocalAws(Aws):
    """DynamoDB is reached through the runtime's own botocore client, and SQS is `Queues`."""

    def __init__(self, dynamodb, queues, notes_folder=None):
        super().__init__(notes_folder)
        self._dynamodb, self._queues = dynamodb, queues

    def call(self, service, operation, params, region, seconds):
        if service == "sqs":
            return self._queues.call(operation, params)
        return super().call(service, operation, params, region, seconds)

    def client(self, service, region=None):
        assert service == "dynamodb", service
        return self._dynamodb

    def write_metrics(self, invocation):
        pass


class SweepsAws(LocalAws):
    def __init__(self, dynamodb, queues, began_at):
        super().__init__(dynamodb, queues)
        self._began_at = began_at

    def now(self):
        return self._began_at + SWEEP_LEAD_SECONDS + (time.time() - self._began_at) * SWEEP_CLOCK_RATE


class DynamoBank:
    """Like `SqlBank`, it has a table of balances, and one that counts how often each step of each transfer ran."""

    outbox_table = "outbox"

    def __init__(self, dynamodb):
        self._dynamodb = dynamodb
        create_outbox_table(dynamodb, self.outbox_table)
        for table in ("balances", "runs"):
            create_table(dynamodb, table, "id")

    def add_outbox(self, registry):
        registry.outbox(DynamoOutbox())

    def handler(self, step, pass_on):
        def handle(transfer: Transfer, transaction: Transaction):
            for table, key, amount in _additions(step, transfer):
                values = {":amount": amount}
                transaction.update(
                    table, Key={"id": key}, UpdateExpression="ADD amount :amount", ExpressionAttributeValues=values
                )
            pass_on(transfer)

        return handle

    def read(self, table):
        pages = self._dynamodb.get_paginator("scan").paginate(TableName=table, ConsistentRead=True)
        return {item["id"]["S"]: int(item["amount"]["N"]) for page in pages for item in page["Items"]}


class SqlBank:
    """Each process keeps one connection, and makes a new one when that is lost."""

    outbox_table = None

    def __init__(self, url):
        self._url, self._kept = url, None
        with self._connect() as connection:
            for table in ("balances", "runs"):
                connection.execute(f"CREATE TABLE {table} (id text PRIMARY KEY, amount bigint NOT NULL)")

    def add_outbox(self, registry):
        registry.provide(psycopg.Connection, self._transaction, scope="message")
        registry.outbox(SqlOutbox(psycopg.Connection))

    def handler(self, step, pass_on):
        def handle(transfer: Transfer, connection: psycopg.Connection):
            for table, key, amount in _additions(step, transfer):
                addition = f"ON CONFLICT (id) DO UPDATE SET amount = {table}.amount + excluded.amount"
                connection.execute(f"INSERT INTO {table} VALUES (%s, %s) {addition}", (key, amount))
            pass_on(transfer)

        return handle

    def read(self, table):
        with self._connect() as connection:
            return dict(connection.execute(f"SELECT id, amount FROM {table}"))

    def _connect(self):
        """A prepared statement would not outlast its transaction behind PgBouncer."""
        return psycopg.connect(self._url, autocommit=True, prepare_threshold=None, connect_timeout=10)

    def _transaction(self):
        if self._kept is None or self._kept.closed:
            self._kept = self._connect()
        with self._kept.transaction():
            yield self._kept


def _additions(step, transfer):
    return [("runs", f"{step} {transfer.id}", 1), ("balances", *transfer.booking(step))]


def dispatcher_for(step, bank, aws):
    registry, following = EventRegistry(), STEPS[STEPS.index(step) + 1 :][:1]
    bank.add_outbox(registry)
    publishers = [registry.publishes(Queue(queue), KEY, Transfer) for queue in following]

    def pass_on(transfer):
        for publisher in publishers:
            publisher.send(transfer)

    registry.on(Queue(step), KEY, idempotent=True)(bank.handler(step, pass_on))
    wiring = Wiring(
        {step: step},
        destinations={f"queue:{queue}": arn_of(queue) for queue in following},
        table=f"idempotency-{step}",
        outbox_table=bank.outbox_table,
        stack="Chain",
    )
    return Dispatcher(registry, report_batch_item_failures=True, wiring=wiring, aws=aws)


def invoke(dispatcher, event):
    """Return the answer, or None if the invocation failed. As on Lambda, the process is ended at the timeout."""
    ends_at = time.monotonic() + TIMEOUT_SECONDS
    context = SimpleNamespace(
        aws_request_id=str(uuid4()), get_remaining_time_in_millis=lambda: int((ends_at - time.monotonic()) * 1000)
    )
    signal.alarm(TIMEOUT_SECONDS)
    try:
        return dispatcher(event, context)
    except Exception:
        logging.exception("The invocation failed.")
        return None
    finally:
        signal.alarm(0)


class Chain:
    """The parent of all processes. It forks, so it must have no threads, and no open connection that they would use."""

    def __init__(self, options, folder, dynamodb, bank, servers):
        self._options, self._folder, self._dynamodb, self._bank = options, folder, dynamodb, bank
        self._servers, self._dice = itertools.cycle(servers), random.Random(options.seed)
        self._pid, self._began_at = os.getpid(), time.time()
        self._jobs = [partial(self._poll, step) for step in STEPS for _ in range(options.sandboxes)]
        self._jobs += [self._sweep_for_ever] * options.sweepers
        self._pids = {}
        """The process of each slot. A slot is a position in the list of jobs."""
        self._is_busy = mmap.mmap(-1, len(self._jobs))
        """The process of each slot sets its byte while it is in an invocation."""
        self.transfers = [
            Transfer(id=number, payer=payer, payee=payee, cents=self._dice.randint(1, 10_000))
            for number in range(options.transfers)
            for payer, payee in [self._dice.sample(ACCOUNTS, 2)]
        ]
        self.kills = self.restarts = self.timeouts = self._fed = 0

    def run(self):
        """Return whether everything has drained within the time limit."""
        with self.queues() as queues:
            queues.create()
        self._load_everything()
        try:
            for slot in range(len(self._jobs)):
                self._start(slot)
            return self._disturb_until_drained()
        finally:
            for slot in list(self._pids):
                self._kill(slot)

    def queues(self):
        return closing(Queues(self._folder / "queues.db"))

    def _load_everything(self):
        """Do once what each new process would otherwise do."""
        for package in map(importlib.import_module, ("routed.runtime", "routed.outbox")):
            for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
                # Importing these two would start a deployed function, and a thread.
                if module.name not in ("routed.runtime.entry", "routed.runtime.event_loop"):
                    importlib.import_module(module.name)
        for step in STEPS:
            dispatcher_for(step, self._bank, LocalAws(self._dynamodb, None))
        self._dynamodb.close()  # This closes its connections. It makes new ones when it is next used.
        assert threading.active_count() == 1, threading.enumerate()
        gc.freeze()

    def _disturb_until_drained(self):
        """Kills and restarts are spread over the run's progress, so they do not depend on the machine's speed."""
        options, total = self._options, len(STEPS) * len(self.transfers)
        kill_at = sorted(self._dice.uniform(0, 0.9 * total) for _ in range(options.kills))
        restart_at = [total * (number + 1) / (options.restarts + 1) for number in range(options.restarts)]
        give_up_at = time.monotonic() + options.limit
        while time.monotonic() < give_up_at:
            time.sleep(self._dice.uniform(0.01, 0.07))
            self._replace_ended()
            counts = self._feed()
            is_idle = not counts.waiting and self._fed == len(self.transfers)
            progress = total if is_idle else counts.sent - counts.waiting
            if self.restarts < options.restarts and progress >= restart_at[self.restarts]:
                next(self._servers).restart()
                self.restarts += 1
            elif self.kills < options.kills and progress >= kill_at[self.kills]:
                if victims := [slot for slot in self._pids if self._is_busy[slot] or is_idle]:
                    self._kill(slot := self._dice.choice(victims))
                    self._start(slot)
                    self.kills += 1
            elif is_idle and self._is_drained(counts):
                return True
        return False

    def _feed(self):
        with self.queues() as queues:
            room = max(MAX_BACKLOG - queues.counts().waiting, 0)
            if transfers := self.transfers[self._fed : self._fed + room]:
                bodies = [json.dumps(transfer.model_dump() | {"event_type": KEY}) for transfer in transfers]
                queues.send(STEPS[0], [{"MessageBody": body} for body in bodies])
                self._fed += len(transfers)
            return queues.counts()

    def _is_drained(self, counts):
        """The queues were empty. Nothing is left if no handler runs, no row waits, and nothing was sent meanwhile."""
        if any(self._is_busy[: len(STEPS) * self._options.sandboxes]):
            return False
        _, status = os.waitpid(self._fork(self._sweep_once), 0)
        with self.queues() as queues:
            return status == 0 and queues.counts().sent == counts.sent

    def _start(self, slot):
        self._is_busy[slot] = False
        self._pids[slot] = self._fork(partial(self._jobs[slot], slot))

    def _kill(self, slot):
        pid = self._pids.pop(slot)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)

    def _replace_ended(self):
        for slot, pid in list(self._pids.items()):
            has_ended, status = os.waitpid(pid, os.WNOHANG)
            if has_ended:
                del self._pids[slot]
                if (code := os.waitstatus_to_exitcode(status)) != -signal.SIGALRM:
                    raise RuntimeError(f"A process ended by itself, with the code {code}.")
                self.timeouts += 1
                self._start(slot)

    def _fork(self, job):
        """The job runs in the new process, and returns its exit code."""
        if pid := os.fork():
            return pid
        code = 1
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            with self.queues() as queues:
                code = job(queues) or 0
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(code)

    def _poll(self, step, slot, queues):
        """Do what Lambda's event source mapping does. The notes outlast the process, as those in /tmp do."""
        dispatcher = dispatcher_for(step, self._bank, LocalAws(self._dynamodb, queues, self._folder / f"notes-{slot}"))
        while os.getppid() == self._pid:
            if not (records := queues.receive(step)):
                time.sleep(0.1)
                continue
            receipts = [(record["messageId"], record["receiptHandle"]) for record in records]
            self._is_busy[slot] = True
            if (report := invoke(dispatcher, {"Records": records})) is not None:
                failed = {item["itemIdentifier"] for item in report["batchItemFailures"]}
                queues.delete([receipt for message_id, receipt in receipts if message_id not in failed])
            self._is_busy[slot] = False

    def _sweep_for_ever(self, slot, queues):
        dispatchers = self._sweeping_dispatchers(queues)
        while os.getppid() == self._pid:
            time.sleep(random.uniform(0, 2 * SWEEP_PAUSE_SECONDS))
            self._is_busy[slot] = True
            invoke(random.choice(dispatchers), SWEEP)
            self._is_busy[slot] = False

    def _sweep_once(self, queues):
        """The exit code is 0 if the outbox is empty."""
        answers = [invoke(dispatcher, SWEEP) for dispatcher in self._sweeping_dispatchers(queues)]
        return 0 if all(answer and answer["next_at"] is None and not answer["error"] for answer in answers) else 1

    def _sweeping_dispatchers(self, queues):
        return [dispatcher_for(step, self._bank, SweepsAws(self._dynamodb, queues, self._began_at)) for step in STEPS]


def problems_in(bank, transfers):
    runs, balances, expected = bank.read("runs"), bank.read("balances"), Counter()
    repeated = {transfer.id for transfer in transfers for step in STEPS if runs.get(f"{step} {transfer.id}", 0) > 1}
    if repeated:
        yield f"{len(repeated)} transfers had a step that ran more than once."
    for step in STEPS:
        counts = Counter(runs.get(f"{step} {transfer.id}", 0) for transfer in transfers)
        for times in sorted(counts.keys() - {1}):
            yield f"{step} ran {times} times for {counts[times]} transfers."
        for account, cents in (transfer.booking(step) for transfer in transfers):
            expected[account] += cents
    if wrong := [account for account in {*balances, *expected} if balances.get(account, 0) != expected[account]]:
        total = sum(balances.get(account, 0) for account in ACCOUNTS)
        yield f"{len(wrong)} balances are wrong. The accounts add up to {total} cents, and should add up to 0."


def run(options):
    """Print the figures of one run, and return what is wrong with its result."""
    began_at = time.monotonic()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="routed-chain-")))
        servers = [stack.enter_context(running_dynamodb_local())]
        environment = offline_environment(servers[0].url)
        os.environ.clear()
        os.environ.update(environment)
        dynamodb = Aws().client("dynamodb")
        for step in STEPS:
            create_table(dynamodb, f"idempotency-{step}", "id")
        if options.store == "dynamodb":
            bank = DynamoBank(dynamodb)
        else:
            servers.insert(0, postgres := stack.enter_context(postgres_server()))
            is_pooled = options.store == "pgbouncer"
            bank = SqlBank(stack.enter_context(running_pgbouncer(postgres.url)) if is_pooled else postgres.url)

        chain = Chain(options, folder, dynamodb, bank, servers)
        problems = [] if chain.run() else [f"The queues and the outbox did not drain in {options.limit:.0f} seconds."]
        problems += problems_in(bank, chain.transfers)
        with chain.queues() as queues:
            counts = queues.counts()
    if counts.dead:
        problems.append(f"{counts.dead} messages were dead-lettered.")
    figures = {
        "store": options.store,
        "transfers": options.transfers,
        "kills": chain.kills,
        "restarts": chain.restarts,
        "timeouts": chain.timeouts,
        "duplicates": counts.duplicates,
        "resent": max(counts.sent - counts.dead - len(STEPS) * options.transfers, 0),
        "seconds": round(time.monotonic() - began_at, 1),
    }
    print(" ".join(f"{name}={value}" for name, value in figures.items()))
    return problems


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.support.chain",
        description=__doc__.splitlines()[0],
        epilog="It prints `duplicates`, which the queues made, and `resent`, the messages beyond three a transfer.",
    )
    parser.add_argument("--store", choices=STORES, required=True)
    parser.add_argument("--transfers", type=int, default=1000)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--restarts", type=int, help="of the databases, in turn (default: one for each 50 kills)")
    parser.add_argument("--sweepers", type=int, default=2, help="processes that sweep while the handlers run")
    parser.add_argument("--sandboxes", type=int, default=2, help="processes for each function")
    parser.add_argument("--seed", type=int, default=0, help="chooses the transfers and when to kill, but not the races")
    parser.add_argument("--limit", type=float, help="seconds after which the run fails (default: by its size)")
    parser.add_argument("--log", default=os.devnull, help="a file for the functions' warnings and errors")
    options = parser.parse_args()
    if options.restarts is None:
        options.restarts = -(-options.kills // 50)
    if options.limit is None:
        options.limit = 60 + options.transfers / 5 + options.kills + 10 * options.restarts
    logging.basicConfig(filename=options.log, format="%(asctime)s %(process)d %(message)s")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Leaving by an exception ends the servers and the children.
    problems = run(options)
    print(*problems or ["Each transfer was debited, credited and recorded exactly once."], sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
