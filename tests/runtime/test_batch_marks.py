"""A Batch handler says what became of each item. Nothing is guessed from how it reads its batch."""

import asyncio
import logging
import threading
import time
from contextlib import nullcontext, suppress
from datetime import timedelta
from itertools import count, product

import pytest

from routed import Batch, EventRegistry, Queue, Reject, Retry, Stream
from routed.testing import Harness
from tests.support.events import Item, aggregate
from tests.support.handlers import act

SOURCES = {"standard": Queue("q"), "FIFO": Queue("q", fifo=True), "stream": Stream("q")}
each_source = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
DAY = timedelta(days=1)


def items(*outcomes):
    return [Item(id=str(n), do=do) for n, do in enumerate(outcomes)]


def run(source, handler, *payloads, model=Item, **options):
    """Return the harness, a day after the payloads were sent."""
    registry = EventRegistry()
    registry.register("K", handler, Batch[model], source=source)
    harness = Harness(registry, **{"allow_failures": True} | options)
    harness.send("q", *payloads, key="K")
    harness.advance(DAY)
    return harness


def dead(harness):
    return sorted(letter.payload["id"] for letter in harness.dead_letters("q"))


VIEWS = {
    "the batch": lambda batch: batch,
    "a list": list,
    "reversed": reversed,
    "a sorted copy": lambda batch: sorted(batch, key=lambda item: (item.do, item.id)),
    "by index": lambda batch: (batch[index] for index in range(len(batch))),
}


@each_source
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("marks_done", [False, True])
def test_a_loop_that_is_left_after_a_failure_loses_nothing(source, view, marks_done):
    def handle(batch):
        for item in view(batch):
            if item.do != "ok":
                batch.fail(item, Reject("no") if item.do == "reject" else Retry())
                break
            handled.add(item.id)
            if marks_done:
                batch.done(item)

    for outcomes in product(["ok", "reject", "again"], repeat=3):
        handled = set()
        harness = run(source, handle, *items(*outcomes))
        good = {str(index) for index, outcome in enumerate(outcomes) if outcome == "ok"}
        assert handled == good, outcomes
        assert set(dead(harness)) == set("012") - good, outcomes


def test_an_index_is_refused_with_the_new_form():
    def handle(batch):
        for index, item in enumerate(sorted(batch, key=lambda item: item.do)):
            if item.do == "bad":
                batch.fail(index, Reject("no"))

    with pytest.raises(TypeError, match=r"Write batch.fail\(item, error\)"):
        run(Queue("q"), handle, *items("ok", "bad"), allow_failures=False)
    assert dead(run(Queue("q"), handle, *items("ok", "bad"))) == ["1"]


@pytest.mark.parametrize("mark", [lambda batch, item: batch.done(item), lambda batch, item: batch.fail(item, Retry)])
@pytest.mark.parametrize("wrong", [Item(id="1"), [Item(id="1")], None])
def test_only_an_item_of_the_batch_can_be_marked(mark, wrong):
    with pytest.raises(TypeError, match="Pass the item itself"):
        mark(Batch([Item(id="1")]), wrong)


def test_reading_a_batch_after_a_bulk_write_repeats_nothing():
    written = []

    def handle(batch):
        written.extend(item.id for item in batch if item.do == "ok")
        batch.fail(batch[2], Reject(f"{batch[2].id} is a duplicate"))
        batch.done_many(batch)

    harness = run(Queue("q"), handle, *items("ok", "ok", "duplicate", *["ok"] * 7))
    assert "".join(written) == "013456789"
    assert dead(harness) == ["2"]


@each_source
def test_unmarked_items_are_no_failures_and_come_in_smaller_batches(source):
    sizes, handled = [], []

    def handle_only_the_first(batch):
        sizes.append(len(batch))
        handled.append(batch[0].id)
        batch.done(batch[0])

    harness = run(source, handle_only_the_first, *items(*["ok"] * 10), allow_failures=False)
    assert sorted(handled) == list("0123456789")
    assert sizes == [10] + [1] * 9
    assert harness.failures == []


