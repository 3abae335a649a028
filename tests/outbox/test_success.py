"""`when="success"`, and the choice of `when`."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from unittest.mock import patch

import pytest
from botocore.exceptions import ClientError

from routed import (
    Batch,
    Change,
    Event,
    EventRegistry,
    HttpError,
    Invoke,
    Post,
    PublishError,
    Queue,
    RegistryError,
    Schedule,
    Stream,
    Topic,
)
from routed.testing import Harness
from routed.testing.services import FakeAws
from tests.support.events import Item
from tests.support.handlers import act

QUEUE, FIFO, STREAM = Queue("q"), Queue("q", fifo=True), Stream("q")
polled = pytest.mark.parametrize("source", [QUEUE, FIFO, STREAM, Queue("q", concurrency=4)], ids=repr)
SENDS = ("send_message_batch", "publish_batch", "put_records", "put_record", "put_events")


class Work:
    pass


def items(*outcomes):
    return [Item(id=str(number), do=do) for number, do in enumerate(outcomes)]


def ids(harness, destination="out"):
    return [item.id for item in harness.published(destination)]


def announcing(destination=None):
    registry = EventRegistry()
    return registry, registry.publishes(destination or Topic("out"), "K", Item, when="success")


@pytest.fixture
def calls():
    """The calls that publish. A test can put a function in `calls.refuse`, which may raise in place of one."""

    class Calls(list):
        refuse = staticmethod(lambda params: None)

    made, real = Calls(), FakeAws.call

    def spy(self, service, operation, params, region, seconds):
        if operation in SENDS and "-dead" not in str(params.get("QueueUrl")):
            made.append(operation)
            made.refuse(params)
        return real(self, service, operation, params, region, seconds)

    with patch.object(FakeAws, "call", spy):
        yield made


@polled
@pytest.mark.parametrize("destination", [Queue("out"), Topic("out"), Stream("out"), Event("out", "K")], ids=repr)
def test_a_batchs_messages_leave_in_one_call(source, destination, calls):
    registry, out = announcing(destination)
    registry.register("K", lambda item: out.send(item), Item, source=source)
    harness = Harness(registry)
    harness.send("q", *items(*["ok"] * 10))
    assert sorted(ids(harness, destination)) == [str(number) for number in range(10)]
    assert len(calls) == 1


@polled
def test_nothing_is_sent_for_a_handler_that_fails(source):
    registry, out = announcing()
    registry.register("K", lambda item: out.send(item) or act(item), Item, source=source)
    harness = Harness(registry, allow_failures=True)
    harness.send("q", *items("ok", "fail", "reject", "ok"))
    harness.advance(timedelta(hours=2))
    assert sorted(ids(harness)) == ["0", "3"]


@polled
@pytest.mark.parametrize("scope", ["message", "invocation"])
def test_nothing_is_sent_before_the_commit_or_if_it_fails(source, scope):
    registry, out = announcing()
    committed = []

    def transaction():
        yield (work := [])
        assert not set(work) & set(ids(harness))
        if "1" in work:
            raise ConnectionError
        committed.extend(work)

    def handle(item: Item, work: Work):
        work.append(item.id)
        out.send(item)

    registry.provide(Work, transaction, scope=scope)
    registry.register("K", handle, source=source)
    harness = Harness(registry, allow_failures=True)
    harness.send("q", *items("ok", "ok", "ok"))
    harness.advance(timedelta(hours=2))
    assert sorted(ids(harness)) == sorted(committed) == ["0", "2"]
    assert [letter.reason[-16:] for letter in harness.dead_letters("q")] == ["ConnectionError:"]


@polled
@pytest.mark.parametrize("idempotent", [False, True])
def test_if_publishing_fails_the_handler_runs_again(source, idempotent):
    registry, out = announcing()
    registry.register("K", lambda item: out.send(item), Item, source=source, idempotent=idempotent)
    harness = Harness(registry, allow_failures=True)
    with harness.publishing_fails("out"):
        harness.send("q", *items("ok", "ok", "ok"))
        harness.advance(timedelta(minutes=20))
    assert 'topic "out" did not accept what the handler published: ServiceUnavailable.' in harness.failures[0].reason
    harness.advance(timedelta(minutes=20))
    assert sorted(ids(harness)) == ["0", "1", "2"]
    assert harness.dead_letters("q") == []


def test_an_idempotent_route_is_done_once_its_messages_have_left():
    registry, out = announcing()
    registry.register("K", lambda item: out.send(item), Item, source=QUEUE, idempotent=lambda item: item.id)
    harness = Harness(registry)
    harness.send("q", Item(id="1"), Item(id="1"))
    harness.send("q", Item(id="1"))
    assert ids(harness) == ["1"]


def test_a_direct_call_fails_if_its_messages_do_not_leave():
    registry, out = announcing()

    @registry.on(Post("/items", public=True))
    @registry.on(Invoke(), "K")
    def handle(item: Item) -> Item:
        out.send(item)
        if item.do == "reject":
            raise HttpError(409)
        return item

    registry.register("Tick", lambda: out.send(Item(id="tick")), source=Schedule("rate(1 day)"))
    harness = Harness(registry, allow_failures=True)
    with harness.publishing_fails():
        assert harness.http.post("/items", json={"id": "1"}).status_code == 500
        assert "did not accept" in harness.send("invoke", Item(id="2"))["errorMessage"]
        harness.fire("Tick")
    assert harness.http.post("/items", json={"id": "3", "do": "reject"}).status_code == 409
    assert harness.http.post("/items", json={"id": "4"}).status_code == 200
    harness.advance(timedelta(minutes=2))
    assert ids(harness) == ["4", "tick"]


@polled
def test_what_a_failed_item_of_a_batch_published_is_not_sent(source):
    registry, out = announcing()

    @registry.on(source, "K")
    def handle(batch: Batch[Item]):
        for item in batch:
            with batch.handling(item):
                out.send(item)
                act(item)

    harness = Harness(registry, allow_failures=True)
    harness.send("q", *items("ok", "reject", "ok"))
    assert sorted(ids(harness)) == ["0", "2"]


def test_an_arrays_handled_elements_are_announced_although_a_later_one_is_rejected():
    registry, out = announcing()
    registry.register("K", lambda item: out.send(item) or act(item), Item, source=QUEUE)
    harness = Harness(registry, allow_failures=True)
    harness.send("q", items("ok", "reject", "ok"), key="K")
    assert ids(harness) == ["0"]


def test_middleware_can_publish_and_cannot_rescue_a_failed_handlers_messages():
    registry, out = announcing()

    @registry.use
    def auditing(delivery, call_next):
        out.send(Item(id="before"))
        with suppress(RuntimeError):
            call_next()

    registry.register("K", lambda item: out.send(item) or act(item), Item, source=QUEUE)
    harness = Harness(registry)
    harness.send("q", *items("ok", "fail"))
    assert ids(harness) == ["before", "0", "before"]


@pytest.mark.parametrize("when", ["now", "success"])
@pytest.mark.parametrize("source", [QUEUE, Queue("q", concurrency=3), Change("q")], ids=repr)
def test_async_handlers_await_asend(source, when):
    registry = EventRegistry()
    out = registry.publishes(Topic("out"), "K", Item, when=when)

    @registry.on(source)
    async def handle(item: Item):
        await asyncio.gather(out.asend(item), out.asend_many([Item(id=item.id + "+")], attributes={"a": 1}))

    harness = Harness(registry)
    harness.send("q", *items("ok", "ok"))
    assert sorted(ids(harness)) == ["0", "0+", "1", "1+"]


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_thread_without_the_context_can_publish_only_if_one_handler_runs(concurrency):
    registry, out = announcing()
    with ThreadPoolExecutor(1) as pool:
        source = Queue("q", concurrency=concurrency)
        registry.register("K", lambda item: pool.submit(out.send, item), Item, source=source)
        harness = Harness(registry, allow_failures=True)
        harness.send("q", Item(id="1"))
    assert ids(harness) == (["1"] if concurrency == 1 else [])
    assert all("copy_context" in failure.reason for failure in harness.failures)


def test_a_decorator_is_told_to_send_now():
    registry, out = announcing()
    registry.wrap(lambda handler: lambda event, context: out.send(Item(id="1")))
    registry.register("K", lambda item: None, Item, source=QUEUE)
    with pytest.raises(PublishError, match='declare one with when="now"'):
        Harness(registry).send("q", Item(id="1"))


@pytest.mark.parametrize("destination", [Queue("out", fifo=True), Stream("out")], ids=repr)
def test_each_call_has_one_message_of_each_group(destination, calls):
    registry, out = announcing(destination)
    registry.register("K", lambda item: out.send(item, group=str(int(item.id) % 5)), Item, source=STREAM)
    harness = Harness(registry)
    harness.send("q", *items(*["ok"] * 20))
    assert ids(harness) == [str(number) for number in range(20)]
    assert len(calls) == 4


def test_a_message_that_is_refused_fails_alone_and_holds_back_its_group(calls):
    def refuse(params):
        if '"reject"' in str(params):
            raise ClientError({"Error": {"Code": "InvalidParameterValue"}}, "SendMessageBatch")

    calls.refuse = refuse
    registry, out = announcing(Queue("out", fifo=True))
    registry.register(
        "K", lambda item: out.send(item, group=str(int(item.id) % 2)), Item, source=Queue("q", max_attempts=1)
    )
    harness = Harness(registry, allow_failures=True)
    harness.send("q", *items("reject", "ok", "ok", "ok"))
    assert ids(harness) == ["1", "3"]
    harness.advance(timedelta(minutes=5))
    assert ids(harness) == ["1", "3", "2"]
    assert [letter.payload["id"] for letter in harness.dead_letters("q")] == ["0"]


@pytest.mark.parametrize(
    ("payload", "options", "said"),
    [
        (Item(id="x" * 1_100_000), {}, "the limit is 1,048,576"),
        (Item(id="1"), {"group": "a b"}, "a group has up to 128"),
        (Item(id="1"), {"name": "n"}, "Timers need an outbox"),
    ],
)
def test_a_message_that_could_never_leave_raises_in_the_handler(payload, options, said):
    registry, out = announcing(Queue("out", fifo=True))

    @registry.on(QUEUE, "K")
    def handle(item: Item):
        with pytest.raises(PublishError, match=said):
            out.send(payload, **options)

    harness = Harness(registry)
    harness.send("q", Item(id="1"))
    assert ids(harness) == []


def test_a_slow_batch_sends_as_it_goes():
    registry, out = announcing()
    seen = []

    @registry.on(QUEUE, "K")
    def handle(item: Item):
        seen.append(len(ids(harness)))
        out.send(item)
        harness.spend(0.6)

    harness = Harness(registry)
    harness.send("q", *items(*["ok"] * 5))
    assert seen == [0, 0, 2, 2, 4]


def test_with_a_transaction_and_no_outbox_each_publisher_must_say_when():
    def transaction():
        yield Work()

    def handle(item: Item, work: Work): ...

    registry = EventRegistry()
    registry.provide(Work, transaction, scope="message")
    registry.register("K", handle, source=QUEUE)
    registry.publishes(Topic("said"), "K", Item, when="now")
    Harness(registry)
    registry.publishes(Topic("out"), "K", Item)
    with pytest.raises(RegistryError, match=r'(?s)handle takes Work.*topic "out".*outbox.*when="success".*when="now"'):
        Harness(registry)


@pytest.mark.parametrize(("when", "said"), [("commit", "needs an outbox"), ("later", 'must be one of "now"')])
def test_a_moment_that_cannot_work_is_refused(when, said):
    registry = EventRegistry()
    with pytest.raises(RegistryError, match=said):
        registry.publishes(Topic("out"), "K", Item, when=when)
        Harness(registry)


def test_a_function_that_sends_at_once_imports_none_of_this():
    code = """if True:
        import sys
        from routed import Dispatcher, EventRegistry, Queue
        registry = EventRegistry()
        registry.publishes(Queue("out"), "K", dict)
        registry.register("K", lambda body: None, source=Queue("q"))
        Dispatcher(registry)
        print([name for name in sys.modules if name.startswith(("routed.outbox", "routed.runtime.settle.sends"))])
    """
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
