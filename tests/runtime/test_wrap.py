"""No decorator around the function can lose a message, or dead-letter one for another's fault."""

import json
import threading
from base64 import b64decode
from contextlib import suppress
from datetime import timedelta
from itertools import count

import pytest

from routed import DispatchError, EventRegistry, Get, Invoke, Queue, Retry, Schedule, Stream
from routed.testing import Harness
from tests.support.events import Context, Item, batch, message, record, reported, wired
from tests.support.handlers import act, obedient

SOURCES = {"standard": Queue("q"), "FIFO": Queue("q", fifo=True), "stream": Stream("q")}
each_source = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
DAY = timedelta(days=1)


def wrapped_in(*decorators, source=SOURCES["standard"]):
    registry, _ = obedient(source)
    for each in decorators:
        registry.wrap(each)
    return wired(registry)[0]


def swallowing(handler):
    def wrapper(event, context):
        with suppress(Exception):
            handler(event, context)["batchItemFailures"].clear()

    return wrapper


def in_a_thread(handler):
    def wrapper(event, context):
        thread = threading.Thread(target=handler, args=(event, context))
        thread.start()
        thread.join()

    return wrapper


@pytest.mark.parametrize("decorator", [swallowing, in_a_thread])
def test_a_decorator_cannot_drop_the_report(decorator):
    event = batch(message("1"), message("2", {"id": "2", "do": "fail"}))
    assert reported(wrapped_in(decorator)(event, Context())) == ["2"]


def test_a_decorator_cannot_swallow_an_error():
    with pytest.raises(Retry):
        wrapped_in(swallowing, source=Invoke())({"event_type": "K", "id": "1", "do": "retry"}, Context())


def test_the_first_decorator_is_the_outermost_and_may_answer_what_is_no_message():
    def named(name):
        return lambda handler: lambda event, context: name if event.get("warm") else handler(event, context)

    assert wrapped_in(named("outer"), named("inner"))({"warm": True}, Context()) == "outer"


def test_a_dead_letter_is_stored_once_and_as_it_came_whatever_a_decorator_does():
    def unwrapping_and_failing(handler):
        def wrapper(event, context):
            for each in event["Records"]:
                each["body"] = json.dumps(json.loads(each["body"])["inner"])
            handler(event, context)
            raise ConnectionError

        return wrapper

    registry, _ = obedient(Queue("q"))
    registry.wrap(unwrapping_and_failing)
    harness = Harness(registry, allow_failures=True)
    harness.send("q", sent := {"inner": {"id": "1", "do": "reject"}, "tenant": "t"})
    harness.advance(DAY)
    assert [letter.payload for letter in harness.dead_letters("q")] == [sent]


def run_ten(source, decorator, handle, **does):
    """Send ten messages through a decorator, and return the dead letters' reasons by id."""
    registry = EventRegistry()
    registry.register("K", lambda item: handle(harness, item), Item, source=source)
    registry.wrap(decorator)
    harness = Harness(registry, allow_failures=True)
    harness.send("q", *(Item(id=str(n), do=does.get(f"number_{n}", "ok")) for n in range(10)))
    harness.advance(DAY)
    return {letter.payload["id"]: letter.reason for letter in harness.dead_letters("q")}


def holds(raw, text):
    body = raw["body"] if "body" in raw else b64decode(raw["kinesis"]["data"]).decode()
    return text in body


@each_source
def test_nothing_is_acknowledged_before_a_decorator_has_flushed(source):
    flushed, buffer = [], []

    def flushing(handler):
        def wrapper(event, context):
            buffer.clear()
            response = handler(event, context)
            flushed.extend(buffer)
            return response

        return wrapper

    def handle(harness, item):
        harness.spend(999 if item.do == "hang" else 0)
        buffer.append(item.id)

    reasons = run_ten(source, flushing, handle, number_5="hang")
    assert "".join(sorted(flushed)) == "012346789"
    assert list(reasons) == ["5"]