def test_being_left_unmarked_costs_no_attempt():
    runs = []

    def handle(batch):
        runs.append(batch[0].id)
        with batch.handling(batch[0]):
            act(batch[0])

    assert dead(run(Queue("q", max_attempts=3), handle, *items("ok", "fail"))) == ["1"]
    assert runs == ["0", "1", "1", "1"]


@pytest.mark.parametrize(("calls_done", "lines"), [(False, 1), (True, 0)])
def test_failing_an_item_and_marking_none_done_logs_how_to(caplog, calls_done, lines):
    def handle(batch):
        for item in batch:
            if item.do == "bad":
                batch.fail(item, Reject("no"))
        if calls_done:
            batch.done_many(batch)

    with caplog.at_level(logging.WARNING):
        run(Queue("q"), handle, *items("ok", "bad", "ok"))
    assert caplog.text.count("call batch.done_many(batch)") == lines


def test_a_failure_outweighs_a_done_mark_in_either_order():
    batch = Batch(items("ok", "ok", "ok"))
    batch.done(batch[0])
    batch.fail(batch[0], Retry())
    with batch.handling(batch[1]):
        batch.fail(batch[1], Retry())
    assert list(batch.failures) == [0, 1]
    assert batch.unmarked() == [2]


@pytest.mark.parametrize(
    ("marks", "failed", "unmarked"),
    [
        ("done done", [], []),
        ("fail fail", [0, 1], []),
        ("done", [], [0, 1]),
        ("done fail", [], [0, 1]),
        ("fail all", [], [0, 1]),
    ],
)
def test_equal_numbers_are_settled_only_if_they_all_get_the_same_mark(marks, failed, unmarked):
    batch = Batch([7, 7])
    calls = {
        "done": lambda: batch.done(7),
        "fail": lambda: batch.fail(7, Retry()),
        "all": lambda: batch.done_many(batch),
    }
    for mark in marks.split():
        calls[mark]()
    assert list(batch.failures) == failed
    assert batch.unmarked() == unmarked


def test_one_of_two_equal_numbers_is_never_acknowledged_for_the_other():
    handled = []

    def handle_only_the_last(batch):
        handled.append(batch.deliveries[-1].id)
        batch.done(batch[-1])

    run(Queue("q"), handle_only_the_last, 7, 7, model=int, allow_failures=False)
    assert len(set(handled)) == 2


def test_done_leaves_out_an_item_whose_block_was_cancelled():
    batch = Batch(items("ok", "ok"))
    with suppress(asyncio.CancelledError), batch.handling(batch[0]):
        raise asyncio.CancelledError
    batch.done_many(batch)
    assert batch.unmarked() == [0]


def test_an_item_whose_block_is_cancelled_is_delivered_again():
    started, handled = [], []

    async def handle(batch):
        with suppress(TimeoutError):
            async with asyncio.timeout(0.01):
                for item in batch:
                    with batch.handling(item):
                        started.append(item.id)
                        await asyncio.sleep(5 if len(started) == 1 else 0)
                        handled.append(item.id)

    run(Queue("q"), handle, *items("ok", "ok"))
    assert sorted(handled) == ["0", "1"]


def test_the_marks_of_a_run_that_middleware_repeated_do_not_count():
    runs, stored = count(), []

    def handle(batch: Batch[Item]):
        if next(runs) == 0:
            batch.done_many(batch)
            raise ValueError("deadlock")
        stored.append(batch[0].id)
        batch.done(batch[0])

    def retrying(delivery, call_next):
        with suppress(ValueError):
            return call_next()
        return call_next()

    registry = EventRegistry()
    registry.register("K", handle, source=Queue("q"))
    registry.use(retrying)
    harness = Harness(registry)
    harness.send("q", *items("ok", "ok"))
    harness.advance(DAY)
    assert stored == ["0", "1"]


