"""What the ledger promises when two things meet, such as a failure and a transaction, or a retry and a crash."""

import threading
from datetime import timedelta

from routed import Batch, Delivery, EventRegistry, Queue, Reject, Stream
from routed.outbox import DynamoOutbox, Transaction
from routed.testing import Harness
from tests.support.events import Item


def ids(items):
    return [item.id for item in items]


def provide_transaction(registry):
    """Give handlers a list as their shared transaction, and return the list of all that is committed."""
    committed = []

    def transaction():
        work = []
        yield work
        committed.extend(work)

    registry.provide(list, transaction, scope="invocation")
    return committed


def test_a_duplicate_does_not_run_while_another_lane_is_handling_its_key():
    registry, seen = EventRegistry(), []
    first_is_running, duplicate_has_ended = threading.Event(), threading.Event()

    @registry.use
    def overlapping(delivery, call_next):
        if delivery.attributes["role"] == "first":
            return call_next()
        assert first_is_running.wait(10)
        try:
            return call_next()
        finally:
            duplicate_has_ended.set()

    @registry.on(Queue("q", concurrency=2), "K", idempotent=lambda item: "one key")
    def handler(item: Item):
        seen.append(item.id)
        first_is_running.set()
        if item.id == "first":
            assert duplicate_has_ended.wait(10)

    harness = Harness(registry, allow_failures=True)
    harness.pause("q")
    for name in ("first", "duplicate"):
        harness.send("q", Item(id=name), attributes={"role": name})
    harness.resume("q")
    harness.advance(timedelta(hours=1))
    assert seen == ["first"]
    assert harness.dead_letters("q") == []


def test_a_key_is_free_at_once_if_what_its_handler_published_is_refused():
    registry = EventRegistry()
    out = registry.publishes(Queue("out"), "K", Item, when="success")

    @registry.on(Queue("q"), "K", idempotent=lambda item: "one key")
    def handler(item: Item):
        out.send(item)

    harness = Harness(registry, allow_failures=True)
    with harness.publishing_fails():
        harness.send("q", Item(id="first"))
    harness.send("q", Item(id="duplicate"))
    assert ids(harness.published("out")) == ["duplicate"]


def test_a_key_is_free_at_once_if_a_decorator_raises_after_its_handler():
    registry, seen = EventRegistry(), []

    @registry.wrap
    def flushing(handler):
        def wrapper(event, context):
            response = handler(event, context)
            if seen == ["first"]:
                raise ConnectionError
            return response

        return wrapper

    @registry.on(Queue("q"), "K", idempotent=lambda item: "one key")
    def handler(item: Item):
        seen.append(item.id)

    harness = Harness(registry, allow_failures=True)
    harness.send("q", Item(id="first"))
    harness.send("q", Item(id="duplicate"))
    assert seen == ["first", "duplicate"]


def test_a_retried_record_that_has_published_is_not_blamed_for_the_crash_of_the_next():
    registry, seen = EventRegistry(), []
    out = registry.publishes(Queue("out"), "K", Item, when="success")

    @registry.on(Queue("q"), "K")
    def handler(item: Item):
        seen.append(item.id)
        if seen == ["retried"]:
            raise ConnectionError
        if seen == ["retried", "retried", "crashing"]:
            harness.crash()
        out.send(item)

    harness = Harness(registry, allow_failures=True)
    harness.send("q", Item(id="retried"))
    harness.pause("q")
    harness.advance(timedelta(minutes=1))
    harness.send("q", Item(id="crashing"))
    harness.resume("q")
    assert seen == ["retried", "retried", "crashing"]
    assert ids(harness.published("out")) == ["retried"]
    harness.advance(timedelta(hours=1))
    assert not any("ended its process" in failure.reason for failure in harness.failures)
    assert set(ids(harness.published("out"))) == {"retried", "crashing"}


def test_a_rejection_waits_behind_an_earlier_record_whose_messages_are_refused():
    registry = EventRegistry()
    out = registry.publishes(Queue("out"), "K", Item, when="success")

    @registry.on(Queue("q", fifo=True), "K")
    def handler(item: Item):
        if item.id == "paid" and not harness.published("out"):
            raise Reject("it is not pending")
        out.send(item)

    harness = Harness(registry, allow_failures=True)
    with harness.publishing_fails():
        harness.send("q", Item(id="pending"), Item(id="paid"), group="g")
    assert harness.dead_letters("q") == []
    harness.advance(timedelta(minutes=5))
    assert ids(harness.published("out")) == ["pending", "paid"]


def test_a_rejection_waits_behind_the_earlier_records_that_it_has_rolled_back():
    registry = EventRegistry()
    committed = provide_transaction(registry)

    @registry.on(Queue("q", fifo=True), "K")
    def handler(item: Item, work: list):
        if item.do == "reject":
            raise Reject("no")
        work.append(item.id)

    harness = Harness(registry, allow_failures=True)
    harness.send("q", Item(id="first"), Item(id="second", do="reject"), group="g")
    assert (committed, harness.dead_letters("q")) == ([], [])
    harness.advance(timedelta(minutes=5))
    assert committed == ["first"]
    assert [letter.reason for letter in harness.dead_letters("q")] == ["no"]


