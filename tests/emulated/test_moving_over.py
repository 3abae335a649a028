"""A team's five functions, moved over by app.py alone, onto queues that exist and hold a backlog."""

import json
import shutil

import pytest

from routed.cli.emulator import running_emulator
from tests.support.deployed import Deployed, eventually
from tests.support.projects import ROOT

pytestmark = pytest.mark.emulator
BACKLOG = {
    "orders": [({"order_id": str(n)}, "Order.Placed") for n in range(5)] + [({"order_id": None}, "Order.Placed")],
    "imports": [([{"type": "Row.Imported", "sku": sku} for sku in "ab"], "Not.This"), ({"type": "Row.Lost"}, None)],
    "alerts": [({"event_type": "disk", "host": "h1"}, None), ({"event_type": "cpu", "host": "h2"}, "Alert.Raised")],
    "accounts": [({"event_type": "Account.Closed", "account_id": "7"}, None)],
}
HANDLED = {*(f"order:{n}" for n in range(5)), "row:a", "row:b", "alert:disk:h1", "alert:cpu:h2", "account:7"}


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    folder = tmp_path_factory.mktemp("existing")
    root = shutil.copytree(
        ROOT / "tests/support/existing", folder / "app", ignore=shutil.ignore_patterns("__pycache__")
    )
    (root / "node_modules").symlink_to(ROOT / "node_modules")
    (folder / "journal").touch()
    with running_emulator() as emulator:
        sqs = emulator.client("sqs")
        for stage, (name, messages) in ((stage, each) for stage in ("dev", "prod") for each in BACKLOG.items()):
            sqs.create_queue(QueueName=f"{stage}-{name}-dlq")
            target = f"arn:aws:sqs:{emulator.region}:{emulator.account}:{stage}-{name}-dlq"
            policy = {"RedrivePolicy": json.dumps({"deadLetterTargetArn": target, "maxReceiveCount": 50})}
            url = sqs.create_queue(QueueName=f"{stage}-{name}", Attributes=policy)["QueueUrl"]
            for body, key in messages:
                attributes = {"event_type": {"DataType": "String", "StringValue": key}} if key else {}
                sqs.send_message(QueueUrl=url, MessageBody=json.dumps(body), MessageAttributes=attributes)
        yield Deployed(emulator, root, "prod")


def handled(app, stage):
    """What, by the function's version."""
    return dict(line.split() for line in app.finished(stage))


def test_no_registry_or_handler_knows_this_package():
    files = [each for each in (ROOT / "tests/support/existing").rglob("*.py") if each.name != "app.py"]
    assert (len(files), [each for each in files if "from routed" in each.read_text()]) == (7, [])


def test_the_backlog_is_handled_in_both_stages(app):
    eventually(lambda: set(handled(app, "dev")) == set(handled(app, "prod")) == HANDLED)


def test_what_cannot_be_handled_is_in_the_teams_own_dead_letter_queues(app):
    def listed():
        return [(each["function"], each["key"]) for each in app.routed("dlq", "list", "-s", "prod", "--json")]

    eventually(lambda: listed() == [("Imports", "Row.Lost"), ("Orders", "Order.Placed")])


def test_each_stage_has_its_own_settings(app):
    mappings = app.emulator.client("lambda").list_event_source_mappings()["EventSourceMappings"]
    about = {
        (each["EventSourceArn"].split(":")[-1].split("-")[0], each["BatchSize"], each["FunctionArn"].endswith(":live"))
        for each in mappings
    }
    assert about == {("dev", 2, False), ("prod", 10, True)}
    states = [each["State"] for each in app.emulator.client("scheduler").list_schedules()["Schedules"]]
    assert states.count("DISABLED") == 2


def test_the_command_fires_a_disabled_schedule_and_goes_through_the_alias(app):
    for stage in ("dev", "prod"):
        app.routed("fire", "Report.Daily", "-s", stage)
    app.routed("fire", "Accounts.Sweep", "-s", "dev")
    report = f"report:Report.Daily:{app.emulator.region}"
    assert (handled(app, "dev")[report], handled(app, "prod")[report]) == ("$LATEST", "1")
    assert "sweep" in handled(app, "dev")


def test_the_command_writes_the_key_where_the_stage_reads_it(app):
    app.routed("send", "default", "Row.Imported", "-", "-s", "prod", "--function", "Imports", typed='{"sku": "c"}')
    eventually(lambda: "row:c" in handled(app, "prod"))
