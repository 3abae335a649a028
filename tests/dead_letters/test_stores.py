"""The stores and the archive, against a queue and a bucket that can be made to fail."""

import io
import json
from email.utils import formatdate
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
from botocore.validate import validate_parameters

from routed import Invoke, Queue, Stream
from routed.dead_letters import archiver, queue_store
from routed.dead_letters.archive_store import ArchivedStore
from routed.dead_letters.queue_store import QueueStore
from routed.dead_letters.reading import from_failure_object, from_message
from routed.dead_letters.redrive import redrive, to_queue
from routed.runtime.wire import wire_class
from tests.support.events import ACCOUNT, batch, record, shapes

NOW, DAY = 1.8e9, 86_400
ARN = f"arn:aws:sqs:{ACCOUNT}:dead"
AS_LETTER = partial(from_message, wire=wire_class(Queue))


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(queue_store.time, "sleep", lambda seconds: None)


class Killed(BaseException): ...


class Account:
    """`fault(operation)` may raise, or return True for an empty poll."""

    def __init__(self, ages, fault=lambda operation: False, retention=14):
        self.fault, self.retention, self.hidden, self.objects, self.sent = fault, retention, set(), {}, []
        attributes = {"raw": {"DataType": "Binary", "BinaryValue": b"\xff"}}
        self.queue = {
            str(n): {"MessageId": str(n), "ReceiptHandle": str(n), "Body": f"é{n}", "MessageAttributes": attributes}
            | {"Attributes": {"SentTimestamp": str(int((NOW - age * DAY) * 1000))}}
            for n, age in enumerate(ages)
        }

    def __call__(self, service, operation, region, /, **params):
        validate_parameters(params, shapes(service)[operation])
        if self.fault(operation):
            return {}
        answer = getattr(self, operation)(**params)
        return {"Successful": params["Entries"]} if "Entries" in params else answer

    def get_queue_attributes(self, **params):
        counts = {"ApproximateNumberOfMessages": len(self.queue) - len(self.hidden)}
        counts |= {
            "ApproximateNumberOfMessagesNotVisible": len(self.hidden),
            "MessageRetentionPeriod": self.retention * DAY,
        }
        return {"Attributes": counts, "ResponseMetadata": {"HTTPHeaders": {"date": formatdate(NOW, usegmt=True)}}}

    def receive_message(self, MaxNumberOfMessages, **params):
        names = [name for name in self.queue if name not in self.hidden][:MaxNumberOfMessages]
        self.hidden.update(names)
        return {"Messages": [self.queue[name] for name in names]}

    def change_message_visibility_batch(self, QueueUrl, Entries):
        self.hidden -= {each["ReceiptHandle"] for each in Entries if not each["VisibilityTimeout"]}

    def delete_message_batch(self, QueueUrl, Entries):
        for each in Entries:
            self.hidden.remove(self.queue.pop(each["ReceiptHandle"])["MessageId"])

    def send_message_batch(self, QueueUrl, Entries):
        self.sent += Entries

    def put_object(self, Key, Body, **params):
        self.objects[Key] = Body, params.get("SSEKMSKeyId")

    def get_object(self, Bucket, Key):
        return {"Body": io.BytesIO(self.objects[Key][0])}

    def delete_object(self, Bucket, Key):
        del self.objects[Key]

    def list_objects_v2(self, **params):
        return {"Contents": [{"Key": name} for name in self.objects]}

    def archive(self, key=None):
        archiver.archive(self, "bucket", {ARN: key}, lambda: NOW)

    def store(self):
        return ArchivedStore(self, "bucket", ARN, AS_LETTER, QueueStore(self, ARN, AS_LETTER, print))

    def ids(self):
        return [letter.id for letters in self.store().read(10) for letter in letters]


@pytest.mark.parametrize(("retention", "ages", "left"), [(14, [0, 10.9, 11.1, 13], "01"), (4, [1.9, 2.1], "0")])
def test_only_dead_letters_near_expiry_are_archived(retention, ages, left):
    account = Account(ages, retention=retention)
    account.archive("key")
    assert ("".join(account.queue), account.hidden, {key for _, key in account.objects.values()}) == (
        left,
        set(),
        {"key"},
    )


@pytest.mark.parametrize(("ages", "lines"), [([], 0), ([1], 1), ([13], 1), ([1, 13], 1)])
def test_the_metric_reports_dead_letters_in_the_queue_or_the_bucket(ages, lines, capsys):
    (account := Account(ages)).archive()
    archiver.report(account, "bucket", {ARN: None})
    told = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(line["QueueName"], line["HoldsDeadLetters"]) for line in told] == [("dead", 1)] * lines


def test_a_queue_at_the_threshold_is_archived_whatever_the_age(monkeypatch):
    monkeypatch.setattr(archiver, "ARCHIVE_ALL_THRESHOLD", 20)
    (account := Account([1] * 20)).archive()
    assert (account.queue, len(account.objects)) == ({}, 20)


@pytest.mark.parametrize(("retention", "reads_in_six_days"), [(14, 6), (4, 9), (1, 36)])
def test_young_dead_letters_are_not_read_every_hour_and_are_still_archived_in_time(retention, reads_in_six_days):
    calls, first_hour = [], int(NOW) // 3600
    account = Account([-99], calls.append, retention)
    for hour in range(6 * 24):
        archiver.archive(account, "bucket", {ARN: None}, lambda: NOW, first_hour + hour)
    assert calls.count("receive_message") == 2 * reads_in_six_days  # Each read ends with an empty poll.

    account = Account([0], retention=retention)
    for hour in range(retention * 21):
        archiver.archive(account, "bucket", {ARN: None}, lambda hour=hour: NOW + hour * 3600, first_hour + hour)
    assert account.queue == {}


