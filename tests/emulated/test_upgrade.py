"""This version, deployed over each released format, takes over all that is waiting and all that was kept."""

import json
import shutil
import subprocess
from dataclasses import replace

import pytest

from routed.cli.emulator import running_emulator
from routed.runtime.aws.wiring import queue_url
from tests.support.deployed import Deployed, eventually
from tests.support.projects import ROOT

pytestmark = pytest.mark.emulator
FORMATS = {1: "967e7c7"}
POLLED = ("jobs", "ordered", "relay", "news", "feed", "eventbridge")


def released(commit, folder):
    command = ["git", "archive", "-o", folder / "released.zip", commit, "constructs", "tests/support/everything"]
    if not shutil.which("git") or subprocess.run(command, cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"needs git, and a clone that has {commit}")
    shutil.unpack_archive(folder / "released.zip", folder)
    root = (folder / "tests/support/everything").rename(folder / "app")
    (root / "node_modules").symlink_to(ROOT / "node_modules")
    (folder / "journal").touch()
    return root


def send_everywhere(app, name, do):
    job, client = {"id": name, "do": do}, app.emulator.client
    for source in ("jobs", "ordered", "relay"):
        app.send(source, job, group="g" if source == "ordered" else None)
    keyed = json.dumps(job | {"event_type": "Job"})
    client("sns").publish(TopicArn=app.sources["news"].address, Message=keyed)
    client("kinesis").put_record(StreamARN=app.sources["feed"].address, PartitionKey="p", Data=keyed)
    event = {"Source": "hub", "DetailType": "Job", "Detail": json.dumps(job)}
    client("events").put_events(Entries=[event | {"EventBusName": app.sources["eventbridge"].buses["internal"]}])


def set_polling(app, enabled):
    functions = app.emulator.client("lambda")
    for mapping in functions.list_event_source_mappings()["EventSourceMappings"]:
        functions.update_event_source_mapping(UUID=mapping["UUID"], Enabled=enabled)


def dead_letters(app):
    return {each["source"]: each["dead_letters"] for each in app.routed("status", "--json") if each["dead_letters"]}


@pytest.mark.parametrize("commit", FORMATS.values())
def test_messages_and_dead_letters_outlast_an_upgrade(commit, tmp_path, monkeypatch):
    root = released(commit, tmp_path)
    with running_emulator() as emulator:
        with monkeypatch.context() as patch:
            patch.setenv("PYTHONPATH", str(tmp_path / "constructs"))
            app = Deployed(emulator, root)
        shipped = {each.read_bytes() for each in emulator.assembly.glob("asset.*/python/routed/runtime/dispatcher.py")}
        assert shipped == {(tmp_path / "constructs/routed/runtime/dispatcher.py").read_bytes()}

        send_everywhere(app, "kept", "until-mended")
        app.send("jobs", {"id": "once"}, key="Once")
        tick = {"id": "1", "detail-type": "Yearly", "detail": {"id": "kept", "do": "until-mended"}}
        failed = {"requestPayload": tick, "responsePayload": {"errorType": "Reject", "errorMessage": "told to"}}
        app.sqs.send_message(QueueUrl=queue_url(app.sources["schedules"].failure_queue), MessageBody=json.dumps(failed))
        eventually(lambda: dead_letters(app) == dict.fromkeys((*POLLED, "schedules"), 1) and app.held("jobs") == 0)
        set_polling(app, False)
        send_everywhere(app, "waiting", "ok")
        app.send("jobs", {"id": "once"}, key="Once")
        before = app.sources

        assert [app.finished(source, "waiting") for source in POLLED] == [[]] * len(POLLED)
        app.redeploy("common/__init__.py", "BROKEN = True", "BROKEN = False")
        set_polling(app, True)

        app.sources = app.read_sources()
        added = {"invoke": {"alias": None, "failure_queue": None}}
        assert {
            name: replace(each, archive=None, **added.get(name, {})) for name, each in app.sources.items()
        } == before
        for source in (*POLLED, "schedules"):
            assert "Redrove 1 " in app.routed("dlq", "redrive", source)
        for source in POLLED:
            eventually(lambda source=source: {"kept", "waiting"} <= set(app.finished(source)))
        eventually(lambda: app.held("jobs") == 0)
        assert (app.finished("schedules", "kept"), app.finished("jobs", "once"), dead_letters(app)) == (
            ["kept"],
            ["once"],
            {},
        )
