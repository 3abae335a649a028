import json
import subprocess
import sys
import time
from datetime import date
from decimal import Decimal
from hashlib import md5
from typing import Any, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, JsonValue, RootModel

from routed import Event, EventRegistry, Queue, Stream
from routed.sources.stream.kpl import unpack
from tests.support.events import CARRIERS, Context, Item, aggregate, batch, message, record, reported, wired
from tests.support.handlers import collecting, obedient


class Price(BaseModel):
    name: str = "café"
    amount: Decimal
    weight: float = 0


CLEAN = '{"event_type":"K","name":"café","amount":1.5}'
VARIANTS = [
    "\ufeff" + CLEAN,
    json.dumps(json.loads(CLEAN), indent=4).replace("\n", "\r\n") + "\r\n",
    "\ufeff \t" + json.dumps(json.loads(CLEAN), indent="\t", ensure_ascii=False),
    '{"amount":1.5,"name":"caf\\u00e9","event_type":"K"}',
    '{"amount":1.5,"nested":{"event_type":"Other"},"event\\u005ftype":"K"}',
    f"\ufeff [{CLEAN}]",
]
carriers = pytest.mark.parametrize("carrier", CARRIERS)


def deliver(carrier, body, model, key="K"):
    source, carried = CARRIERS[carrier](body)
    registry, seen = collecting(source, model, key)
    dispatch, aws = wired(registry)
    assert reported(dispatch(batch(carried), Context())) == []
    return seen, aws.reasons()


@carriers
@pytest.mark.parametrize("body", [CLEAN, *VARIANTS])
def test_a_body_as_others_write_it_gives_the_clean_result(carrier, body):
    assert deliver(carrier, body, Price) == ([Price(amount=Decimal("1.5"))], [])


@carriers
@pytest.mark.parametrize("key", ["K", None])
@pytest.mark.parametrize(
    "body", ["", "null", "42", '"text"', "{", "[" * 100_000 + "]" * 100_000], ids=lambda body: body[:6]
)
def test_a_body_that_is_no_message_is_kept_quickly_with_a_reason(carrier, key, body):
    started = time.process_time()
    seen, [reason] = deliver(carrier, body, Item, key)
    assert (seen, bool(reason)) == ([], True)
    assert time.process_time() - started < 2


@carriers
def test_an_empty_array_is_done(carrier):
    assert deliver(carrier, "[]", Item) == ([], [])


@pytest.mark.parametrize("key", ["order.placed", ["Order.Placed"], 7])
def test_a_key_of_the_wrong_case_or_type_is_kept_and_the_nearest_is_named(key):
    _, [reason] = deliver("field", json.dumps({"event_type": key, "id": "1"}), Item, "Order.Placed")
    assert ('The nearest is "Order.Placed"' in reason, 'Registered: "Order.Placed"' in reason) == (key != 7, True)


@pytest.mark.parametrize("key", ["K", None])
@pytest.mark.parametrize("carrier", ["field", "attribute", "default key"])
def test_an_envelopes_message_and_attributes_are_used_even_if_the_model_takes_anything(carrier, key):
    class Lax(BaseModel):
        name: str | None = None

    envelope = {"Type": "Notification", "TopicArn": "t", "Message": '{"name":"inner"}'}
    envelope["MessageAttributes"] = {"event_type": {"Type": "String", "Value": "K"}}
    assert deliver(carrier, json.dumps(envelope), Lax, key) == ([Lax(name="inner")], [])


def test_the_key_is_the_attribute_then_the_field_then_the_default():
    registry, seen = EventRegistry(), []
    for key in ("A", "B", "C", None):
        registry.register(key, lambda item, key=key or "*": seen.append(key), Item, source=Queue("q", default_key="C"))
    body = {"id": "1", "event_type": "B"}
    array = [body, {"id": "2"}, body | {"event_type": "Z"}]
    bodies = [(body, "A"), (body, None), ({"id": "1"}, None), (body, "Z"), (array, None), (array, "A")]
    wired(registry)[0](batch(*(message("1", *each) for each in bodies)), Context())
    assert "".join(seen) == "ABC*" + "BC*" + "BA*"


def test_the_first_failure_of_an_array_fails_the_message():
    registry, seen = obedient(Queue("q"))
    body = [{"id": "a"}, {"id": "b", "do": "fail"}, {"id": "c"}]
    assert (reported(wired(registry)[0](batch(message("1", body)), Context())), seen) == (["1"], ["a", "b"])


@carriers
@pytest.mark.parametrize("model", [list[Item], tuple[Item, ...] | None, RootModel[list[Item]]])
def test_a_list_model_gets_the_whole_array(carrier, model):
    [payload], _ = deliver(carrier, json.dumps([{"event_type": "K", "id": n} for n in "ab"]), model)
    assert [each.id for each in getattr(payload, "root", payload)] == ["a", "b"]


@carriers
def test_the_key_in_a_body_is_no_extra_field(carrier):
    class Closed(BaseModel):
        model_config = ConfigDict(extra="forbid")
        id: str

    class Tagged(BaseModel):
        event_type: Literal["Other"] = "Other"

    assert deliver(carrier, '{"event_type":"K","id":"1"}', Closed) == ([Closed(id="1")], [])
    assert deliver(carrier, '{"event_type":"K"}', Tagged) == ([], ["invalid Tagged: event_type: literal_error"])