@each_source
def test_records_run_in_their_delivered_order_whatever_order_a_decorator_gives_them(source):
    done = []

    def reversing(handler):
        return lambda event, context: handler({"Records": event["Records"][::-1]}, context)

    def handle(harness, item):
        act(item)
        done.append(item.id)

    assert list(run_ten(source, reversing, handle, number_5="fail")) == ["5"]
    assert "".join(done) == "012346789"


@each_source
def test_a_decorator_that_passes_on_one_record_at_a_time_from_the_end_cannot_break_order(source):
    done = []

    def one_at_a_time(handler):
        return lambda event, context: [handler({"Records": [raw]}, context) for raw in event["Records"][::-1]]

    assert run_ten(source, one_at_a_time, lambda harness, item: done.append(item.id)) == {}
    assert "".join(done) == ("9876543210" if source == SOURCES["standard"] else "0123456789")


@each_source
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_decorator_that_raises_on_one_record_dead_letters_only_that_one(source, when):
    done = set()

    def checking(handler):
        def wrapper(event, context):
            if when == "after":
                handler(event, context)
            for raw in event["Records"]:
                if holds(raw, "alice@example.com"):
                    raise ValueError("cannot decrypt alice@example.com")
            return handler(event, context)

        return wrapper

    reasons = run_ten(source, checking, lambda harness, item: done.add(item.id), number_4="alice@example.com")
    assert reasons == {"4": "its attempts ran out; the last: ValueError: cannot decrypt ***"}
    assert done >= set("012356789")


@each_source
@pytest.mark.parametrize("fault", [Harness.crash, lambda harness: harness.spend(999)], ids=["crash", "hang"])
def test_a_decorator_that_crashes_or_hangs_on_one_record_dead_letters_only_that_one(source, fault):
    registry, done = obedient(source)

    @registry.wrap
    def faulty(handler):
        def wrapper(event, context):
            if any(holds(raw, "poison") for raw in event["Records"]):
                fault(harness)
            return handler(event, context)

        return wrapper

    harness = Harness(registry, allow_failures=True)
    harness.send("q", *(Item(id=str(n), do="poison" if n == 2 else "ok") for n in range(5)))
    harness.advance(DAY)
    [letter] = harness.dead_letters("q")
    assert letter.payload["id"] == "2"
    assert letter.reason.startswith(("it ended its process", "it timed out"))
    assert set(done) == set("0134")


@each_source
def test_a_record_that_a_decorator_keeps_back_is_dead_lettered_with_that_reason(source):
    done = []

    def filtering(handler):
        return lambda event, context: handler(batch(*(r for r in event["Records"] if not holds(r, "skip"))), context)

    reasons = run_ten(source, filtering, lambda harness, item: done.append(item.id), number_3="skip")
    assert list(reasons) == ["3"]
    assert reasons["3"].endswith("did not pass the message to the handler")
    assert "".join(done) == "012456789"


@each_source
def test_a_decorator_that_discards_the_work_and_calls_again_gets_the_work_again(source):
    buffer, flushed = [], []

    def retrying(handler):
        def wrapper(event, context):
            handler(event, context)
            buffer.clear()
            handler(event, context)
            flushed.extend(buffer)

        return wrapper

    assert run_ten(source, retrying, lambda harness, item: buffer.append(item.id)) == {}
    assert "".join(flushed) == "0123456789"


def test_a_decorator_that_skips_the_handler_acknowledges_nothing():
    dispatch = wrapped_in(lambda handler: lambda event, context: {"batchItemFailures": []})
    assert reported(dispatch(batch(message("1"), message("2")), Context())) == ["1", "2"]
    dispatch = wrapped_in(lambda handler: lambda event, context: None, source=Stream("s"))
    assert reported(dispatch(batch(record(1), record(2)), Context())) == ["1"]


def test_a_decorator_cannot_add_a_record(caplog):
    dispatch = wrapped_in(lambda handler: lambda event, context: handler(batch(message("1"), message("x")), context))
    assert reported(dispatch(batch(message("1")), Context())) == ["1"]
    assert "added a record to the event" in caplog.text


