"""No value of a payload gets into a log line, an error or a reason."""

import asyncio
import gc
import json
import logging
import re
import traceback
from contextlib import contextmanager
from urllib.parse import quote, quote_plus

import pytest
from botocore.exceptions import ClientError
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from routed import Dispatcher, EventRegistry, Queue, Reject, Retry
from routed.runtime.masking import Masker
from tests.support.events import Context, batch, message, wired

SPELLINGS = {
    "plain": str,
    "repr": repr,
    "ascii": ascii,
    "bytes": lambda value: repr(value.encode()),
    "JSON": json.dumps,
    "JSON as it is": lambda value: json.dumps(value, ensure_ascii=False),
    "percent": quote,
    "form": quote_plus,
}


@contextmanager
def captured():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("routed").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("routed").removeHandler(handler)


def said(body, fail, model=None):
    """The text of the exception wherever it goes: the log, Lambda's error, and the dead letter's reason."""
    registry = EventRegistry()
    registry.register("K", lambda payload: fail(payload), model, source=Queue("q"))
    event, (dispatch, aws) = batch(message("1", body, attempt=5)), wired(registry)
    with captured() as lines:
        dispatch(event, Context())
    with pytest.raises(Exception) as raised:  # noqa: PT011, RUF100
        Dispatcher(registry)(event, Context())
    return [*lines, "".join(traceback.format_exception(raised.value)), *aws.reasons()]


def raising(error):
    raise error


@settings(max_examples=1500)
@given(
    st.text(st.characters(exclude_categories=["Cs"], exclude_characters="*<>"), min_size=2, max_size=12)
    | st.text("ab1 \\n'\"%._-é", min_size=2, max_size=6),
    st.sampled_from([*SPELLINGS]),
    st.sampled_from([ValueError, KeyError, Reject, Retry]),
)
@example("CORP\\natalie", "plain", KeyError)
def test_no_value_survives_in_any_script_or_spelling(value, spelling, kind):
    text = f"<<{SPELLINGS[spelling](value)}>>"
    texts = said({"name": value}, lambda payload: raising(kind(text)))
    quoted = [found for text in texts for found in re.findall(r"<<(.*?)>>", text, re.DOTALL)]
    assert all(re.fullmatch(r"(b?\\?['\"])?\*\*\*(\\?['\"])?", each) for each in quoted), quoted
    assert "***" in texts[0]


@pytest.mark.parametrize("value", ["प्रिया", "İpek", "CORP\\natalie", "10.20.30.40", "Li", "O'Brien"])
def test_the_value_that_int_quotes_is_masked(value):
    [logged, *_] = said({"name": value}, lambda payload: int(payload["name"]))
    assert re.search(r"invalid literal for int\(\) with base (10|\*\*\*): ['\"]\*\*\*['\"]\n", logged)


class Scores(BaseModel):
    by_user: dict[str, int]
    total: int = 0


@pytest.mark.parametrize("model", [None, Scores])
@pytest.mark.parametrize("name", ["alice_smith", "alice", "Alice"])
def test_a_dict_key_that_is_data_is_masked(model, name):
    texts = said({"by_user": {name: 1}}, lambda payload: {}[next(iter(dict(payload)["by_user"]))], model)
    assert "alice" not in str(texts).lower()


def test_the_names_of_fields_stay():
    assert "KeyError: 'by_user'" in said({"by_user": {}}, lambda scores: {}["by_user"], Scores)[0]
    assert "KeyError: 'missing'" in said({"by_user": {}}, lambda body: body["missing"])[0]


def test_english_and_the_codes_of_aws_stay_readable():
    body = {"note": "This item is not for the table", "status": "Exceeded", "country": "IN", "error": "at"}
    refusal = {"Error": {"Code": "ProvisionedThroughputExceededException", "Message": "The rate is not allowed"}}
    assert said(body, lambda _: raising(ClientError(refusal, "PutItem")))[-1].endswith(
        "An error occurred (ProvisionedThroughputExceededException) when calling the PutItem operation: "
        "The rate is not allowed"
    )


