"""Async handlers, middleware, concurrency and tracing."""

import asyncio
import logging
import threading
from contextlib import contextmanager

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from routed import Event, EventRegistry, Queue, RegistryError, Reject, Retry, Stream, Topic
from routed.runtime.tracing import trace_delivery
from routed.testing import Harness
from tests.support.events import Context, Item, batch, message, reported, wired
from tests.support.handlers import obedient


def test_async_handlers_share_one_loop_that_outlives_the_invocation_even_inside_another():
    registry, loops = EventRegistry(), []

    @registry.on(Queue("q"), "K")
    async def handle(item: Item):
        await asyncio.sleep(0)
        loops.append(asyncio.get_running_loop())

    async def from_a_loop():
        dispatch(batch(message("2")), Context())

    dispatch, _ = wired(registry)
    dispatch(batch(message("1")), Context())
    asyncio.run(from_a_loop())
    assert loops[0] is loops[1]
    assert loops[0].is_running()


def test_a_cancelled_handler_and_one_that_returns_a_generator_have_failed():
    async def cancelled(item):
        raise asyncio.CancelledError

    registry = EventRegistry()
    registry.register("K", cancelled, Item, source=Queue("q"))
    registry.register("L", lambda item: (each for each in "x"), Item, source=Queue("q"))
    assert reported(wired(registry)[0](batch(message("1"), message("2", key="L")), Context())) == ["1", "2"]


@pytest.mark.parametrize("is_async", [False, True])
def test_sync_and_async_middleware_nest_around_the_whole_handler(is_async):
    registry, steps = EventRegistry(), []

    def plain(delivery, call_next):
        steps.append("sync")
        try:
            return call_next()
        finally:
            steps.append("/sync")

    async def awaiting(delivery, call_next):
        steps.append("async")
        try:
            return await call_next()
        finally:
            steps.append("/async")

    def handle(item):
        steps.append("handler")
        raise RuntimeError

    async def handle_later(item):
        await asyncio.sleep(0.001)
        handle(item)

    registry.use(awaiting)
    registry.register("K", handle_later if is_async else handle, source=Queue("q"))
    registry.use(plain)
    registry.use(awaiting)
    assert reported(wired(registry)[0](batch(message("1")), Context())) == ["1"]
    assert steps == ["async", "sync", "async", "handler", "/async", "/sync", "/async"]


def test_a_verdict_counts_when_it_is_returned_or_raised_in_a_task_group():
    async def rejects():
        raise Reject("in a task")

    async def grouped(item):
        async with asyncio.TaskGroup() as group:
            group.create_task(rejects())

    registry = EventRegistry()
    for key, handler in {"A": lambda item: Reject("returned"), "B": grouped, "C": lambda item: Retry(600)}.items():
        registry.register(key, handler, Item, source=Queue("q"))
    dispatch, aws = wired(registry)
    assert reported(dispatch(batch(*(message(key, key=key) for key in "ABC")), Context())) == ["C"]
    assert (aws.reasons(), aws.delays()) == (["returned", "in a task"], {"C": 600})


def test_middleware_that_would_never_run_the_handler_is_refused_or_fails():
    registry, _ = obedient(Queue("q"))
    with pytest.raises(RegistryError, match="is a generator"):
        registry.use(contextmanager(lambda delivery, call_next: (yield call_next())))
    registry.use(lambda delivery, call_next: call_next)
    assert reported(wired(registry)[0](batch(message("1")), Context())) == ["1"]


def test_middleware_that_forgets_to_await_fails_the_message():
    registry, seen = obedient(Queue("q"))

    @registry.use
    async def forgetful(delivery, call_next):
        call_next()

    assert (reported(wired(registry)[0](batch(message("1")), Context())), seen) == (["1"], [])


@pytest.mark.parametrize("is_async", [False, True])
def test_concurrent_messages_run_together_each_with_its_own_log_context(is_async, caplog):
    registry, threads, tasks = EventRegistry(), threading.Barrier(10), asyncio.Barrier(10)

    def handle(item: Item):
        threads.wait(10)
        logging.getLogger("user").warning(item.id)

    async def handle_later(item: Item):
        await asyncio.wait_for(tasks.wait(), 10)
        logging.getLogger("user").warning(item.id)

    registry.register("K", handle_later if is_async else handle, source=Queue("q", concurrency=10))
    assert reported(wired(registry)[0](batch(*(message(str(n)) for n in range(10))), Context())) == []
    assert sorted((each.message, each.message_id) for each in caplog.records) == [(str(n), str(n)) for n in range(10)]


@pytest.mark.parametrize("between", [Queue("next"), Topic("next"), Stream("next"), Event("shop", "K")], ids=repr)
def test_a_trace_goes_on_from_producer_to_consumer(between, monkeypatch):
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(trace, "get_tracer", provider.get_tracer)
    producer, (consumer, _) = EventRegistry(), obedient(between)
    publisher = producer.publishes(between, "K", Item)
    producer.register("K", lambda item: publisher.send(item), Item, source=Queue("q"))
    for registry in (producer, consumer):
        registry.use(trace_delivery)

    Harness(producer, consumer, allow_failures=True).send("q", Item(id="1", do="reject"))

    first, second = spans.get_finished_spans()
    assert (first.name, second.parent.span_id) == ("process q", first.context.span_id)
    assert (second.status.is_ok, second.attributes["error.type"], second.events) == (False, "Reject", ())
