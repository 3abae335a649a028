"""A flow is the same on every delivery of a message, and in all that follows from it."""

import json
import logging
from datetime import timedelta
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from routed import (
    Batch,
    Delivery,
    Event,
    EventRegistry,
    Get,
    HttpError,
    Invoke,
    Post,
    Queue,
    Reject,
    Schedule,
    Stream,
    Topic,
)
from routed.outbox import DynamoOutbox
from routed.runtime.record import flow_in
from routed.runtime.tracing import trace_delivery
from routed.testing import Harness
from tests.support.events import Context, Item, batch, message, wired
from tests.support.handlers import act, obedient

FLOW, OTHER = "4bf92f3577b34da6a3ce929d0e0e4736", "0af7651916cd43dd8448eb211c80319c"
each_source = pytest.mark.parametrize(
    "source", [Queue("q"), Queue("q", fifo=True), Topic("q"), Stream("q"), Event("shop", "K")], ids=repr
)


def parent(flow):
    return {"traceparent": f"00-{flow}-00f067aa0ba902b7-01"}


def noting(registry, source, key="K"):
    flows = []

    @registry.on(source, key)
    def handle(item: Item, delivery: Delivery):
        flows.append(delivery.flow)
        act(item)

    return flows


@each_source
def test_a_flow_outlasts_retries_and_redrives_and_is_on_every_failure_line(source, caplog):
    caplog.set_level(logging.INFO)
    registry = EventRegistry()
    flows = noting(registry, source)
    harness = Harness(registry, allow_failures=True)
    harness.send(source, Item(id="1", do="fail"))
    for _ in range(2):
        harness.advance(timedelta(hours=2))
        [letter] = harness.dead_letters(source)
        harness.redrive(source)

    assert len(flows) > 6
    assert set(flows) == {letter.flow} == {line.flow for line in caplog.records if line.name == "routed"}
    harness.send(source, Item(id="2"), group="other" if source.ordered else None)
    assert flows[-1] != letter.flow


def test_each_tick_has_its_own_flow_which_its_dead_letter_names():
    registry, flows = EventRegistry(), {}

    def fail(delivery: Delivery):
        flows.setdefault(delivery.key, set()).add(delivery.flow)
        raise KeyError

    for key in ("A", "B"):
        registry.register(key, fail, source=Schedule("cron(0 2 * * ? *)"))
    harness = Harness(registry, allow_failures=True)
    harness.advance(timedelta(hours=3))
    harness.redrive("schedules")

    assert {letter.key: {letter.flow} for letter in harness.dead_letters("schedules")} == flows
    assert flows["A"] != flows["B"]


@pytest.mark.parametrize(("when", "delay"), [("now", None), ("success", None), ("commit", None), ("commit", 200_000)])
@pytest.mark.parametrize("rest_apis", [None, ["api"]])
def test_a_flow_goes_from_a_request_to_what_it_publishes(when, delay, rest_apis):
    registry = EventRegistry()
    if when == "commit":
        registry.outbox(DynamoOutbox())
    out, flows = registry.publishes(Topic("t"), "K", Item, when=when), noting(registry, Topic("t"))
    registry.register(None, lambda: out.send(Item(id="1"), delay=delay), source=Post("/x", public=True))
    harness = Harness(registry, rest_apis=rest_apis, sweep_every=timedelta(days=1))

    headers = [parent(FLOW), {"traceparent": "00-junk"}, {}]
    answered = [harness.http.post("/x", headers=sent).headers["x-flow-id"] for sent in headers]
    harness.advance(timedelta(days=4))

    assert sorted(flows) == sorted(answered)
    assert (answered[0], len(set(answered))) == (FLOW, 3)


@pytest.mark.parametrize("error", [HttpError(404), KeyError()])
def test_an_error_response_names_its_flow(error):
    def fail():
        raise error

    registry = EventRegistry()
    registry.register(None, fail, source=Get("/x", public=True))
    assert Harness(registry, allow_failures=True).http.get("/x", headers=parent(FLOW)).headers["x-flow-id"] == FLOW


def test_a_caller_can_give_its_flow_in_the_client_context():
    registry, context = EventRegistry(), Context()
    flows = noting(registry, Invoke(), None)
    context.client_context = SimpleNamespace(custom=parent(FLOW))
    wired(registry)[0]({"id": "1"}, context)
    assert flows == [FLOW]


@pytest.mark.parametrize(
    ("attribute_count", "size", "has_room"),
    [(6, 1, True), (7, 1, False), (9, 1, False), (0, 256 * 1024 - 60, False), (0, 300_000, True)],
)
def test_a_flow_never_takes_the_room_of_a_message_or_of_its_reason(attribute_count, size, has_room):
    registry = EventRegistry()
    out = registry.publishes(Queue("next"), "K", Item)
    attributes = {f"a{n}": "x" for n in range(attribute_count)}
    registry.register("K", lambda body: out.send(Item(id="x" * size), attributes=attributes), source=Queue("q"))
    flows = noting(registry, Queue("next"))
    Harness(registry).send("q", {}, attributes=parent(FLOW))
    assert (flows == [FLOW]) is has_room


def test_a_streams_body_is_not_changed_without_the_middleware():
    registry = EventRegistry()
    out, bodies = registry.publishes(Stream("s"), "K", dict), []
    registry.register("K", lambda body: out.send({"a": 1}), source=Queue("q"))
    registry.register("K", bodies.append, bytes, source=Stream("s"))
    Harness(registry).send("q", {}, attributes=parent(FLOW))
    assert json.loads(bodies[0]) == {"a": 1, "event_type": "K"}


