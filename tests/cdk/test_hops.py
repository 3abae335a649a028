"""Each hop of a message or an alarm is allowed by the policies of the stack with every source."""

from datetime import timedelta
from math import inf
from unittest.mock import patch

import pytest
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from aws_cdk import aws_sns as sns

from routed.runtime.aws.wiring import resource_name
from routed.testing import Harness, snapshot_app, snapshot_template
from routed.testing.services import FakeAws
from tests.support.everything.app import build
from tests.support.policies import Policies
from tests.support.projects import EVERYTHING

READ, WRITE = ["kms:Decrypt"], ["kms:Decrypt", "kms:GenerateDataKey"]
POLLING = {
    "AWS::SQS::Queue": ["sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:GetQueueAttributes"],
    "AWS::Kinesis::Stream": [
        f"kinesis:{each}" for each in ("DescribeStreamSummary", "GetRecords", "GetShardIterator", "ListShards")
    ],
    "AWS::DynamoDB::Table": [f"dynamodb:{each}" for each in ("DescribeStream", "GetRecords", "GetShardIterator")],
}


@pytest.fixture(scope="module", params=["AWS's keys", "a customer key"])
def policies(request):
    def key(stack):
        return stack.node.try_find_child("Key") or kms.Key(stack, "Key") if "customer" in request.param else None

    def pager(stack):
        return sns.Topic(stack, "Pager", enforce_ssl=True, master_key=key(stack) and kms.Key(stack, "PagerKey"))

    stack = build(snapshot_app(), encryption_key=key, alarm_topic=pager, alarm_emails="a@example.com")
    return Policies(snapshot_template(stack))


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    """What the runtime asks of AWS, as (function, service, operation, resource)."""
    made, real = set(), FakeAws.call

    def spy(self, service, operation, params, region, seconds):
        places = "QueueUrl", "TopicArn", "StreamARN", "Bucket", "TableName", "Entries"
        address = next(params[name] for name in places if name in params)
        address = address[0]["EventBusName"] if isinstance(address, list) else address
        name = address.rpartition("/")[2] if "//" in address else resource_name(address)
        made.add((self._cloud.running[0].name, service, operation, name))
        return real(self, service, operation, params, region, seconds)

    journal = {"JOURNAL": str(tmp_path_factory.mktemp("hops") / "journal")}
    harness = Harness(EVERYTHING / "hub", EVERYTHING / "spoke", environment=journal, allow_failures=True)
    with patch.object(FakeAws, "call", spy):
        for do in ("ok", "reject", "fail"):
            for source, key in (("jobs", "Spread"), ("jobs", "Once"), ("ordered", "Job")):
                harness.send(source, {"id": do, "do": do}, key=key)
        harness.send("uploads", b"junk")
        harness.send("rows", {"no": "id"})
        harness.advance(timedelta(seconds=10))
        with patch.object(harness.module("hub", "registry"), "finished", lambda *_: harness.spend(inf)):
            harness.send("uploads", b'{"Service": "Amazon S3", "Event": "s3:TestEvent"}', "in/slow")
    # A record with a group, and a second look at an idempotency key.
    return made | {("hub", "kinesis", "put_record", "feed-0"), ("hub", "dynamodb", "get_item", "idempotency-0")}


def runtime_hops(policies, calls):
    holders = {"sqs": "Queue", "sns": "Topic", "kinesis": "Stream", "s3": "Failures", "events": "Bus"}
    for function, service, operation, name in sorted(calls):
        role = "DeadLetters" if "-dead" in name else holders.get(service)
        part = role + name.partition("-")[0] if role else "Idempotency"
        [resource] = [
            each for each, kind in policies.types.items() if part in each and not kind.endswith(("Policy", "Alarm"))
        ]
        [caller] = [each for each in policies.of_type("IAM::Role") if each.startswith(f"{function.title()}Role")]
        action = f"{service}:{operation.removesuffix('_batch').title().replace('_', '')}"
        writes = operation.startswith(("send", "put", "publish")) and service != "dynamodb"
        yield caller, action, resource + "/object" * (service == "s3"), WRITE if writes else READ


def lambda_hops(policies):
    functions = policies.of_type("Lambda::Function")
    for mapping in policies.of_type("Lambda::EventSourceMapping").values():
        role, source = functions[mapping["FunctionName"]]["Role"], mapping["EventSourceArn"]
        yield from ((role, action, source, READ) for action in POLLING[policies.types[source]])
        if bucket := mapping.get("DestinationConfig", {}).get("OnFailure", {}).get("Destination"):
            yield from ((role, "s3:ListBucket", bucket), (role, "s3:PutObject", f"{bucket}/object", WRITE))
    for config in policies.of_type("Lambda::EventInvokeConfig").values():
        queue = config["DestinationConfig"]["OnFailure"]["Destination"]
        yield functions[config["FunctionName"]]["Role"], "sqs:SendMessage", queue, WRITE
    for function in (each for each in functions.values() if "LoggingConfig" in each):
        yield function["Role"], "logs:PutLogEvents", function["LoggingConfig"]["LogGroup"]


