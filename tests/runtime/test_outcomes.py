"""Ways to fail that do not look like an exception from the handler, and bodies that are not what they seem."""

import asyncio
import base64
import itertools
import json
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from pydantic import BaseModel, create_model

from routed import Blob, Change, Dispatcher, DispatchError, Event, EventRegistry, Invoke, Queue, Reject, Stream
from routed.runtime.notes import Notes
from tests.support.events import (
    CARRIERS,
    Context,
    Item,
    RecordingAws,
    batch,
    change,
    message,
    notification,
    record,
    reported,
    wired,
)
from tests.support.handlers import collecting, obedient

POOL = ThreadPoolExecutor(2)


def raising(error):
    raise error


async def passing_on(delivery, call_next):
    return await asyncio.wait_for(call_next(), 10)


def outcome(act, shape="sync"):
    """Of a first message that does this and a second that does nothing: those reported, and the reasons stored."""
    registry = EventRegistry()

    async def awaiting(item):
        return act() if item.id == "first" else None

    if "middleware" in shape:
        registry.use(passing_on)
    handler = awaiting if "async" in shape else lambda item: act() if item.id == "first" else None
    registry.register("K", handler, Item, source=Queue("q"))
    dispatch, aws = wired(registry)
    return reported(dispatch(batch(message("first"), message("second")), Context())), aws.reasons()


shapes = pytest.mark.parametrize("shape", ["sync", "async", "sync, middleware", "async, middleware"])


@shapes
@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError, StopIteration, GeneratorExit])
def test_any_exception_fails_only_its_message(shape, error, caplog):
    assert outcome(lambda: raising(error("of first")), shape) == (["first"], [])
    assert "of first" not in str([*map(vars, caplog.records)]).replace('"of first"', "")


def test_an_exit_in_a_direct_call_is_an_ordinary_error():
    with pytest.raises(DispatchError, match=r"SystemExit: \*\*\*"):
        Dispatcher({None: (lambda request: sys.exit(request["name"]), None, Invoke())})({"name": "Alice"}, Context())


@shapes
@pytest.mark.parametrize(
    "act",
    [
        lambda: POOL.submit(raising, ValueError()),
        lambda: [POOL.submit(int), POOL.submit(raising, ValueError())],
        lambda: map(print, "x"),
        lambda: itertools.starmap(print, ["x"]),
        lambda: POOL.map(int, "x"),
        lambda: ValueError(),
        lambda: ValueError,
        lambda: [None, ValueError()],
        lambda: {"batchItemFailures": [{"itemIdentifier": "first"}]},
    ],
)
def test_a_result_that_means_failure_or_work_not_done_fails(act, shape):
    assert outcome(act, shape) == (["first"], [])


@shapes
def test_the_class_reject_rejects(shape):
    assert outcome(lambda: Reject, shape) == ([], ["rejected by the handler"])


@shapes
def test_a_future_is_awaited_and_other_results_are_success(shape):
    done = threading.Event()
    assert (outcome(lambda: POOL.submit(lambda: done.wait(0.05) or done.set()), shape), done.is_set()) == (
        ([], []),
        True,
    )
    for result in (sqlite3.connect(":memory:").execute("select 1"), {"batchItemFailures": []}, [Item(id="1")], False):
        assert outcome(lambda result=result: result, shape) == ([], [])


def reasons_for(body, model=Item, carrier="attribute"):
    source, carried = CARRIERS[carrier](body)
    registry, seen = collecting(source, model)
    dispatch, aws = wired(registry)
    dispatch(batch(carried), Context())
    return seen, aws.reasons()


GOOD = '{"event_type":"K","id":"1"}'


@pytest.mark.parametrize("carrier", ["attribute", "field", "record"])
@pytest.mark.parametrize(
    ("body", "words"),
    [
        (f"{GOOD}\n{GOOD}\n", "several documents"),
        (f"[{GOOD}][{GOOD}]", "several documents"),
        (base64.b64encode(GOOD.encode()).decode(), "base64"),
        (json.dumps(GOOD), "encoded it twice"),
        ('["software.amazon.payloadoffloading.PayloadS3Pointer", {"s3BucketName": "b", "s3Key": "k"}]', "S3 pointer"),
    ],
)
def test_the_reason_names_the_producers_mistake(carrier, body, words):
    seen, [reason] = reasons_for(body, Item, carrier)
    assert (seen, words in reason) == ([], True)