def test_a_decorator_cannot_answer_a_call_in_the_handlers_place():
    dispatch = wrapped_in(lambda handler: lambda event, context: "done", source=Invoke())
    with pytest.raises(DispatchError, match="without the handler having run"):
        dispatch({"event_type": "K", "id": "1"}, Context())


def always_raising(handler):
    def wrapper(event, context):
        raise ConnectionError

    return wrapper


def test_the_harness_allows_a_decorators_failure_on_a_schedule_and_on_http():
    registry = EventRegistry()
    registry.register("Tick", lambda: None, source=Schedule("at(2100-01-01T00:00:00)"))
    registry.register(None, lambda: None, source=Get("/", public=True))
    registry.wrap(always_raising)
    harness = Harness(registry, allow_failures=True)
    harness.fire("Tick")
    harness.advance(timedelta(minutes=5))
    assert len(harness.dead_letters("Tick")) == 1
    assert harness.http.get("/").status_code == 500
    with pytest.raises(ConnectionError):
        Harness(registry).fire("Tick")


def test_a_dead_letter_keeps_an_attribute_that_a_decorator_changed_in_place():
    def rekeying(handler):
        def wrapper(event, context):
            event["Records"][0]["messageAttributes"]["event_type"]["stringValue"] = "K"
            return handler(event, context)

        return wrapper

    registry, seen = obedient(Queue("q"))
    registry.wrap(rekeying)
    dispatch, aws = wired(registry)
    dispatch(batch(message("1", {"id": "1", "do": "reject"}, key="Old")), Context())
    assert seen == ["1"]
    assert aws.dead_letters()[0]["MessageAttributes"]["event_type"]["StringValue"] == "Old"


@pytest.mark.parametrize("source", [*SOURCES.values(), Invoke()], ids=[*SOURCES, "invoke"])
@pytest.mark.parametrize("fault", ["the flush fails", "it calls again"])
def test_an_idempotency_key_counts_only_once_the_decorators_have_returned(source, fault):
    buffer, flushed, calls = [], [], count()

    def flushing(handler):
        def wrapper(event, context):
            handler(event, context)
            if next(calls) == 0:
                buffer.clear()
                if fault == "the flush fails":
                    raise ConnectionError
                handler(event, context)
            flushed.extend(buffer)
            buffer.clear()

        return wrapper

    registry = EventRegistry()
    registry.register("K", lambda item: buffer.append(item.id), Item, source=source, idempotent=lambda item: item.id)
    registry.wrap(flushing)
    harness = Harness(registry, allow_failures=True)
    for _ in range(3):
        with suppress(ConnectionError):  # A direct call raises it to its caller.
            harness.send(source, Item(id="1"))
        harness.advance(timedelta(hours=1))
    assert flushed == ["1"]


def test_a_decorator_that_leaves_the_handler_running_acknowledges_nothing(caplog):
    has_started, may_end, threads, seen = threading.Event(), threading.Event(), [], []

    def impatient(handler):
        def wrapper(event, context):
            threads.append(threading.Thread(target=handler, args=(event, context)))
            threads[0].start()
            has_started.wait(5)

        return wrapper

    def slow(item: Item):
        seen.append(item.id)
        has_started.set()
        may_end.wait(5)

    registry = EventRegistry()
    registry.register("K", slow, source=Queue("q"))
    registry.wrap(impatient)
    assert reported(wired(registry)[0](batch(message("1"), message("2")), Context())) == ["1", "2"]
    may_end.set()
    threads[0].join()
    assert seen == ["1"]
    assert "returned while the handler was still running" in caplog.text


@each_source
@pytest.mark.parametrize("calls", [1, 2])
def test_a_duplicate_inside_one_call_of_the_decorators_is_skipped_without_failing(source, calls):
    registry, seen = obedient(source, idempotent=lambda item: item.id)
    registry.wrap(lambda handler: lambda event, context: [handler(event, context) for _ in range(calls)])
    harness = Harness(registry)
    harness.send("q", Item(id="a"), Item(id="a"), Item(id="b"))
    harness.advance(DAY)
    assert sorted(seen) == sorted(["a", "b"] * calls)
    assert harness.failures == []
