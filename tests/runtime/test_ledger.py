"""When a record becomes final, and what follows from that."""

import asyncio
import gzip
import json
import re
import time
import tracemalloc
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
from pydantic import BaseModel

import routed
from routed import Batch, EventRegistry, Queue, Reject, Stream
from routed.outbox import DynamoOutbox, Transaction
from routed.runtime.ledger import DONE, FAILED, HANDLED, WAITING, Ledger
from routed.runtime.provider import Claim, Failure
from routed.runtime.record import Record
from routed.runtime.settle import together
from routed.testing import Harness
from tests.support.events import Context, Item, batch, message, record, reported, wired


class Key(Claim):
    def __init__(self, key, can_complete=True):
        self.key, self.can_complete, self.ended = key, can_complete, None

    def complete(self):
        if not self.can_complete:
            raise ConnectionError
        self.ended = "completed"

    def release(self):
        self.ended = "released"

    def renew(self):
        raise AssertionError


def one_group(count):
    ledger = Ledger([Record(None) for _ in range(count)], group_of=lambda record: "g")
    return ledger, ledger.entries


def handle(ledger, entry, gate=None, claim=None):
    assert ledger.start(entry)
    if gate:
        ledger.add_gate([entry], gate)
    if claim:
        ledger.add_claim(entry, claim)
        ledger.mark_claim_handled(entry, claim)
    ledger.mark_handled(entry)


def test_a_record_is_done_when_its_gates_have_passed_and_the_earlier_ones_are_final():
    ledger, (first, second) = one_group(2)
    key = Key("k")
    handle(ledger, first, gate="sends")
    handle(ledger, second, claim=key)
    assert (first.state, second.state, key.ended) == (HANDLED, HANDLED, None)
    ledger.pass_gate([first], "sends")
    assert (first.state, second.state, key.ended) == (DONE, DONE, "completed")


def test_a_failure_sends_the_later_records_of_its_group_back():
    ledger, (first, second, third) = one_group(3)
    key = Key("k")
    handle(ledger, first, gate="sends")
    handle(ledger, second, gate="other sends", claim=key)
    ledger.fail(first, Failure(first.record, None, ConnectionError(), ""))
    assert (first.state, second.state, key.ended) == (FAILED, WAITING, "released")
    assert not second.gates
    assert not ledger.start(third)
    assert ledger.unsettled() == [first, second, third]


def test_a_key_that_cannot_be_completed_keeps_the_later_records_for_another_delivery():
    ledger, (first, second) = one_group(2)
    handle(ledger, first, claim=Key("k", can_complete=False))
    assert first.state == DONE
    assert not ledger.start(second)


def test_only_the_ledger_changes_a_state_or_ends_a_claim():
    package = Path(routed.__file__).parent
    changes = (
        r"\.(state|earlier_are_final|is_held|claims) [+]?= |\.gates\.(add|discard|clear)|claim\.(complete|release)\b"
    )
    files = [file.name for file in package.rglob("*.py") if re.search(changes, file.read_text())]
    assert files == ["ledger.py"]


def test_an_idempotent_record_is_final_before_the_next_of_its_group_runs():
    registry, seen = EventRegistry(), []
    out = registry.publishes(Queue("out"), "K", Item, when="success")

    @registry.on(Queue("q", fifo=True), "K", idempotent=True)
    def handler(item: Item):
        seen.append((item.id, len(harness.published("out"))))
        out.send(item)

    harness = Harness(registry)
    harness.send("q", Item(id="pending"), Item(id="paid"), group="g")
    assert seen == [("pending", 0), ("paid", 1)]


def test_an_array_whose_own_messages_are_never_committed_is_dead_lettered():
    """Its parcels fail together, but they are all one record's."""
    registry = EventRegistry()
    registry.outbox(DynamoOutbox())
    out = registry.publishes(Queue("out"), "K", Item)
    registry.register("K", lambda item: out.send(item), Item, source=Stream("s", retry_for=0))
    harness = Harness(registry, allow_failures=True)
    with harness.commits_fail():
        harness.send("s", [Item(id="1"), Item(id="2")], key="K")
        harness.advance(timedelta(minutes=10))
    [letter] = harness.dead_letters("s")
    assert "could not be written to the outbox" in letter.reason