def test_marks_count_for_nothing_if_the_handler_then_raises():
    stored = []

    def handle(batch):
        batch.done_many(batch)
        for item in batch:
            act(item)
        stored.extend(item.id for item in batch)

    assert dead(run(Queue("q"), handle, *items("ok", "fail", "ok"))) == ["1"]
    assert sorted(stored) == ["0", "2"]


@each_source
def test_an_array_that_is_only_ever_half_marked_ends_as_a_dead_letter(source):
    [letter] = run(source, lambda batch: batch.done(batch[0]), items("ok", "ok")).dead_letters("q")
    assert "or an element of its array, unmarked" in letter.reason


class AbortingDatabase:
    """Behaves as PostgreSQL does: after an error it refuses every statement, and its COMMIT silently rolls back."""

    def __init__(self):
        self.rows, self.is_aborted = [], False

    def insert(self, item):
        self.is_aborted = self.is_aborted or item.do == "bad"
        if self.is_aborted:
            raise ValueError("violates a constraint" if item.do == "bad" else "current transaction is aborted")
        self.rows.append(item.id)


def with_database(source, scope, handler):
    registry, committed = EventRegistry(), []

    def transaction():
        yield (database := AbortingDatabase())
        if not database.is_aborted:
            committed.extend(database.rows)

    registry.provide(AbortingDatabase, transaction, scope=scope)
    registry.register("K", handler, source=source)
    return registry, committed


def swallowing(delivery, call_next):
    with suppress(ValueError):
        call_next()


def insert_each(batch: Batch[Item], database: AbortingDatabase):
    for item in batch:
        try:
            database.insert(item)
        except ValueError as error:
            batch.fail(item, Reject(str(error)))
    batch.done_many(batch)


@each_source
@pytest.mark.parametrize("scope", ["message", "invocation"])
def test_a_failed_item_rolls_the_transaction_back_and_the_others_run_again_at_once(source, scope):
    registry, committed = with_database(source, scope, insert_each)
    harness = Harness(registry, allow_failures=True)
    harness.send("q", *items("ok", "bad", "ok", "ok", "bad", "ok"))
    assert committed == ["0", "2", "3", "5"]
    assert dead(harness) == ["1", "4"]
    assert {letter.reason for letter in harness.dead_letters("q")} == {"violates a constraint"}


def test_many_bad_items_in_a_transaction_cost_a_few_passes_and_not_one_for_each():
    seen = []

    def counting(batch: Batch[Item], database: AbortingDatabase):
        seen.append(len(batch))
        insert_each(batch, database)

    registry, committed = with_database(Queue("q", batch_size=2000, batch_window=1), "message", counting)
    Harness(registry, allow_failures=True).send("q", *items(*["ok", "bad"] * 1000))
    assert len(committed) == 1000
    assert sum(seen) < 6 * 2000


@each_source
def test_a_rollback_with_no_time_left_to_run_again_still_gets_through(source):
    def slow(batch: Batch[Item], database: AbortingDatabase):
        harness.spend(2 * len(batch))
        insert_each(batch, database)

    registry, committed = with_database(source, "message", slow)
    harness = Harness(registry, allow_failures=True)
    harness.send("q", *items(*["ok"] * 8, "bad", "ok"))
    harness.advance(timedelta(hours=1))
    assert sorted(committed) == list("012345679")
    assert dead(harness) == ["8"]


@each_source
def test_middleware_that_swallows_an_error_cannot_lose_the_rows_of_a_shared_transaction(source):
    def insert(item: Item, database: AbortingDatabase):
        database.insert(item)

    registry, committed = with_database(source, "invocation", insert)
    registry.use(swallowing)
    harness = Harness(registry, allow_failures=True)
    harness.send("q", *items("ok", "bad", "ok"))
    harness.advance(DAY)
    assert set(committed) == {"0", "2"}
    assert dead(harness) == []


def test_the_uncommitted_parts_of_an_aggregate_run_again_after_a_time_out():
    def insert(item: Item, database: AbortingDatabase):
        harness.spend(999 if item.do == "hang" else 0)
        database.insert(item)

    registry, committed = with_database(Stream("q", default_key="K"), "invocation", insert)
    harness = Harness(registry, allow_failures=True)
    harness.send("q", aggregate(*(item.model_dump_json().encode() for item in items("ok", "ok", "hang", "ok"))))
    harness.advance(DAY)
    assert committed == ["0", "1", "3"]
    assert dead(harness) == ["2"]