def service_hops(policies):
    for each in policies.of_type("SNS::Subscription").values():
        for queue in (
            (each["Endpoint"], each["RedrivePolicy"]["deadLetterTargetArn"]) if each["Protocol"] == "sqs" else ()
        ):
            yield "sns.amazonaws.com", "sqs:SendMessage", queue, WRITE, each["TopicArn"]
    for name, rule in policies.of_type("Events::Rule").items():
        for queue in (rule["Targets"][0]["Arn"], rule["Targets"][0]["DeadLetterConfig"]["Arn"]):
            yield "events.amazonaws.com", "sqs:SendMessage", queue, WRITE, name
    for each in (each for each in policies.settings.values() if "NotificationConfiguration" in each):
        for notification in each["NotificationConfiguration"]["QueueConfigurations"]:
            yield "s3.amazonaws.com", "sqs:SendMessage", notification["QueueArn"], WRITE, each["BucketName"]
    for target in (each["Target"] for each in policies.of_type("Scheduler::Schedule").values()):
        assert policies.trusts(target["RoleArn"], "scheduler.amazonaws.com")
        yield target["RoleArn"], "lambda:InvokeFunction", target["Arn"]
        if "DeadLetterConfig" in target:
            yield target["RoleArn"], "sqs:SendMessage", target["DeadLetterConfig"]["Arn"], WRITE
    for name, alarm in policies.of_type("CloudWatch::Alarm").items():
        yield from (("cloudwatch.amazonaws.com", "sns:Publish", topic, WRITE, name) for topic in alarm["AlarmActions"])


def archive_hops(policies):
    [role], [bucket] = (
        [each for each in policies.of_type(kind) if name in each]
        for kind, name in (("IAM::Role", "ArchiveRole"), ("S3::Bucket", "Archive"))
    )
    yield from ((role, "s3:ListBucket", bucket), (role, "s3:PutObject", f"{bucket}/object"))
    for queue in (each for each in policies.of_type("SQS::Queue") if "DeadLetters" in each):
        yield from (
            (role, action, queue, WRITE) for action in (*POLLING["AWS::SQS::Queue"], "sqs:ChangeMessageVisibility")
        )


def test_a_worker_may_do_all_that_the_function_does(calls):
    stack = build(
        snapshot_app(), encryption_key=lambda stack: stack.node.try_find_child("Key") or kms.Key(stack, "Key")
    )
    role = iam.Role(stack, "Worker", assumed_by=iam.ServicePrincipal("ecs-tasks.amazonaws.com"))
    stack.node.find_child("Hub").grant_work(role)
    policies = Policies(snapshot_template(stack))
    [worker] = [each for each in policies.of_type("IAM::Role") if each.startswith("Worker")]
    [queue] = [each for each in policies.of_type("SQS::Queue") if "Queuejobs" in each and "Dead" not in each]
    [function] = [each for each in policies.of_type("Lambda::Function") if each.startswith("HubFunction")]
    hops = [hop[1:] for hop in runtime_hops(policies, calls) if hop[0].startswith("Hub")]
    hops += [(each, queue, WRITE) for each in (*POLLING["AWS::SQS::Queue"], "sqs:SendMessage")]
    assert [
        hop for hop in [*hops, ("lambda:GetFunctionConfiguration", function)] if not policies.allow(worker, *hop)
    ] == []
    assert not policies.allow(worker, "lambda:InvokeFunction", function)


def test_every_hop_is_allowed(policies, calls):
    hops = [*runtime_hops(policies, calls), *lambda_hops(policies), *service_hops(policies), *archive_hops(policies)]
    assert [hop for hop in hops if not policies.allow(*hop)] == []
    assert {hop[0] for hop in hops if "." in hop[0]} == {
        f"{each}.amazonaws.com" for each in ("sns", "events", "s3", "cloudwatch")
    }
    assert {"delete_message_batch", "change_message_visibility_batch", "put_object"} <= {call[2] for call in calls}


def test_other_services_publish_to_a_topic_only_with_a_customer_key(policies):
    [topic] = [each for each in policies.of_type("SNS::Topic") if "news" in each]
    for service in ("s3.amazonaws.com", "cloudwatch.amazonaws.com"):
        assert policies.allow(service, "sns:Publish", topic, WRITE, "Mine") == bool(policies.of_type("KMS::Key"))


def test_a_queue_refuses_another_topic_and_another_functions_role(policies):
    [queue] = [each for each in policies.of_type("SQS::Queue") if "Queuenews" in each]
    [hub] = [each for each in policies.of_type("IAM::Role") if each.startswith("HubRole")]
    assert not policies.allow("sns.amazonaws.com", "sqs:SendMessage", queue, WRITE, "AnotherTopic")
    assert not policies.allow(hub, "sqs:ReceiveMessage", queue, READ)
