"""What the construct deploys for an outbox."""

import json
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import pytest
from aws_cdk import App, Duration, RemovalPolicy, Stack, Validations
from aws_cdk import aws_kms as kms
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_lambda_destinations as destinations
from aws_cdk import aws_sqs as sqs
from cdk_nag import AwsSolutionsChecks

from routed.cdk import RoutedFunction, SynthError
from routed.testing import Harness, snapshot_app, snapshot_routes, snapshot_template
from routed.testing.services import FakeAws
from tests.support.policies import Policies
from tests.support.projects import allowed, function_folder, one, properties, resources, routes

DYNAMO = """
from routed.outbox import DynamoOutbox
r.outbox(DynamoOutbox())
out = r.publishes(Topic("out", fifo=True), "K", Item)
def later(item: Item): out.send(item, delay=int(item.id), name=None if item.id == "1" else item.id)
r.register("K", later, source=Queue("NAME"))
r.register("Now", lambda item: out.send(item), Item, source=Queue("NAME"))
"""
SQL = """
from routed.outbox import SqlOutbox
def transaction(): yield
r.provide(int, transaction, scope="message")
r.outbox(SqlOutbox(int))
r.publishes(Topic("out"), "K", Item)
""" + routes('Queue("q")')
INVOKE = '\nr.register("Call", handle, source=Invoke())'
SCHEDULE = '\nr.register("Tick", lambda: None, source=Schedule("rate(1 day)"))'


def asynchronous_settings(template):
    """Return the EventInvokeConfigs by the name of their alias."""
    aliases = resources(template, "Lambda::Alias")
    found = {}
    for config in properties(template, "Lambda::EventInvokeConfig"):
        name = config["Qualifier"]
        if not isinstance(name, str):  # CDK cuts it out of the alias's ARN.
            [name] = [each["Properties"]["Name"] for id, each in aliases.items() if f'"{id}"' in json.dumps(name)]
        assert name not in found
        found[name] = config
    return found


def failure_destination(config):
    return config["DestinationConfig"]["OnFailure"]["Destination"]


def test_a_function_without_an_outbox_gains_nothing(add, stack):
    add(routes('Queue("q")') + '\nr.publishes(Topic("out"), "K", Item, when="success")')
    assert "outbox" not in json.dumps(snapshot_template(stack)).lower()
    assert 'to topic "out", on success' in snapshot_routes(stack)


def test_a_sql_outbox_gets_a_sweep_and_alarms_but_no_table(add, stack):
    add(SQL, sweep_every=Duration.minutes(5), alias="live")
    template = snapshot_template(stack)
    sweep = one(template, "Scheduler::Schedule")
    assert sweep["ScheduleExpression"] == "rate(5 minutes)"
    assert json.loads(sweep["Target"]["Input"]) == {"routed_outbox": {"do": "sweep"}}
    assert resources(template, "DynamoDB::Table") == {}
    assert '\\"stack\\":\\"Test\\"' in json.dumps(one(template, "Lambda::Function")["Environment"])

    overdue, silent = (one(template, "CloudWatch::Alarm", name) for name in ("OutboxOverdue", "OutboxNotSwept"))
    assert (overdue["MetricName"], overdue["Statistic"], overdue["Threshold"]) == ("OutboxOverdue", "Maximum", 900)
    assert (silent["MetricName"], silent["TreatMissingData"]) == ("OutboxOverdue", "breaching")


def test_a_stacks_functions_share_one_table_which_is_retained(add, stack):
    first = add(DYNAMO.replace("NAME", "a"), "A", removal_policy=RemovalPolicy.DESTROY)
    second = add(DYNAMO.replace("NAME", "b"), "B")
    assert first.outbox_table is second.outbox_table
    [(logical_id, table)] = resources(snapshot_template(stack), "DynamoDB::Table").items()
    assert logical_id == "RoutedOutboxE1370FBC"  # Deployed stacks depend on it, and no function's name is in it.
    assert table["DeletionPolicy"] == "RetainExceptOnCreate"
    assert "TimeToLiveSpecification" not in table["Properties"]