def test_a_run_of_the_archive_is_counted_and_logs_what_it_moved(monkeypatch, capsys, caplog):
    account, clients = Account([5000]), SimpleNamespace()
    for operation in (*shapes("sqs"), *shapes("s3")):
        setattr(clients, operation, partial(account, "s3" if "object" in operation else "sqs", operation, None))
    monkeypatch.setattr(archiver._aws, "client", lambda service, region: clients)
    monkeypatch.setenv(archiver.BUCKET, "bucket")
    monkeypatch.setattr(archiver.log, "level", archiver.log.level)
    event = {"do": "move", "at": "2027-01-01T00:00:30Z", "queues": {ARN: None}}
    archiver.handler(event, SimpleNamespace(function_name="archive"))
    metric = json.loads(capsys.readouterr().out)
    assert (metric["Task"], metric["ArchiveRuns"]) == ("move", 1)
    assert "Archived the dead letter 0 as dead/" in caplog.text


@pytest.mark.parametrize("fault", [Killed, ConnectionError])
@pytest.mark.parametrize("slow", ["0", "4"])
def test_a_fifo_group_stays_in_order_if_one_put_does_not_finish(fault, slow):
    account, fifo = Account([13] * 10), f"{ARN}.fifo"
    for number, message in account.queue.items():
        message["Attributes"] |= {"MessageGroupId": "g", "SequenceNumber": number}
    store_object = account.put_object

    def put_object(Key, **params):
        if Key.endswith(f"-{slow}.json"):
            raise fault
        store_object(Key, **params)

    account.put_object = put_object
    with pytest.raises((Killed, RuntimeError)):
        archiver.archive(account, "bucket", {fifo: None}, lambda: NOW)
    store = ArchivedStore(account, "bucket", fifo, AS_LETTER, QueueStore(account, fifo, AS_LETTER, print))
    redrive(store, to_queue(account, fifo), lambda letter: True)
    assert "".join(dict.fromkeys(entry["MessageDeduplicationId"] for entry in account.sent)) == "0123456789"


def test_archived_dead_letters_are_read_first_and_redriven_whole(capsys):
    (account := Account([1, 12, 13])).archive()
    assert (account.ids(), account.store().count()) == (["2", "1", "0"], 3)
    assert redrive(account.store(), to_queue(account, ARN), lambda letter: True).removed == 3
    assert [(each["MessageBody"], each["MessageAttributes"]["raw"]["BinaryValue"]) for each in account.sent] == [
        (f"é{n}", b"\xff") for n in "210"
    ]
    capsys.readouterr()
    archiver.report(account, "bucket", {ARN: None})
    assert (account.queue, account.objects, capsys.readouterr().out) == ({}, {}, "")


@pytest.mark.parametrize("last_call", range(0, 37, 3))
def test_an_archive_that_is_killed_at_any_call_loses_nothing(last_call):
    calls = count()

    def dies(operation):
        if next(calls) >= last_call:
            raise Killed

    account = Account([12] * 25 + [1] * 5, dies)
    with pytest.raises(Killed):
        account.archive()
    account.fault, account.hidden = lambda operation: False, set()
    assert set(account.ids()) == set(map(str, range(30)))
    account.archive()
    assert (len(account.objects), len(account.queue)) == (25, 5)


def test_an_archive_that_cannot_store_deletes_nothing_and_fails():
    account = Account([12], lambda operation: operation == "put_object" and 1 / 0)
    with pytest.raises(RuntimeError, match="not archived.*dead.*ZeroDivisionError"):
        account.archive()
    assert (list(account.queue), account.hidden) == (["0"], set())


def test_a_foreign_object_in_the_archive_is_listed_and_stays():
    account = Account([])
    account.objects["dead/junk"] = b"junk", None
    assert list(redrive(account.store(), to_queue(account, ARN), lambda letter: True).kept) == [
        "unreadable: the object holds no message"
    ]


def test_empty_polls_do_not_end_a_read():
    polls = count()
    account = Account([1] * 50, lambda operation: operation == "receive_message" and next(polls) % 4 != 0)
    assert len(account.ids()) == 50


def test_a_read_reports_the_dead_letters_that_it_missed():
    polls = count()
    store = Account([1] * 50, lambda operation: operation == "receive_message" and next(polls) > 0).store()
    assert (sum(map(len, store.read(10))), store.unreached, store.is_incomplete) == (10, 40, True)


def test_a_failure_objects_payload_may_be_an_object():
    [letter] = from_failure_object("name", json.dumps({"payload": batch(record(7))}).encode(), wire_class(Stream))
    assert (letter.id, letter.key) == ("7", "K")


@pytest.mark.parametrize("attributes", ["text", {"a": "text"}, {"a": {}}, {"a": {"Type": "Binary", "Value": "a"}}, [1]])
def test_a_malformed_envelope_is_listed(attributes):
    envelope = {"Type": "Notification", "TopicArn": "t", "Message": "inner", "MessageAttributes": attributes}
    assert AS_LETTER({"MessageId": "1", "Body": json.dumps(envelope)}).body == "inner"


def test_a_failed_asynchronous_call_reads_with_its_key_and_error():
    attributes = {"ErrorMessage": {"DataType": "String", "StringValue": "it broke"}}
    letter = from_message(
        {"MessageId": "1", "Body": '{"event_type":"K"}', "MessageAttributes": attributes}, wire_class(Invoke)
    )
    assert (letter.key, letter.reason, letter.original) == ("K", "it broke", {"event_type": "K"})