def test_a_pointer_runs_no_untyped_handler_but_reaches_one_that_takes_text():
    body = '["com.amazon.sqs.javamessaging.MessageS3Pointer", {"s3BucketName": "b", "s3Key": "k"}]'
    assert (reasons_for(body, None)[0], reasons_for(body, str)[0]) == ([], [body])


def test_an_empty_array_with_an_unknown_key_is_kept():
    dispatch, aws = wired(obedient(Queue("q"))[0])
    dispatch(batch(message("1", [], "New")), Context())
    assert aws.reasons()[0].startswith('unknown key "New"')


BUS_EVENT = {"version": "0", "id": "1", "detail-type": "K", "source": "shop", "detail": {"name": "x"}}


@pytest.mark.parametrize("carrier", ["attribute", "default key"])
@pytest.mark.parametrize("body", [BUS_EVENT, notification("k")])
def test_an_aws_event_is_kept_if_the_model_would_read_nothing_from_it(carrier, body):
    seen, [reason] = reasons_for(json.dumps(body), create_model("Lax", name=(str, "")), carrier)
    assert (seen, "from which Lax would read nothing" in reason) == ([], True)
    reading = create_model("Reading", detail=(dict, {}), Records=(list, []))
    assert reasons_for(json.dumps(body), reading, carrier)[1] == []


@pytest.mark.parametrize(("options", "kept"), [({}, 1), ({"ignore": ["removed"]}, 0), ({"on_unknown": "discard"}, 0)])
def test_a_notification_whose_route_has_gone_is_kept(options, kept):
    dispatch, aws = wired(collecting(Blob("b", **options), None, "created")[0])
    dispatch(batch(message("1", notification("k", "ObjectRemoved:Delete"), None, queue="b")), Context())
    assert len(aws.reasons()) == kept


def test_an_object_that_only_a_merged_filter_let_through_is_acknowledged():
    registry, seen = collecting(Blob("b", "a/", ".jpg"), None, "created")
    registry.register("created", print, source=Blob("b", "a/b/"))
    dispatch, aws = wired(registry)
    dispatch(batch(*(message(key, notification(key), None, queue="b") for key in ("a/x.png", "z/x.png"))), Context())
    assert (seen, [each["MessageBody"].count("z/x") for each in aws.dead_letters()]) == ([], [1])


class Payment(BaseModel):
    amount: Decimal
    ratio: float = 0


@pytest.mark.parametrize("text", ["1234567890123456.78", "10000000000000000.5", "0.12345678901234567890"])
def test_a_number_that_lambda_may_have_rounded_is_refused_for_a_decimal(text):
    registry, seen = collecting(Invoke(), Payment, None)
    registry.register("K", lambda payment: None, Payment, source=Event("shop", "K"))
    dispatch, number = Dispatcher(registry), json.loads(text)
    for event in ({"amount": number}, BUS_EVENT | {"detail": {"amount": number}}):
        with pytest.raises(Reject, match="Send it as a string"):
            dispatch(event, Context())
    dispatch({"amount": text, "ratio": number}, Context())
    dispatch({"amount": 19.99}, Context())
    assert seen == [Payment(amount=Decimal(text), ratio=number), Payment(amount=Decimal("19.99"))]


def test_a_row_keeps_whole_numbers_and_gives_a_text_handler_json():
    image = {"big": {"N": "9007199254740993"}, "half": {"N": "0.5"}, "names": {"SS": ["b", "a"]}, "data": {"B": "AAE="}}
    registry, seen = collecting(Change("t"), create_model("Row", big=int | float, half=int | float), "INSERT")
    registry.register("MODIFY", lambda text: seen.append(json.loads(text)), str, source=Change("t"))
    wired(registry)[0](batch(change("INSERT", NewImage=image), change("MODIFY", 2, NewImage=image)), Context())
    assert (repr(seen[0]), seen[1]["names"], seen[1]["data"]) == (
        "Row(big=9007199254740993, half=0.5)",
        ["a", "b"],
        "AAE=",
    )