@pytest.mark.parametrize("has_key", [False, True])
def test_the_role_may_make_each_call_of_the_outbox_and_no_other(add, stack, tmp_path, has_key):
    add(DYNAMO.replace("NAME", "q"), encryption_key=kms.Key(stack, "Key") if has_key else None)
    needed, real = set(), FakeAws.call

    def spy(self, service, operation, params, region, seconds):
        if operation == "transact_write_items":  # Each action needs the right of its own call.
            needed.update((f"{kind}Item", "") for action in params["TransactItems"] for kind in action)
        elif service == "dynamodb":
            needed.add(
                (operation.title().replace("_", ""), f"/index/{params['IndexName']}" if "IndexName" in params else "")
            )
        return real(self, service, operation, params, region, seconds)

    harness = Harness(tmp_path / "f")
    with patch.object(FakeAws, "call", spy):
        harness.send("q", {"id": "1"}, {"id": "2"}, key="K")
        harness.send("q", {"id": "3"}, key="Now")
        harness.advance(timedelta(minutes=1))
    assert len(harness.published("out")) == 3

    template = snapshot_template(stack)
    policies = Policies(template)
    [role], [table] = (
        [name for name in policies.types if name.startswith(start)] for start in ("FRole", "RoutedOutbox")
    )
    for action, suffix in needed:
        assert policies.allow(role, f"dynamodb:{action}", table + suffix, ["kms:Decrypt"]), action
    assert len([right for right in allowed(template) if right[0].startswith("dynamodb:")]) == len(needed)
    [sweep] = policies.of_type("Scheduler::Schedule").values()
    assert policies.trusts(sweep["Target"]["RoleArn"], "scheduler.amazonaws.com")
    assert policies.allow(sweep["Target"]["RoleArn"], "lambda:InvokeFunction", sweep["Target"]["Arn"])


@pytest.mark.parametrize(
    ("more", "props"),
    [("", {}), (INVOKE, {"alias": "live", "retry_attempts": 1}), (INVOKE + SCHEDULE, {"alias": "live"})],
    ids=["alone", "invoke", "schedule"],
)
def test_cdk_nag_and_cfn_lint_find_nothing(add, tmp_path, more, props):
    app = App(outdir=str(tmp_path / "out"), context={"aws:cdk:bundling-stacks": []})
    add(DYNAMO.replace("NAME", "q") + more, scope=Stack(app, "Test"), **props)
    checks = AwsSolutionsChecks(app)
    Validations.of(app).add_plugins(checks)
    app.synth()
    assert [violation.rule_name for violation in checks.validate_scope(app).violations] == []
    command = [
        Path(sys.executable).with_name("cfn-lint"),
        "--non-zero-exit-code",
        "error",
        tmp_path / "out/Test.template.json",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("code", "every", "said"),
    [
        (SQL, Duration.seconds(90), "1 to 10 whole minutes"),
        (SQL, Duration.hours(1), "1 to 10 whole minutes"),
        (SQL, timedelta(minutes=1), "must be a Duration"),
        (routes('Queue("q")'), Duration.minutes(1), "the registry has none"),
        (
            SQL.replace("r.outbox(SqlOutbox(int))", "def f(item: Item, n: int): ...\nr.register('F', f)"),
            None,
            "Say when",
        ),
    ],
)
def test_mistakes_stop_the_synth(add, code, every, said):
    with pytest.raises(SynthError, match=said):
        add(code, sweep_every=every)


def test_functions_that_share_the_table_need_the_same_key(add, stack):
    code = "from routed.outbox import DynamoOutbox\nr.outbox(DynamoOutbox())\n"
    add(code + routes('Queue("a")'), "A")
    with pytest.raises(
        SynthError, match="the outbox's table is shared with a function that has another encryption_key"
    ):
        add(code + routes('Queue("b")'), "B", encryption_key=kms.Key(stack, "Key"))


@pytest.mark.parametrize("alias", [None, "live"])
@pytest.mark.parametrize("more", ["", INVOKE, SCHEDULE, INVOKE + SCHEDULE], ids=["alone", "invoke", "schedule", "both"])
def test_a_failed_sweep_is_neither_retried_nor_kept(add, stack, more, alias):
    add(SQL + more, alias=alias, sweep_every=Duration.minutes(2))
    template = snapshot_template(stack)
    [alias_id] = [name for name in resources(template, "Lambda::Alias") if name.startswith("FOutbox")]
    [config_id] = [name for name in resources(template, "Lambda::EventInvokeConfig") if name.startswith("FOutbox")]
    [sweep] = [each for name, each in resources(template, "Scheduler::Schedule").items() if name.startswith("FOutbox")]
    assert sweep["Properties"]["Target"]["Arn"] == {"Ref": alias_id}
    assert config_id in sweep["DependsOn"]

    settings = asynchronous_settings(template)["routed-sweep"]
    assert settings["MaximumRetryAttempts"] == 0
    assert settings["MaximumEventAgeInSeconds"] == 120
    assert "DestinationConfig" not in settings
    assert "DeadLetterConfig" not in one(template, "Lambda::Function")