def test_a_reason_that_is_written_in_the_code_stays_whole():
    def refuse(body):
        raise Reject("the item needs approval")

    assert said({"note": "item awaiting approval"}, refuse)[-1] == "the item needs approval"


def test_if_masking_fails_nothing_is_shown():
    class Awkward(dict):
        def items(self):
            raise RuntimeError

    def spoil(body):
        body["more"] = Awkward()
        raise ValueError(body["name"])

    assert said({"name": "Alice"}, spoil)[-1].endswith("ValueError: ***")


def test_a_failed_background_task_shows_where_and_not_what(caplog):
    registry = EventRegistry()

    async def later(name):
        int(name)

    @registry.on(Queue("q"), "K")
    async def handle(body):
        asyncio.create_task(later(body["name"]))  # noqa: RUF006
        await asyncio.sleep(0.01)
        gc.collect()

    wired(registry)[0](batch(message("1", {"name": "Alice"})), Context())
    assert ("in later" in caplog.text, "ValueError" in caplog.text, "Alice" in caplog.text) == (True, True, False)


@pytest.mark.parametrize("name", ["山田太郎", "Иван Петров", "Jürgen Ab", "Li"])
@pytest.mark.parametrize("encode", [quote, quote_plus, lambda name: json.dumps({"name": name})])
def test_what_a_handler_decodes_from_a_value_is_masked(name, encode):
    texts = said({"detail": encode(name)}, lambda payload: raising(ValueError(f"no user {name}.")))
    assert [(word, text) for word in name.split() for text in texts if re.search(rf"\b{word}\b", text)] == []


@pytest.mark.parametrize("value", ["ab12", "alice"])
def test_a_value_is_masked_inside_a_word(value):
    assert "id***x" in said({"id": value}, lambda payload: raising(ValueError(f"no id{value}x")))[0]


DATABASE_ERROR = 'new row violates check constraint "positive"{}DETAIL:  Failing row contains (7, bob@example.org).'


def wrapping(error):
    try:
        raise error
    except Exception as cause:
        raise RuntimeError("could not store it") from cause


@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\r", "\u2028"])
@pytest.mark.parametrize("kind", [ValueError, Reject, Retry])
@pytest.mark.parametrize("fail", [raising, wrapping])
def test_only_the_first_line_of_an_error_is_shown(line_break, kind, fail):
    texts = said({"name": "Alice"}, lambda payload: fail(kind("\n" + DATABASE_ERROR.format(line_break))))
    assert "violates check constraint" in texts[0]
    assert "bob" not in str(texts)


@pytest.mark.parametrize(
    "quote",
    [lambda error: Reject(f"{error!r}"), lambda error: RuntimeError("no", error), lambda error: KeyError(repr(error))],
)
def test_the_later_lines_of_a_quoted_error_are_not_shown(quote):
    texts = said({"name": "Alice"}, lambda payload: raising(quote(ValueError(DATABASE_ERROR.format("\n")))))
    assert "violates check constraint" in texts[0]
    assert "bob" not in str(texts)


def test_a_value_with_a_line_break_is_masked_and_reveals_no_second_line():
    texts = said({"name": "Al\nDETAIL"}, lambda payload: raising(ValueError(f"no {payload['name']}: bob" + "by")))
    assert texts[-1].endswith("ValueError: no ***")
    assert "bobby" not in str(texts)


@pytest.mark.parametrize(
    ("text", "shown"),
    [("card 111234", "card ***"), ("for Hannel...", "for ***..."), ("port 5432, channel", "port 5432, channel")],
)
def test_a_piece_of_a_value_is_masked(text, shown):
    payload = {"number": "4111 1111 1111-1234", "name": "Hannelore", "note": "important"}
    assert Masker(payload, payload).masked_first_line(text) == shown
