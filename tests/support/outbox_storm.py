"""Handlers and sweeps on several threads, whose processes end and whose calls fail at any step."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

from pydantic import BaseModel

from routed import Dispatcher, EventRegistry, Queue, Stream
from routed.outbox import DynamoOutbox, SqlOutbox, Transaction
from routed.outbox.sql.database import Database
from routed.registry.outbox import SWEEP
from routed.runtime.aws.client import Aws
from routed.runtime.aws.wiring import Wiring
from routed.runtime.errors import Halt
from tests.support.databases import Connection

ARN = "arn:aws:{}:us-east-1:000000000000:{}"
DESTINATIONS = {
    "queue:storm-fifo": ARN.format("sqs", "fifo.fifo"),
    "queue:storm-plain": ARN.format("sqs", "plain"),
    "queue:storm-timers": ARN.format("sqs", "timers"),
    "stream:storm-stream": ARN.format("kinesis", "stream/stream"),
}
_process = threading.local()


class Order(BaseModel):
    id: str
    group: str
    can_commit: bool = True
    cancels: str | None = None


class Process(Aws):
    """One sandbox. A step that is hit fails or ends the process, either before or after it has taken effect."""

    def __init__(self, storm, seed):
        super().__init__()
        self.storm, self.dice, self.connections = storm, Random(seed), []
        wiring = Wiring({"in": "in"}, destinations=DESTINATIONS, outbox_table=storm.table, stack="Storm")
        self._dispatcher = Dispatcher(storm.registry(), report_batch_item_failures=True, wiring=wiring, aws=self)

    def invoke(self, event):
        _process.current = self
        try:
            return self._dispatcher(event, SimpleNamespace())
        except Halt:
            self.storm.crashes += 1
            for connection in self.connections:
                connection.close()
        finally:
            self.connections.clear()

    def step(self, work, *arguments):
        self._maybe_go_wrong()
        result = work(*arguments)
        self._maybe_go_wrong()
        return result

    def _maybe_go_wrong(self):
        if self.dice.random() < self.storm.danger:
            raise self.dice.choice([Halt, ConnectionError])

    def call(self, service, operation, params, region, seconds):
        if operation in ("get_queue_attributes", "change_message_visibility_batch"):
            return {}
        if service == "dynamodb":
            return self.step(self.storm.call_dynamodb, operation, params)
        return self.step(self._accept, params)

    def _accept(self, params):
        """A batch call may refuse single entries."""
        if "Data" in params:
            self.storm.arrive("stream", params["Data"], None)
            return {"SequenceNumber": "1"}
        entries = params.get("Entries") or params["Records"]
        accepted = [self.dice.random() >= self.storm.danger for _ in entries]
        name = params.get("QueueUrl", "/stream").rpartition("/")[2].removesuffix(".fifo")
        for entry in (entry for entry, is_accepted in zip(entries, accepted, strict=True) if is_accepted):
            self.storm.arrive(name, entry.get("MessageBody") or entry["Data"], entry.get("MessageDeduplicationId"))
        return {
            "Successful": [{"Id": str(index)} for index, is_accepted in enumerate(accepted) if is_accepted],
            "Records": [{} if is_accepted else {"ErrorCode": "InternalFailure"} for is_accepted in accepted],
        }

    def in_parallel(self, function, values):
        return [function(value) for value in values]

    def now(self):
        return self.storm.now

    def pause(self, seconds):
        pass

    def write_metrics(self, invocation):
        pass


class Storm:
    """Give it a SQL `database`, or the function that calls `dynamodb` and the name of the outbox's `table`."""

    def __init__(self, *, database=None, dynamodb=None, table=None):
        self._database, self._dynamodb, self.table = database, dynamodb, table
        self.now, self.danger, self.crashes = 1_800_000_000.0, 0.02, 0
        self.arrived = {"fifo": [], "plain": [], "stream": [], "timers": []}
        self._seen_ids, self._in_dynamodb, self._lock = set(), set(), threading.Lock()

    def run(self, count, seed):
        """Return each group's orders, in the order in which they were handled."""
        dice, groups = Random(seed), {}
        for number in range(count):
            earlier = groups.setdefault(group := f"g{dice.randrange(6)}", [])
            cancels = earlier[-1].id if earlier and dice.random() < 0.3 else None
            earlier.append(Order(id=f"{number:05}", group=group, can_commit=dice.random() > 0.05, cancels=cancels))
        real, is_over = Database._call_in_its_place, threading.Event()
        in_steps = patch.object(Database, "_call_in_its_place", lambda *call: _process.current.step(real, *call))
        with in_steps if self._database else nullcontext(), ThreadPoolExecutor(5) as pool:
            sweeps = [pool.submit(self._sweep_until, is_over, seed + number) for number in (1, 2)]
            shares = [list(groups.values())[number::3] for number in range(3)]
            try:
                list(pool.map(self._handle_all, shares, range(seed + 3, seed + 6)))
            finally:
                is_over.set()
            for sweep in sweeps:
                sweep.result()
            self.danger, calm = 0, Process(self, 0)
            for _ in range(5):
                self.now += 60
                answer = calm.invoke(SWEEP)
            assert answer["next_at"] is None
        return groups

    def committed(self):
        return (
            {row[0] for row in self._database.query("SELECT id FROM orders")} if self._database else self._in_dynamodb
        )

    def arrive(self, destination, body, deduplication_id):
        with self._lock:
            if deduplication_id is None or deduplication_id not in self._seen_ids:
                self._seen_ids.add(deduplication_id)
                self.arrived[destination].append(Order.model_validate_json(body))

    def call_dynamodb(self, operation, params):
        """The orders' own table is only a set, which changes if and only if the rest of the transaction commits."""
        actions = params.get("TransactItems", [])
        own = [action for action in actions if action.get("Put", {}).get("TableName") == "orders"]
        if any(not action["Put"]["Item"]["can_commit"]["BOOL"] for action in own):
            raise ConnectionError
        if own:
            params = {"TransactItems": [action for action in actions if action not in own]}
        answer = self._dynamodb(operation, params)
        self._in_dynamodb.update(action["Put"]["Item"]["id"]["S"] for action in own)
        return answer

    def registry(self):
        registry = EventRegistry()
        fifo, plain, stream, timers = (
            registry.publishes(destination, "K", Order)
            for destination in (
                Queue("storm-fifo", fifo=True),
                Queue("storm-plain"),
                Stream("storm-stream"),
                Queue("storm-timers"),
            )
        )

        def announce(order):
            fifo.send(order, group=order.group)
            stream.send(order, group=order.group)
            plain.send(order)
            timers.send(order, name=order.id, delay=120)
            if order.cancels:
                timers.cancel(order.cancels)

        def in_sql(order: Order, connection: Connection):
            """Like most handlers, it skips an order that it has stored before."""
            if connection.execute(f"INSERT INTO orders VALUES ('{order.id}') ON CONFLICT DO NOTHING").rowcount:
                announce(order)
                _process.current.can_commit = order.can_commit

        def in_dynamodb(order: Order, transaction: Transaction):
            if order.id not in self._in_dynamodb:
                transaction.put("orders", Item={"id": order.id, "can_commit": order.can_commit})
                announce(order)

        if self._database:
            registry.provide(Connection, self._transaction, scope="message")
        registry.outbox(SqlOutbox(Connection) if self._database else DynamoOutbox())
        registry.register("K", in_sql if self._database else in_dynamodb, source=Queue("in", fifo=True))
        return registry

    def _transaction(self):
        process, connection = _process.current, self._database.connect()
        process.connections.append(connection)
        process.can_commit = True
        try:
            yield connection
            if not process.can_commit:
                raise ConnectionError
            process.step(connection.commit)
        finally:
            connection.close()

    def _handle_all(self, groups, seed):
        """Deliver each group in its order, as a FIFO queue does. An order that can never commit is given up at once."""
        process, waiting = Process(self, seed), [list(group) for group in groups]
        while batch := [order for group in waiting for order in group[:2]]:
            began_at = self.now
            report = process.invoke({"Records": [_record(order) for order in batch]})
            failed = {item["itemIdentifier"] for item in report["batchItemFailures"]} if report else None
            for group in waiting:
                while (
                    group and group[0] in batch and (not group[0].can_commit or (report and group[0].id not in failed))
                ):
                    group.pop(0)
            with self._lock:
                self.now = max(self.now, began_at + 7)

    def _sweep_until(self, is_over, seed):
        process = Process(self, seed)
        while not is_over.wait(0.005):
            process.invoke(SWEEP)


def _record(order):
    return {
        "messageId": order.id,
        "body": json.dumps(order.model_dump() | {"event_type": "K"}),
        "attributes": {"MessageGroupId": order.group},
        "eventSource": "aws:sqs",
        "eventSourceARN": ARN.format("sqs", "in"),
    }


def check(storm, groups):
    committed = storm.committed()
    assert committed == {order.id for orders in groups.values() for order in orders if order.can_commit}
    assert storm.crashes > 0
    for name in ("fifo", "plain", "stream"):
        assert {order.id for order in storm.arrived[name]} == committed, name
    for group, orders in groups.items():
        in_order = [order.id for order in orders if order.id in committed]
        assert [order.id for order in storm.arrived["fifo"] if order.group == group] == in_order
        assert list(dict.fromkeys(order.id for order in storm.arrived["stream"] if order.group == group)) == in_order
    cancelled = {order.cancels for orders in groups.values() for order in orders if order.id in committed}
    fired = {order.id for order in storm.arrived["timers"]}
    assert committed - cancelled <= fired <= committed
    assert (committed & cancelled) - fired