def in_two_flows(*to_do):
    return batch(
        *(
            message(flow, {"id": flow, "do": do}, attributes=parent(flow))
            for flow, do in zip((FLOW, OTHER), to_do, strict=True)
        )
    )


@pytest.mark.parametrize("is_traced", [False, True])
def test_the_items_of_a_batch_keep_their_own_flows(is_traced, caplog):
    registry = EventRegistry()
    out = registry.publishes(Topic("out"), "K", Item)
    if is_traced:
        registry.use(trace_delivery)

    @registry.on(Queue("q"), "K")
    def handle(items: Batch[Item]):
        logging.warning("all")
        for item in items:
            with items.handling(item):
                logging.warning(item.id)
                out.send(item)
                act(item)

    dispatch, aws = wired(registry, destinations={"topic:out": "arn:aws:sns:us-east-1:111122223333:out"})
    dispatch(in_two_flows("ok", "reject"), Context())

    lines = {line.getMessage(): line.flow for line in caplog.records}
    assert lines.pop("all") not in (FLOW, OTHER, None)
    assert lines == {FLOW: FLOW, OTHER: OTHER, f"Message {OTHER} is rejected: no such customer": OTHER}
    sent = [entry["MessageAttributes"]["traceparent"]["StringValue"] for entry in aws.entries("publish_batch")]
    assert [*map(flow_in, sent)] == [FLOW, OTHER]
    assert json.loads(aws.dead_letters()[0]["MessageAttributes"]["routed_failure"]["StringValue"])["flow"] == OTHER


def test_a_batch_that_fails_as_a_whole_is_logged_in_each_flow(caplog):
    caplog.set_level(logging.INFO)
    registry = EventRegistry()

    @registry.on(Queue("q"), "K")
    def handle(items: Batch[Item]):
        raise Reject

    wired(registry)[0](in_two_flows("ok", "ok"), Context())
    assert [(line.message_id, line.flow) for line in caplog.records] == [(FLOW, FLOW), (OTHER, OTHER)]


HEX = st.text("0123456789abcdef", min_size=32, max_size=32) | st.sampled_from(["0" * 32, FLOW.upper(), FLOW[1:]])
TRACEPARENTS = st.text() | st.builds(
    "{}-{}-{}-{}{}".format,
    st.sampled_from(["00", "01", "ff", "0"]),
    HEX,
    HEX.map(lambda digits: digits[:16]),
    st.sampled_from(["00", "01", "x1", ""]),
    st.sampled_from(["", "-more", " ", "x"]),
)


@given(TRACEPARENTS)
def test_a_traceparent_is_read_as_opentelemetry_reads_it(text):
    context = TraceContextTextMapPropagator().extract({"traceparent": text})
    theirs = trace.get_current_span(context).get_span_context()
    assert flow_in(text) == (f"{theirs.trace_id:032x}" if theirs.is_valid else None)


@pytest.fixture
def tracing(monkeypatch):
    def start(**options):
        provider, exporter = TracerProvider(**options), InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        monkeypatch.setattr(trace, "get_tracer", provider.get_tracer)
        monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
        return exporter.get_finished_spans

    return start


@each_source
def test_spans_are_in_the_flow_and_an_invalid_message_has_one(source, tracing):
    spans, registry = tracing(), EventRegistry()
    out, flows = registry.publishes(source, "K", dict), noting(registry, source)
    registry.register(None, lambda: out.send_many([{"id": "1"}, {}]), source=Post("/x", public=True))
    registry.use(trace_delivery)

    flow = Harness(registry, allow_failures=True).http.post("/x").headers["x-flow-id"]

    request, valid, invalid = spans()
    assert {f"{span.context.trace_id:032x}" for span in spans()} == {flow, *flows} == {flow}
    assert valid.parent.span_id == invalid.parent.span_id == request.context.span_id
    assert (invalid.status.is_ok, invalid.attributes["error.type"]) == (False, "Reject")
    assert valid.attributes["messaging.system"] == ("aws_kinesis" if isinstance(source, Stream) else "aws_sqs")
    assert valid.attributes["messaging.operation.name"] == "process"


def test_a_batchs_span_links_to_each_message(tracing):
    spans, registry = tracing(), EventRegistry()
    registry.use(trace_delivery)

    @registry.on(Queue("q"), "K")
    def handle(items: Batch[Item]):
        items.fail(items[0], Reject)

    wired(registry)[0](in_two_flows("ok", "ok"), Context())

    [span] = spans()
    assert span.attributes["error.type"] == "Reject"
    links = [(f"{link.context.trace_id:032x}", link.attributes["messaging.message.id"]) for link in span.links]
    assert links == [(FLOW, FLOW), (OTHER, OTHER)]
    assert (span.attributes["messaging.batch.message_count"], "messaging.message.id" in span.attributes) == (2, False)


def test_the_sampler_decides_for_a_flow_that_no_tracer_began(tracing):
    spans, (registry, _) = tracing(sampler=ParentBased(ALWAYS_OFF)), obedient(Queue("q"))
    registry.use(trace_delivery)
    wired(registry)[0](batch(message("new"), message("traced", attributes=parent(FLOW))), Context())
    assert [span.attributes["messaging.message.id"] for span in spans()] == ["traced"]