def test_an_array_that_fails_leaves_its_unused_turns_to_the_next_record():
    """Each array needs 16 of the 30 seconds, so the second fits only if the first gives its turns back."""
    registry, seen = EventRegistry(), []

    @registry.on(Queue("q", rate="10/second"), "K")
    def handler(item: Item, delivery: Delivery):
        if item.do == "reject":
            raise Reject("no")
        seen.append(delivery.attempt)

    harness = Harness(registry, allow_failures=True)
    harness.send("q", [Item(id="bad", do="reject")] * 80, [Item(id="good")] * 80, key="K")
    assert seen == [1] * 80


def test_a_message_published_outside_a_transaction_does_not_overtake_one_inside_it():
    """The source keeps no order, but the outbox does. The third handler has all that is ready sent before it runs."""
    registry = EventRegistry()
    registry.outbox(DynamoOutbox())
    committed = provide_transaction(registry)
    out = registry.publishes(Queue("out", fifo=True), "K", Item)

    def inside(item: Item, work: list):
        work.append(item.id)
        out.send(item, group="g")

    def joining(item: Item, transaction: Transaction):
        out.send(item, group="g")

    registry.register("Inside", inside, source=Queue("q"))
    registry.register("Joining", joining, source=Queue("q"))
    registry.register("Outside", lambda item: out.send(item, group="g"), Item, source=Queue("q"))
    harness = Harness(registry)
    harness.pause("q")
    harness.send("q", Item(id="first"), key="Inside")
    harness.send("q", Item(id="second"), key="Outside")
    harness.send("q", Item(id="third"), key="Joining")
    harness.resume("q")
    assert committed == ["first"]
    assert ids(harness.published("out")) == ["first", "second", "third"]


def test_a_later_call_of_the_decorators_does_not_overtake_a_record_that_had_no_time():
    """After "slow", its lane has no time for "first" and a commit. But there would be time to start another call."""
    registry = EventRegistry()
    committed = provide_transaction(registry)
    source = Queue("q", fifo=True, concurrency=2)
    registry.wrap(lambda handler: lambda event, context: handler(event, context))
    # With an idempotent route, each call of the decorators gets only one record of a group.
    registry.register("Other", lambda item: None, Item, source=source, idempotent=True)

    @registry.on(source, "K")
    def handler(item: Item, work: list):
        harness.spend(14 if item.id == "slow" else 0)
        work.append(item.id)

    harness = Harness(registry)
    harness.pause("q")
    for name, group in [("slow", "a"), ("quick", "b"), ("first", "c"), ("second", "c")]:
        harness.send("q", Item(id=name), key="K", group=group)
    harness.resume("q")
    harness.advance(timedelta(minutes=5))
    assert committed[2:] == ["first", "second"]


def test_a_time_out_is_not_the_failure_of_a_shards_record_that_started_late():
    registry, seen = EventRegistry(), []

    @registry.on(Stream("s", max_attempts=1, retry_for=0), "K")
    def handler(item: Item):
        seen.append(item.id)
        harness.spend({("first",): 10, ("first", "second"): 25}.get(tuple(seen), 0))

    harness = Harness(registry, allow_failures=True)
    harness.send("s", Item(id="first"), Item(id="second"), group="g")
    harness.advance(timedelta(hours=1))
    assert harness.dead_letters("s") == []
    assert seen.count("second") == 2


def test_a_shards_batch_shrinks_with_each_shared_failure_until_the_bad_record_is_alone():
    registry, failed_sizes, handled = EventRegistry(), [], []

    @registry.on(Stream("s", max_attempts=1, retry_for=0), "K")
    def handler(items: Batch[Item]):
        if "0" in ids(items):
            failed_sizes.append(len(items))
            raise ConnectionError
        handled.extend(ids(items))

    harness = Harness(registry, allow_failures=True)
    harness.send("s", *(Item(id=str(number)) for number in range(100)), group="g")
    harness.advance(timedelta(minutes=1))
    assert failed_sizes == [100, 10, 1]
    assert len(handled) == 99
    assert len(harness.dead_letters("s")) == 1


def test_a_retried_record_of_a_group_is_not_blamed_when_the_next_one_crashes():
    registry, seen = EventRegistry(), []

    @registry.on(Queue("q", fifo=True, max_attempts=2, retry_for=0), "K")
    def handler(item: Item):
        seen.append(item.id)
        if seen == ["retried"]:
            raise ConnectionError
        if seen == ["retried", "retried", "crashing"]:
            harness.crash()

    harness = Harness(registry, allow_failures=True)
    harness.send("q", Item(id="retried"), group="g")
    harness.send("q", Item(id="crashing"), group="g")
    harness.advance(timedelta(hours=1))
    assert "retried" not in [letter.payload["id"] for letter in harness.dead_letters("q")]
    assert seen.count("retried") == 3