@pytest.mark.parametrize(
    "props",
    [{}, {"provisioned_concurrency": 2}, {"snap_start": lambda_.SnapStartConf.ON_PUBLISHED_VERSIONS}],
    ids=["plain", "provisioned", "snap start"],
)
def test_the_sweep_follows_the_alias_of_the_handlers(add, stack, props):
    add(SQL, alias="live", **props)
    aliases = resources(snapshot_template(stack), "Lambda::Alias")
    [live], [sweep] = ([name for name in aliases if name.startswith(start)] for start in ("FAlias", "FOutbox"))
    assert aliases[sweep]["Properties"]["FunctionVersion"] == aliases[live]["Properties"]["FunctionVersion"]
    assert live in aliases[sweep]["DependsOn"]
    assert "ProvisionedConcurrencyConfig" not in aliases[sweep]["Properties"]


def test_without_an_alias_the_sweep_runs_the_latest_code(add, stack):
    add(SQL)
    assert one(snapshot_template(stack), "Lambda::Alias")["FunctionVersion"] == "$LATEST"


@pytest.mark.parametrize("has_own_settings", [False, True])
def test_every_other_failed_call_is_still_kept(add, stack, has_own_settings):
    own = {"retry_attempts": 1, "on_success": destinations.SqsDestination(sqs.Queue(stack, "Done"))}
    function = add(SQL + INVOKE, alias="live", **(own if has_own_settings else {}))
    template = snapshot_template(stack)
    queue = stack.resolve(function.dead_letter_queues["invoke"].queue_arn)
    settings = asynchronous_settings(template)
    assert "DestinationConfig" not in settings.pop("routed-sweep")
    assert settings.keys() == {"$LATEST", "live", "routed-invoke"}
    for config in settings.values():
        assert failure_destination(config) == queue
        assert config.get("MaximumRetryAttempts") == (1 if has_own_settings else None)
        assert ("OnSuccess" in config["DestinationConfig"]) == has_own_settings
    assert ("sqs:SendMessage", json.dumps(queue)) in allowed(template)
    assert "DestinationFailures" in function.alarms
    assert "DeadLetterErrors" not in function.alarms


def test_a_stream_and_callers_share_the_alarm_for_destinations(add):
    function = add(SQL + INVOKE + '\nr.register("Row", handle, source=Stream("s"))')
    assert "DestinationFailures" in function.alarms


def test_the_users_failure_destination_gets_no_sweeps(add, stack):
    add(SQL, on_failure=destinations.SqsDestination(sqs.Queue(stack, "Own")))
    template = snapshot_template(stack)
    assert "DestinationConfig" not in asynchronous_settings(template)["routed-sweep"]
    first, second = resources(template, "Lambda::EventInvokeConfig").items()
    assert first[0] in second[1]["DependsOn"]  # Lambda can refuse two at once.


@pytest.mark.parametrize(
    ("before", "kind"),
    [(routes('Queue("q")'), "SQS::Queue"), (SQL + SCHEDULE, "Lambda::EventInvokeConfig")],
    ids=["adding an outbox", "removing a schedule"],
)
def test_a_change_replaces_no_failure_queue_and_no_settings(tmp_path, before, kind):
    def logical_ids(code, folder):
        stack = Stack(snapshot_app(), "Test")
        RoutedFunction(stack, "F", entry=function_folder(tmp_path / folder, code + INVOKE), alias="live")
        return resources(snapshot_template(stack), kind).keys()

    assert logical_ids(before, "before") <= logical_ids(SQL, "after")


@pytest.mark.parametrize(
    ("props", "said"),
    [
        ({"alias": "routed-sweep"}, 'alias="routed-sweep" is taken by the sweep'),
        ({"alias": "live", "provisioned_concurrency": 2, "reserved_concurrent_executions": 2}, "throttle every sweep"),
    ],
)
def test_an_alias_may_not_stand_in_the_way_of_the_sweep(add, props, said):
    with pytest.raises(SynthError, match=said):
        add(SQL, **props)