def test_recursive_models_can_share_a_source():
    class Tree(BaseModel):
        children: list["Tree"] = []

    class Forest(BaseModel):
        one: Tree
        other: Tree

    registry, seen = collecting(Stream("s"), Tree)
    registry.register("F", lambda forest: seen.append(forest), Forest, source=Stream("s"))
    forest = {"event_type": "F", "one": {}, "other": {"children": [{}]}}
    wired(registry)[0](batch(record(1), record(2, forest)), Context())
    assert seen == [Tree(), Forest.model_validate(forest)]


NUMBERS = st.from_regex(r"-?(0|[1-9][0-9]{0,20})(\.[0-9]{1,20})?([eE][+-]?[0-9]{1,3})?", fullmatch=True)


@given(NUMBERS | st.just("1.2345678901234567890123456789012345678"), st.sampled_from(list(CARRIERS)))
def test_a_decimal_keeps_every_digit(number, carrier):
    [price], _ = deliver(carrier, f'{{"event_type":"K","amount":{number},"weight":0.1234567890123456789}}', Price)
    assert (price.amount, price.weight) == (Decimal(number), 0.1234567890123456789)


def test_exact_decimals_leave_a_strict_model_strict():
    class Strict(BaseModel):
        model_config = ConfigDict(strict=True)
        amount: Decimal
        day: date
        count: int

    body = '{"amount":0.12345678901234567890123,"day":"2030-01-31","count":%s}'
    [payload], _ = deliver("attribute", body % "1", Strict)
    assert (payload.amount, payload.day) == (Decimal("0.12345678901234567890123"), date(2030, 1, 31))
    assert deliver("attribute", body % '"1"', Strict) == ([], ["invalid Strict: count: int_type"])


def test_exact_decimals_leave_other_fields_floats():
    class Mixed(Price):
        anything: Any
        value: JsonValue

    long = "51.507399999999997"
    [payload], _ = deliver("attribute", f'{{"amount":{long},"anything":[{long}],"value":{long}}}', Mixed)
    assert (payload.amount, json.dumps([payload.anything, payload.value])) == (Decimal(long), "[[51.5074], 51.5074]")
    assert payload.model_dump_json().endswith('"anything":[51.5074],"value":51.5074}')


def test_an_ignored_key_drops_nothing_that_has_or_may_have_another():
    registry, seen = obedient(Queue("q", ignore=["Ping"], default_key="Ping"))
    dispatch, aws = wired(registry)
    array = [{"event_type": "K", "id": "a"}, {}]
    dispatch(
        batch(message("1", array, "Ping"), message("2", "{", "Ping"), message("3", '{"event_type":"K"', None)),
        Context(),
    )
    assert (seen, [each["MessageBody"] for each in aws.dead_letters()]) == (["a"], ['{"event_type":"K"'])


def test_in_a_mixed_array_a_list_route_gets_its_elements_one_to_a_list():
    registry, seen = collecting(Queue("q", default_key="K"), list[Item])
    registry.register("L", lambda item: seen.append(item), Item, source=Queue("q", default_key="K"))
    wired(registry)[0](batch(message("1", [{"id": "a"}, {"id": "b", "event_type": "L"}], None)), Context())
    assert seen == [[Item(id="a")], Item(id="b")]


def test_an_events_detail_keeps_every_digit():
    registry, seen = collecting(Event("shop", "K"), Price)
    body = '{"source":"shop","detail-type":"K","detail":{"amount":0.12345678901234567890123}}'
    wired(registry)[0](batch(message("1", body, None, queue="eventbridge")), Context())
    assert seen[0].amount == Decimal("0.12345678901234567890123")


def test_a_large_real_record_is_within_the_limits():
    events = [{"id": str(n), "message": "GET /index.html 200 " * 8} for n in range(50_000)]
    [payload], _ = deliver("gzip", json.dumps({"event_type": "K", "events": events}), None)
    assert len(payload["events"]) == 50_000


BOMBS = """
import gzip, sys
from routed import Stream
from tests.support.events import Context, batch, record, wired
from tests.support.handlers import obedient

bombs = gzip.compress(b"0" * 2**20) * 900, gzip.compress(b"[") + gzip.compress(b"{}," * 2**18) * 20
dispatch, aws = wired(obedient(Stream("s"))[0])
dispatch(batch(*(record(n, bomb) for n, bomb in enumerate(bombs))), Context())
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(*aws.reasons(), int(peak.split()[1]) // 1024, sep="\\n", file=sys.stderr)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_past_a_limit_a_record_is_kept_within_little_memory():
    *_, inflated, values, megabytes = subprocess.run(
        [sys.executable, "-c", BOMBS], capture_output=True, text=True
    ).stderr.splitlines()
    assert ("16 MiB" in inflated, "1,000,000" in values) == (True, True)
    assert int(megabytes) < 200


@given(st.lists(st.binary(max_size=300), min_size=1, max_size=8))
def test_an_aggregate_unpacks_to_its_records(parts):
    assert unpack(aggregate(*parts)) == [("key", part) for part in parts]


@given(st.binary(max_size=60), st.sampled_from([b"", b"\x1f\x8b\x08", b"\xf3\x89\x9a\xc2", b"{"]), st.booleans())
def test_any_bytes_are_kept(data, start, with_checksum):
    dispatch, aws = wired(obedient(Stream("s"))[0])
    assert reported(dispatch(batch(record(1, start + data + md5(data).digest() * with_checksum)), Context())) == []
    assert aws.reasons() or json.loads(start + data) == []
