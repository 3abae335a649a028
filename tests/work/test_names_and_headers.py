"""What is written to a NATS server reads back the same, under names that stay."""

import re

from hypothesis import given
from hypothesis import strategies as st

from routed import Queue
from routed.runtime.provider import Outgoing, TypedValue
from routed.work.jetstream.headers import GROUP, TYPED_ATTRIBUTES, attributes_in, headers_of, json_in
from routed.work.jetstream.names import SourceNames, server_name, token

NAMES = st.from_regex(r"(Nats-|Routed-)?[A-Za-z][A-Za-z0-9_.-]{0,8}", fullmatch=True)


@given(st.dictionaries(NAMES, st.text(min_size=1) | st.binary(min_size=1)), st.text(min_size=1))
def test_attributes_come_back_whatever_their_value(attributes, group):
    typed = {
        name: TypedValue("String" if type(value) is str else "Binary", value) for name, value in attributes.items()
    }
    headers = headers_of(Outgoing("id", Queue("q"), None, "", typed, group, 0))
    assert all(value.isascii() and value.isprintable() and value == value.strip() for value in headers.values())
    assert attributes_in(headers) == typed
    assert json_in(headers, GROUP) == group


MALFORMED = ['{"b": 1}', "[" * 9999, '{"b": {}}', '{"b": {"dataType": "Binary", "binaryValue": "a"}}']


@given(st.dictionaries(st.sampled_from([TYPED_ATTRIBUTES, "a"]), st.text() | st.sampled_from(MALFORMED)))
def test_a_strangers_headers_never_raise(headers):
    assert attributes_in(headers).keys() == headers.keys() - {TYPED_ATTRIBUTES}


@given(st.lists(st.text(min_size=1), unique=True))
def test_distinct_names_give_distinct_plain_tokens(names):
    tokens = set(map(token, names))
    assert (len(tokens), all(re.fullmatch(r"[\w%-]+", each, re.ASCII) for each in tokens)) == (len(names), True)


@given(st.lists(st.text(min_size=1) | st.text(".", min_size=84, max_size=200), unique=True))
def test_distinct_names_give_distinct_names_that_a_server_takes(names):
    on_server = {server_name(token(name)) for name in names}
    assert len(on_server) == len(names)
    assert all(re.fullmatch(r"[\w~-]{1,255}", name, re.ASCII) for name in on_server)


def test_the_names_that_servers_hold_never_change():
    places = (
        SourceNames("queue", "a.b", "f", False),
        SourceNames("topic", "t", "f", False),
        SourceNames("schedule", "schedules", "f", True),
    )
    assert [(each.stream, each.durable, each.dead_subject) for each in places] == [
        ("routed=queue=a~2Eb", "workers", "routed.dead.queue.a%2Eb"),
        ("routed=topic=t", "f", "routed.dead.topic.t.f"),
        ("routed=schedule=f=schedules", "workers", "routed.dead.schedule.f.schedules"),
    ]