def test_a_malformed_envelopes_attributes_are_passed_over():
    envelope = {"Type": "Notification", "TopicArn": "t", "Message": GOOD, "MessageAttributes": {"event_type": "K"}}
    assert reasons_for(json.dumps(envelope), Item, "field") == ([Item(id="1")], [])


def test_after_an_overrun_no_fifo_message_is_deleted_behind_one_that_stays():
    registry, settled = EventRegistry(), threading.Event()
    registry.register("K", lambda item: item.id == "a3" and settled.wait(10), Item, source=Queue("q", fifo=True))

    def refuses(operation, entry):
        return settled.set() if "visibility" in operation else entry and entry.get("ReceiptHandle") == "receipt-a1"

    aws, names = RecordingAws(refuses), ("a1", "b1", "a2", "b2", "a3")
    wired(registry, aws)[0](batch(*(message(name, queue="q.fifo", group=name[0]) for name in names)), Context(1500))
    assert [each["ReceiptHandle"] for each in aws.entries("delete_message_batch")] == ["receipt-b1", "receipt-b2"]


def test_a_copy_drops_lambdas_count_of_recursion_and_keeps_the_trace():
    rejected = message("1", "junk")
    rejected["attributes"]["AWSTraceHeader"] = "Root=1-a;Parent=b;Sampled=1;Lineage=16:abcd:15"
    dispatch, aws = wired(obedient(Queue("q"))[0])
    dispatch(batch(rejected), Context())
    [copy] = aws.dead_letters()
    assert copy["MessageSystemAttributes"]["AWSTraceHeader"]["StringValue"] == "Root=1-a;Parent=b;Sampled=1"


def test_a_stream_waits_before_it_reports_a_failure():
    dispatch, aws = wired(obedient(Stream("s"))[0])
    for _ in range(7):
        assert reported(dispatch(batch(record(1, {"event_type": "K", "id": "1", "do": "fail"})), Context())) == ["1"]
    assert [round(each) for each in aws.pauses] == [1, 2, 4, 8, 16, 28, 28]


def test_lasting_notes_outlast_the_process_and_none_outlasts_its_use(tmp_path):
    notes = Notes(tmp_path / "notes")
    notes.update("a/b", 0, durable=True, interrupted="why")
    notes.update("other", 0, free_deliveries=1)
    restarted = Notes(tmp_path / "notes")
    assert (restarted.get("a/b").interrupted, restarted.get("other").free_deliveries) == ("why", 0)
    assert (restarted.has_any(2e10), list(tmp_path.glob("notes/*"))) == (False, [])


def test_notes_work_without_their_folder(tmp_path):
    (tmp_path / "file").touch()
    notes = Notes(tmp_path / "file/notes")
    notes.update("1", 0, durable=True, failures=2)
    assert notes.get("1").failures == 2


@pytest.mark.parametrize("damaged", [b"", b"[1, 2", b"{}junk", b"7"])
def test_a_damaged_note_hides_no_other(tmp_path, damaged):
    notes = Notes(tmp_path)
    for record_id in "abcdefgh":
        notes.update(record_id, 0, durable=True, failures=2)
    for file in list(tmp_path.iterdir())[:2]:
        file.write_bytes(damaged)
    (tmp_path / "not-hex").touch()
    restarted = Notes(tmp_path)
    assert sum(restarted.get(record_id).failures == 2 for record_id in "abcdefgh") == 6


def test_a_process_that_ends_while_it_writes_a_note_leaves_the_old_note(tmp_path, monkeypatch):
    notes = Notes(tmp_path)
    notes.update("1", 0, durable=True, failures=1)
    with monkeypatch.context() as patches, pytest.raises(SystemExit):
        patches.setattr("os.write", lambda file, data: sys.exit())
        notes.update("1", 0, failures=2)
    assert Notes(tmp_path).get("1").failures == 1