@each_source
def test_middleware_cannot_acknowledge_a_batch_by_swallowing_its_failed_commit(source):
    registry, committed, commits = EventRegistry(), [], count()

    def failing_once():
        yield (database := AbortingDatabase())
        if next(commits) == 0:
            raise ValueError("could not commit")
        committed.extend(database.rows)

    registry.provide(AbortingDatabase, failing_once, scope="message")
    registry.register("K", insert_each, source=source)
    registry.use(swallowing)
    harness = Harness(registry, allow_failures=True)
    harness.send("q", *items("ok", "ok", "ok"))
    harness.advance(DAY)
    assert sorted(committed) == ["0", "1", "2"]


@pytest.mark.parametrize("kind", ["FIFO", "stream"])
def test_middleware_that_retries_after_a_rollback_lets_no_later_message_run(kind):
    runs = []

    def insert(item: Item, database: AbortingDatabase):
        runs.append(item.id)
        if runs == ["0", "1"]:
            raise ValueError("deadlock")
        database.insert(item)

    def retrying(delivery, call_next):
        with suppress(ValueError):
            return call_next()
        return call_next()

    registry, committed = with_database(SOURCES[kind], "invocation", insert)
    registry.use(retrying)
    harness = Harness(registry, allow_failures=True)
    harness.send("q", *items("ok", "ok", "ok"))
    harness.advance(DAY)
    assert runs[:4] == ["0", "1", "1", "0"]
    assert committed[-3:] == ["0", "1", "2"]


@pytest.mark.parametrize("swallows", [False, True])
def test_a_handler_that_middleware_gave_up_on_cannot_roll_back_another_message_unnoticed(swallows):
    second_is_running, first_has_failed, runs = threading.Event(), threading.Event(), []

    def insert(item: Item, database: AbortingDatabase):
        runs.append(item.id)
        database.insert(item)
        if runs == ["0"]:
            second_is_running.wait(5)
            first_has_failed.set()
            raise ValueError("too late")
        if runs == ["0", "1"]:
            second_is_running.set()
            first_has_failed.wait(5)
            time.sleep(0.05)

    async def impatient(delivery, call_next):
        with suppress(TimeoutError) if swallows else nullcontext():
            await asyncio.wait_for(call_next(), 5 if runs else 0.1)

    registry, committed = with_database(Queue("q"), "invocation", insert)
    registry.use(impatient)
    harness = Harness(registry, allow_failures=True)
    harness.send("q", *items("ok", "ok", "ok"))
    harness.advance(DAY)
    assert {"1", "2"} <= set(committed)


def test_a_rolled_back_items_reason_shows_no_value_of_another_item():
    def conflicting(batch: Batch[Item], database: AbortingDatabase):
        if len(batch) == 2:
            batch.fail(batch[1], Reject(f"conflicts with {batch[0].do}"))

    harness = Harness(with_database(Queue("q"), "message", conflicting)[0], allow_failures=True)
    harness.send("q", *items("Alice", "Bob"))
    assert [letter.reason for letter in harness.dead_letters("q")] == ["conflicts with ***"]


@each_source
def test_marking_an_empty_list_acknowledges_nothing(source):
    calls = []

    def handle(batch):
        calls.append(len(batch))
        batch.done_many(item for item in batch if len(calls) > 1)

    harness = run(source, handle, *items("ok", "ok"))
    assert sum(calls) == 4
    assert dead(harness) == []


def test_done_needs_an_item():
    accepted = []
    with pytest.raises(TypeError, match=r"batch.done_many\(batch\)"):
        Batch(items("ok")).done(*accepted)


def test_done_takes_several_items():
    batch = Batch(items("ok", "ok", "ok"))
    batch.done(batch[0], batch[2])
    assert batch.unmarked() == [1]
