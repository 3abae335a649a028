"""Middleware that opens an OpenTelemetry span for each delivery. The function must depend on opentelemetry-api.

The spans follow OpenTelemetry's conventions for messaging. A span's trace id is the id of its message's flow.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from routed.registry.delivery import Delivery
from routed.runtime.body.keys import TRACE_FIELDS, showable
from routed.runtime.invocation import current_lane
from routed.runtime.message import Message
from routed.runtime.publishing import outgoing_trace
from routed.runtime.record import NO_SPAN, TRACEPARENT


def trace_delivery(delivery: Delivery, call_next: Callable[[], Any]) -> Any:
    """Continue the producer's trace, and pass it on in what the handler publishes."""
    lane = current_lane.get()
    if lane is None or (message := lane.message) is None:  # A test has called this outside the runtime.
        return call_next()
    with _span(message) as span:
        token = outgoing_trace.set(partial(_trace_to_send, message))
        try:
            result = call_next()
            if message.items and message.payload.first_error is not None:
                _mark_as_failed(span, message.payload.first_error)
            return result
        except Exception as error:
            _mark_as_failed(span, error)
            raise
        finally:
            outgoing_trace.reset(token)


def _trace_invalid(message: Message, error: Exception) -> None:
    with _span(message) as span:
        _mark_as_failed(span, error)


trace_delivery.on_invalid = _trace_invalid  # type: ignore[attr-defined]


@contextmanager
def _span(message: Message) -> Iterator[trace.Span]:
    name, parent = f"process {message.source.name}", _context_of(message)
    attributes: dict[str, Any] = {
        "messaging.system": _system_of(message),
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": message.source.name,
        "routed.key": showable(message.key) or "",
    }
    if message.items:
        attributes["messaging.batch.message_count"] = len(message.items)
        links = [_link_to(item) for item in message.items]
    else:
        attributes |= {"messaging.message.id": message.id, "routed.attempt": message.record.deliveries}
        links = [_link_to(message)]
    if (surrounding := trace.get_current_span().get_span_context()).is_valid:  # Such as the span of the invocation.
        links.append(trace.Link(surrounding))
    with trace.get_tracer("routed").start_as_current_span(
        name,
        context=parent,
        kind=trace.SpanKind.CONSUMER,
        attributes=attributes,
        links=links,
        record_exception=False,  # An exception's text can hold payload values.
        set_status_on_exception=False,
    ) as span:
        yield span


def _context_of(message: Message) -> Context:
    """Return the producer's context. If no tracer made the message's trace, the sampler decides as for a new one."""
    carrier = {name: value for name, value in message.attributes.items() if isinstance(value, str)}
    traceparent = message.traceparent
    sampler = getattr(trace.get_tracer_provider(), "sampler", None)
    if sampler and f"-{NO_SPAN}-" in traceparent:
        result = sampler.should_sample(Context(), int(message.flow, 16), f"process {message.source.name}")
        traceparent = traceparent[:-2] + ("01" if result.decision.is_sampled() else "00")
    # The application's own propagators bring the baggage, but may not read this header.
    return TraceContextTextMapPropagator().extract(carrier | {TRACEPARENT: traceparent}, propagate.extract(carrier))


def _link_to(message: Message) -> trace.Link:
    context = trace.get_current_span(_context_of(message)).get_span_context()
    return trace.Link(context, {"messaging.message.id": message.id})


def _system_of(message: Message) -> str:
    """Lambda's "aws:sqs" is "aws_sqs" in the conventions. A direct call names no source."""
    raw = message.record.lambda_form()
    origin = raw.get("eventSource") if message.source.settles != "reply" else None
    return str(origin or "aws:lambda").replace(":", "_")


def _mark_as_failed(span: trace.Span, error: Exception) -> None:
    span.set_status(trace.StatusCode.ERROR)
    span.set_attribute("error.type", type(error).__name__)


def _trace_to_send(traced: Message, message: Message) -> dict[str, str]:
    """Return the current span's trace. But what one item of a batch publishes stays in that item's own flow."""
    if message.flow != traced.flow:
        return {TRACEPARENT: message.traceparent}
    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return {name: carrier[name] for name in TRACE_FIELDS if name in carrier}
