"""This version's worker takes over all that a released worker left on a NATS server."""

from datetime import UTC, datetime, timedelta

import pytest

from routed.work.jetstream.connection import NatsMessage
from routed.work.jetstream.names import NOTES_STREAM, SourceNames
from tests.support.deployed import eventually
from tests.support.projects import function_folder
from tests.support.releases import FORMATS, released
from tests.support.systems import needs_nats

pytestmark = needs_nats
FUNCTION = """
import json, os, routed
from routed import Delivery
def write(name, what):
    with open(os.environ["JOURNAL"], "a") as journal:
        journal.write(f"{name} {what}\\n")
def work(job: dict, delivery: Delivery):
    if job.get("is_bad") and not os.path.exists(os.environ["JOURNAL"] + ".mended"):
        raise Reject("told to")
    attributes = sorted(pair for pair in delivery.attributes.items() if pair[0] != "traceparent")
    write(delivery.source, (job["id"], delivery.attempt, delivery.group, attributes))
later, news = r.publishes(Queue("later"), "Job", dict), r.publishes(Topic("news"), "Job", dict)
def spread(job: dict):
    write("package", routed.__file__)
    options = {"group": "g", "attributes": {"count": 7, "data": b"\\xff", "name": "é"}}
    later.send({"id": "waiting"}, **options)
    later.send({"id": "delayed"}, delay=8, **options)
    later.send({"id": "kept", "is_bad": True}, **options)
    news.send({"id": "kept", "is_bad": True}, **options)
r.register("Spread", spread, source=Queue("q"))
r.register("Job", work, source=Queue("later"))
r.register("Job", work, source=Topic("news"))
r.register("Tick", work, source=Schedule("rate(1 day)", detail={"id": "tick"}))
"""
ATTRIBUTES = [("count", "7"), ("data", b"\xff"), ("event_type", "Job"), ("name", "é")]


@pytest.mark.parametrize("version", [2, 3])
def test_streams_notes_and_dead_letters_outlast_an_upgrade(version, nats, tmp_path):
    (old := tmp_path / "old").mkdir()
    released(FORMATS[version], old, "anywhere")
    function_folder(nats.root / "f", FUNCTION)
    old_worker = nats.start(entry="f", PYTHONPATH=str(old / "constructs")).ready()
    nats.send("q", {}, key="Spread")
    eventually(lambda: nats.reasons("later") == nats.reasons("news") == ["told to"] and nats.finished("later"))
    # One note has the schedule's last tick, and one the delivery on which the delayed message was too early.
    eventually(lambda: nats.connection.wait(nats.connection.streams.stream_info(NOTES_STREAM)).state.messages == 2)
    assert old_worker.end() == 0
    assert nats.finished("package")[0].startswith(str(old))
    nats.send("later", {"id": "unread"})
    tick_note = SourceNames("schedule", "schedules", "f", True).note_subject("Tick")
    assert nats.connection.wait(nats.connection.streams.get_last_msg(NOTES_STREAM, tick_note)).data
    nats.connection.publish([NatsMessage(tick_note, (datetime.now(UTC) - timedelta(days=1)).isoformat().encode(), {})])

    nats.mend()
    nats.start(entry="f").ready()
    for source in ("later", "news"):
        assert "Redrove 1 " in nats.routed("dlq", "redrive", source)
    nats.settle("later", "news")

    expected = [(name, 1, "g", ATTRIBUTES) for name in ("delayed", "kept", "waiting")]
    assert nats.finished("later") == sorted(map(str, [*expected, ("unread", 1, None, [("event_type", "Job")])]))
    assert nats.finished("news") == [str(("kept", 1, "g", ATTRIBUTES))]
    assert eventually(lambda: nats.finished("schedules")) == [str(("tick", 1, None, []))]
    assert nats.reasons("later") == nats.reasons("news") == []