class Large(BaseModel):
    id: str
    padding: str


@pytest.mark.parametrize("key", ["Plain", "Batch", "Shared", "Rejected", "Invalid"])
def test_compressed_records_take_about_the_memory_of_one(key, monkeypatch):
    size = 500_000
    monkeypatch.setattr(together, "MAX_TEXT_LENGTH", size // 2)
    registry, seen = EventRegistry(), []

    def transaction():
        yield 1.0

    def reject(large: Large):
        raise Reject("no")

    def shared(large: Large, transaction: float):
        seen.append(large.id)

    registry.provide(float, transaction, scope="invocation")
    registry.register("Plain", lambda large: seen.append(large.id), Large, source=Stream("s"))
    registry.register("Batch", lambda some: seen.extend(each.id for each in some), Batch[Large], source=Stream("s"))
    registry.register("Shared", shared, source=Stream("s"))
    registry.register("Rejected", reject, source=Stream("s"))
    registry.register("Invalid", lambda number: None, int, source=Stream("s"))
    data = gzip.compress(json.dumps({"event_type": key, "id": "1", "padding": "a" * size}).encode())
    dispatch, aws = wired(registry)
    dispatch(batch(record(0, data)), Context())

    def peak_bytes(count):
        event = batch(*(record(number, data) for number in range(count)))
        tracemalloc.start()
        try:
            assert reported(dispatch(event, Context())) == []
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(30) < peak_bytes(1) + 8 * size
    assert len(seen) + len(aws.objects()) == 32


def test_a_batch_call_is_not_cut_short_by_an_event_that_lambda_can_send():
    registry, sizes = EventRegistry(), []
    registry.register("K", lambda some: sizes.append(len(some)), Batch[Large], source=Queue("q"))
    dispatch, _ = wired(registry)
    dispatch(batch(*(message(str(n), {"id": "1", "padding": "a" * 600_000}) for n in range(10))), Context())
    assert sizes == [10]


def test_a_slow_element_does_not_let_the_rest_of_its_array_catch_up():
    registry, times = EventRegistry(), []

    @registry.on(Queue("q", rate="10/second"), "K")
    def handler(item: Item):
        times.append(harness.now.timestamp())
        harness.spend(6 if item.id == "0" else 0)

    harness = Harness(registry)
    harness.send("q", [Item(id=str(number)) for number in range(30)], key="K")
    assert len(times) == 30
    assert max(sum(start <= other < start + 0.99 for other in times) for start in times) == 5


def test_time_is_kept_to_commit_an_open_transaction():
    """The margin is 1,520 ms. After two handlers, a third would still end before it, but the commit might not."""
    registry, context, committed = EventRegistry(), Context(30_000), []

    def transaction():
        work = []
        yield work
        committed.extend(work)

    def handler(item: Item, work: list):
        context.left -= 9200
        work.append(item.id)

    registry.provide(list, transaction, scope="invocation")
    registry.register("K", handler, source=Queue("q"))
    dispatch, _ = wired(registry)
    assert reported(dispatch(batch(*map(message, "123")), context)) == ["3"]
    assert committed == ["1", "2"]


def test_a_slow_dead_letter_does_not_keep_another_async_handler_waiting():
    registry, waits = EventRegistry(), []

    @registry.on(Queue("q", fifo=True, concurrency=2), "K")
    async def handler(item: Item):
        if item.do == "reject":
            raise Reject("no")
        for _ in range(30):
            began = time.monotonic()
            await asyncio.sleep(0.01)
            waits.append(time.monotonic() - began)

    dispatch, aws = wired(registry)
    aws.fails = lambda operation, entry: time.sleep(1 if operation == "send_message_batch" and entry is None else 0)
    bad = message("1", {"id": "1", "do": "reject"}, queue="q.fifo", group="a")
    assert reported(dispatch(batch(bad, message("2", queue="q.fifo", group="b")), Context())) == []
    assert max(waits) < 0.9


def test_what_a_held_record_has_published_is_not_sent():
    """The first record's commit fails just as the second one starts. Middleware hides that from the second."""
    registry = EventRegistry()
    registry.outbox(DynamoOutbox())
    out = registry.publishes(Queue("out"), "K", Item)
    audit = registry.publishes(Queue("audit"), "K", Item, when="success")

    @registry.use
    def forgiving(delivery, call_next):
        if delivery.key == "InTransaction":
            audit.send(Item(id="second"))
        with suppress(Exception):
            call_next()

    def in_transaction(item: Item, transaction: Transaction):
        out.send(item)

    registry.register("Plain", lambda item: out.send(item), Item, source=Queue("q", fifo=True))
    registry.register("InTransaction", in_transaction, source=Queue("q", fifo=True))
    harness = Harness(registry, allow_failures=True)
    harness.pause("q")
    harness.send("q", Item(id="first"), key="Plain")
    harness.send("q", Item(id="second"), key="InTransaction")
    with harness.commits_fail():
        harness.resume("q")
    assert harness.published("audit") == []
    harness.advance(timedelta(minutes=5))
    assert [item.id for item in harness.published("out")] == ["first", "second"]
    assert len(harness.published("audit")) == 1


def test_no_key_of_an_array_is_completed_after_one_that_could_not_be():
    ledger, [entry] = one_group(1)
    first, second = Key("first", can_complete=False), Key("second")
    ledger.start(entry)
    for key in (first, second):
        ledger.add_claim(entry, key)
        ledger.mark_claim_handled(entry, key)
    assert second.ended is None


def test_a_duplicate_is_final_only_when_the_message_that_it_repeats_is():
    ledger = Ledger([Record(None), Record(None)])
    first, duplicate = ledger.entries
    handle(ledger, first, gate="sends", claim=Key("k"))
    ledger.start(duplicate)
    assert ledger.find_duplicate(duplicate, "k")
    ledger.mark_handled(duplicate)
    assert ledger.unsettled() == [first, duplicate]
    ledger.pass_gate([first], "sends")
    assert ledger.unsettled() == []


def test_a_stored_record_does_not_let_those_behind_it_pass_a_failure_in_the_next_round():
    ledger, (first, stored, third) = one_group(3)
    ledger.store(stored)
    for _ in range(2):
        ledger.run_again(ledger.unsettled())
        ledger.fail(first, Failure(first.record, None, ConnectionError(), ""))
        assert not ledger.start(third)


def test_a_transaction_that_middleware_retries_does_not_overtake_the_one_that_it_rolled_back():
    registry, committed, tries = EventRegistry(), [], []

    def transaction():
        work = []
        yield work
        committed.extend(work)

    @registry.use
    def retrying(delivery, call_next):
        try:
            return call_next()
        except ConnectionError:
            return call_next()

    def handler(item: Item, work: list):
        tries.append(item.id)
        if tries == ["a", "b"]:
            raise ConnectionError
        work.append(item.id)

    registry.provide(list, transaction, scope="invocation")
    registry.register("K", handler, source=Queue("q", fifo=True))
    harness = Harness(registry, allow_failures=True)
    harness.send("q", Item(id="a"), Item(id="b"), group="g")
    harness.advance(timedelta(minutes=5))
    assert committed == ["a", "b"]


def test_a_decorator_that_hangs_after_a_rejection_makes_no_second_dead_letter():
    registry = EventRegistry()

    @registry.wrap
    def hanging(handler):
        def wrapper(event, context):
            handler(event, context)
            harness.spend(60)

        return wrapper

    @registry.on(Queue("q", fifo=True, max_attempts=1, retry_for=0), "K")
    def handler(item: Item):
        raise Reject("no")

    harness = Harness(registry, allow_failures=True)
    harness.send("q", Item(id="1"))
    harness.advance(timedelta(hours=1))
    assert [failure.reason for failure in harness.failures] == ["no"]


def test_a_handler_that_returns_after_its_record_has_failed_changes_nothing():
    ledger, [entry] = one_group(1)
    ledger.start(entry)
    ledger.fail(entry, Failure(entry.record, None, ConnectionError(), ""))
    ledger.mark_handled(entry)
    assert entry.state == FAILED
