import json

import pytest
from aws_cdk import CfnParameter, Duration, RemovalPolicy, Stack
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_events as events
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kinesis as kinesis
from aws_cdk import aws_kms as kms
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_s3 as s3
from aws_cdk import aws_sns as sns
from aws_cdk import aws_sqs as sqs

from routed.testing import snapshot_app
from routed.testing import snapshot_template as template_of
from tests.support.projects import allowed, one, properties, resources, routes

MAPPING = "Lambda::EventSourceMapping"


def test_a_queue_and_its_function_have_the_safe_defaults(stack, add):
    function = add(routes('Queue("orders", batch_size=20, batch_window=5, max_attempts=3, max_concurrency=4)'))
    template = template_of(stack)

    queue, dead = one(template, "SQS::Queue", "Queueorders"), one(template, "SQS::Queue", "DeadLetters")
    assert (queue["VisibilityTimeout"], queue["RedrivePolicy"]["maxReceiveCount"]) == (185, 50)
    assert queue["MessageRetentionPeriod"] < dead["MessageRetentionPeriod"] == 14 * 86400
    assert (queue["SqsManagedSseEnabled"], "QueueName" in queue) == (True, False)
    assert {
        "BatchSize": 20,
        "ScalingConfig": {"MaximumConcurrency": 4},
        "FunctionResponseTypes": ["ReportBatchItemFailures"],
    }.items() <= one(template, MAPPING).items()
    assert {"Runtime": "python3.14", "Architectures": ["arm64"], "Timeout": 30, "MemorySize": 512}.items() <= one(
        template, "Lambda::Function"
    ).items()
    assert (
        stack.resolve(function.dead_letter_queues["orders"].queue_arn) == queue["RedrivePolicy"]["deadLetterTargetArn"]
    )


def test_a_stream_checkpoints_and_keeps_its_failures_in_s3(stack, add):
    function = add(routes('Stream("clicks", shards=None)'))
    template = template_of(stack)
    assert one(template, "Kinesis::Stream")["StreamModeDetails"] == {"StreamMode": "ON_DEMAND"}
    assert {
        "StartingPosition": "TRIM_HORIZON",
        "BisectBatchOnFunctionError": True,
        "MaximumRetryAttempts": -1,
        "MaximumRecordAgeInSeconds": 82_800,
        "FunctionResponseTypes": ["ReportBatchItemFailures"],
        "DestinationConfig": {
            "OnFailure": {"Destination": stack.resolve(function.failure_buckets["clicks"].bucket_arn)}
        },
    }.items() <= one(template, MAPPING).items()


def test_schedules_are_set_overridden_and_disabled_by_the_construct(stack, add):
    expression = CfnParameter(stack, "Expression").value_as_string
    add(
        """
        r.register("Own", lambda: None, source=Schedule("cron(0 2 * * ? *)", "Europe/London", max_attempts=2))
        r.register("Overridden", handle, source=Schedule("rate(1 day)", max_attempts=2))
        r.register("Placed", handle)
        scheduled_registry = {"Token": (handle, None), "Off": (handle, None)}
        """,
        schedules={"Overridden": "rate(2 days)", "Placed": "rate(1 hour)", "Token": expression, "Off": None},
    )
    template = template_of(stack)
    found = {
        json.loads(each["Target"]["Input"])["detail-type"]: (
            each["ScheduleExpression"],
            each["ScheduleExpressionTimezone"],
        )
        for each in properties(template, "Scheduler::Schedule")
    }
    assert found == {
        "Own": ("cron(0 2 * * ? *)", "Europe/London"),
        "Overridden": ("rate(2 days)", "UTC"),
        "Placed": ("rate(1 hour)", "UTC"),
        "Token": ({"Ref": "Expression"}, "UTC"),
    }
    [failures], [(name, config)] = (
        resources(template, "SQS::Queue"),
        resources(template, "Lambda::EventInvokeConfig").items(),
    )
    assert config["Properties"]["MaximumRetryAttempts"] == 1
    assert failures in json.dumps(config["Properties"]["DestinationConfig"]["OnFailure"])
    assert all(name in each["DependsOn"] for each in resources(template, "Scheduler::Schedule").values())


def test_awkward_names_make_distinct_resources_and_keys_arrive_intact(stack, add):
    keys = [
        "k" * 200,
        "k" * 199 + "j",
        'it\'s "quoted"',
        "größe",
        "grüße",
        "<aws.scheduler.attempt-number>",
        "${Token[x.1]} {{resolve:ssm:x}}",
    ]
    schedules = [f"r.register({key!r}, handle, source=Schedule('rate(1 day)', detail=[{key!r}]))" for key in keys]
    add("\n".join([routes(*(f'Queue("{name}")' for name in ("a.b", "a-b", "A_b", "a/b", "a--b"))), *schedules]))
    template = template_of(stack)
    inputs = [each["Target"]["Input"] for each in properties(template, "Scheduler::Schedule")]
    assert sorted((json.loads(each)["detail-type"], *json.loads(each)["detail"]) for each in inputs) == sorted(
        zip(keys, keys, strict=True)
    )
    assert all(each.count("<aws.") == 2 and "{{" not in each for each in inputs)
    assert len(resources(template, MAPPING)) == 5
    assert all(name.isalnum() and name.isascii() and len(name) <= 255 for name in template["Resources"])


@pytest.mark.parametrize("source", ['Queue("x", max_attempts=2)', 'Topic("x")', 'Stream("x")', 'Event("s", "K", "x")'])
def test_a_publisher_and_its_consumer_share_a_resource_in_either_order(add, source):
    def synthesized(order):
        stack = Stack(snapshot_app(), "Test")
        steps = [
            lambda: add(
                routes(source), "Consumer", stack, timeout=Duration.seconds(100), removal_policy=RemovalPolicy.DESTROY
            ),
            lambda: add(routes('Schedule("rate(1 day)")') + f'\nr.publishes({source}, "K", Item)', "Producer", stack),
        ]
        for step in steps[::order]:
            step()
        return template_of(stack)

    template = synthesized(1)
    assert template == synthesized(-1)
    shared = {name: each for name, each in template["Resources"].items() if name.startswith("Routed")}
    holders = [each for each in shared.values() if each["Type"].startswith(("AWS::SQS", "AWS::Kinesis"))]
    assert all(each["DeletionPolicy"] == "RetainExceptOnCreate" for each in holders)
    on_shared = {action for action, resource in allowed(template, "Producer") if '"Routed' in resource}
    assert on_shared in (
        {"sqs:SendMessage"},
        {"sns:Publish"},
        {"kinesis:PutRecord", "kinesis:PutRecords"},
        {"events:PutEvents"},
    )
    [schedule] = resources(template, "Scheduler::Schedule").values()
    assert {*resources(template, "SNS::Subscription"), *resources(template, "Events::Rule")} <= set(
        schedule["DependsOn"]
    )


def test_buffered_sources_send_what_they_cannot_deliver_to_the_dead_letter_queue(stack, add):
    function = add(routes('Topic("news")', 'Event("shop", "K")'))
    template = template_of(stack)
    subscription, rule = one(template, "SNS::Subscription"), one(template, "Events::Rule")
    arns = {name: stack.resolve(queue.queue_arn) for name, queue in function.dead_letter_queues.items()}
    assert (subscription["RedrivePolicy"], "RawMessageDelivery" in subscription) == (
        {"deadLetterTargetArn": arns["news"]},
        False,
    )
    assert rule["EventPattern"] == {"source": ["shop"], "detail-type": ["K"]}
    assert rule["Targets"][0]["DeadLetterConfig"] == {"Arn": arns["eventbridge"]}
    senders = [each["PolicyDocument"]["Statement"][1] for each in properties(template, "SQS::QueuePolicy")]
    assert (
        sorted(each["Principal"]["Service"] for each in senders if each["Condition"])
        == ["events.amazonaws.com"] * 2 + ["sns.amazonaws.com"] * 2
    )


def test_blob_prefixes_collapse_and_functions_share_one_notifier(stack, add):
    add(routes('Blob("b", "a/")', 'Blob("b", "a/b/")'), "One")
    add(routes('Blob("b", "my files/", ".csv")'), "Other")
    [notifier] = [
        each["Properties"] for each in template_of(stack)["Resources"].values() if each["Type"].startswith("Custom")
    ]
    filters = [
        {rule["Name"]: rule["Value"] for rule in each["Filter"]["Key"]["FilterRules"]}
        for each in notifier["NotificationConfiguration"]["QueueConfigurations"]
    ]
    assert (filters, notifier["Managed"]) == ([{"prefix": "a/"}, {"prefix": "my+files/", "suffix": ".csv"}], False)


def owned(scope, key):
    dead = sqs.DeadLetterQueue(queue=sqs.Queue(scope, "Dead"), max_receive_count=3)
    return {
        "q": sqs.Queue(
            scope, "Q", visibility_timeout=Duration.minutes(3), dead_letter_queue=dead, encryption_master_key=key
        ),
        "t": sns.Topic(scope, "T", master_key=key),
        "s": kinesis.Stream(scope, "S", encryption_key=key),
        "b": s3.Bucket(scope, "B", encryption_key=key),
        "e": events.EventBus(scope, "E"),
        "c": dynamodb.TableV2(
            scope,
            "C",
            partition_key={"name": "id", "type": dynamodb.AttributeType.STRING},
            dynamo_stream=dynamodb.StreamViewType.NEW_IMAGE,
        ),
    }


def imported(scope, key):
    at = "us-east-1:111122223333"
    table = {
        "table_arn": f"arn:aws:dynamodb:{at}:table/c",
        "table_stream_arn": f"arn:aws:dynamodb:{at}:table/c/stream/1",
    }
    return {
        "q": sqs.Queue.from_queue_arn(scope, "Q", f"arn:aws:sqs:{at}:q"),
        "t": sns.Topic.from_topic_arn(scope, "T", f"arn:aws:sns:{at}:t"),
        "s": kinesis.Stream.from_stream_arn(scope, "S", f"arn:aws:kinesis:{at}:stream/s"),
        "b": s3.Bucket.from_bucket_name(scope, "B", "some-bucket"),
        "e": events.EventBus.from_event_bus_name(scope, "E", "e"),
        "c": dynamodb.Table.from_table_attributes(scope, "C", **table),
    }


@pytest.mark.parametrize(("make", "elsewhere"), [(owned, False), (owned, True), (imported, False)])
def test_every_kind_can_be_supplied_under_one_customer_key_without_a_cycle(stack, add, make, elsewhere):
    scope = Stack(stack.node.root, "Other") if elsewhere else stack
    key = kms.Key(scope, "Key")
    supplied = make(scope, key)
    declared = 'Queue("q")', 'Topic("t")', 'Stream("s")', 'Blob("b")', 'Event("x", "K", "e")', 'Change("c")'
    published = "".join(f'\nr.publishes({each}, "K", Item)' for each in declared if each[0] in "QTSE")
    function = add(
        routes(*declared) + published,
        sources=supplied,
        encryption_key=key,
        role=iam.Role(scope, "R", assumed_by=iam.ServicePrincipal("lambda.amazonaws.com")),
    )
    template = template_of(stack)

    assert (function.queues["q"], function.streams["s"], function.tables["c"]) == (
        supplied["q"],
        supplied["s"],
        supplied["c"],
    )
    assert len(resources(template, MAPPING)) == 6
    assert not [
        name
        for name, each in template["Resources"].items()
        if name.startswith(("RoutedQueue", "RoutedTopic", "RoutedStream", "RoutedBu"))
    ]
    assert one(template, MAPPING, "change")["FilterCriteria"] == {"Filters": [{"Pattern": '{"eventName": ["INSERT"]}'}]}
    assert {"kms:Decrypt", "kms:GenerateDataKey"} <= {action for action, _ in allowed(template, "FPolicy")}
    assert all(
        f"{each}.amazonaws.com" in json.dumps(one(template_of(scope), "KMS::Key")) for each in ("sns", "s3", "events")
    )


def test_the_construct_takes_a_vpc_layers_and_grants_like_any_function(stack, add):
    vpc = ec2.Vpc(stack, "Vpc", max_azs=1)
    layer = lambda_.LayerVersion.from_layer_version_arn(stack, "L", "arn:aws:lambda:us-east-1:111122223333:layer:l:1")
    function = add(
        routes("Invoke()"),
        vpc=vpc,
        layers=[layer],
        tracing=lambda_.Tracing.ACTIVE,
        reserved_concurrent_executions=3,
        architecture=lambda_.Architecture.X86_64,
    )
    s3.Bucket(stack, "Bucket").grant_put(function)
    ec2.SecurityGroup(stack, "Database", vpc=vpc).connections.allow_from(function, ec2.Port.tcp(5432))
    template = template_of(stack)

    found = one(template, "Lambda::Function")
    assert (
        len(found["Layers"]),
        found["ReservedConcurrentExecutions"],
        found["TracingConfig"],
        found["Architectures"],
    ) == (2, 3, {"Mode": "Active"}, ["x86_64"])
    assert {"s3:PutObject", "xray:PutTraceSegments", "ec2:CreateNetworkInterface"} <= {
        action for action, _ in allowed(template)
    }
    assert one(template, "EC2::SecurityGroupIngress")["FromPort"] == 5432


def test_an_immutable_role_is_left_alone(stack, add):
    add(routes('Queue("q")'), role=iam.Role.from_role_name(stack, "R", "locked", mutable=False))
    template = template_of(stack)
    assert (resources(template, "IAM::Policy"), "FPolicy" in json.dumps(template)) == ({}, False)


def test_a_queue_that_a_publisher_made_is_configured_for_its_consumer_in_another_stack(stack, add):
    producer = add(routes("Invoke()") + '\nr.publishes(Queue("q"), "K", Item)', "Producer")
    add(
        routes('Queue("q", max_attempts=2)'),
        "Consumer",
        Stack(stack.node.root, "Other"),
        sources={"q": producer.queues["q"]},
        timeout=Duration.seconds(60),
    )
    queue = one(template_of(stack), "SQS::Queue", "Queueq")
    assert (queue["VisibilityTimeout"], queue["RedrivePolicy"]["maxReceiveCount"]) == (360, 50)


def test_a_bus_imported_by_arn_is_not_confused_with_a_local_bus_of_the_same_name(stack, add):
    arn = "arn:aws:events:us-east-1:222222222222:event-bus/default"
    add(routes('Event("s", "K", "central")'), sources={"central": events.EventBus.from_event_bus_arn(stack, "B", arn)})
    assert one(template_of(stack), "Events::Rule")["EventBusName"] == arn


def test_alarms_cover_every_way_to_lose_a_message_and_say_what_to_do(stack, add):
    topic = sns.Topic(stack, "Pager")
    function = add(
        routes('Queue("q")', 'Stream("s")', 'Schedule("rate(1 day)")'), alarm_topic=topic, dashboard=True, metrics=True
    )
    assert add(routes('Queue("other")'), "Quiet", alarms=False).alarms == {}
    template = template_of(stack)

    assert sorted(function.alarms) == [
        *("DestinationFailures", "Errors", "Failures", "IteratorAge", "Recursion", "Throttles"),
        *(
            "q/DeadLetters",
            "q/OldestMessage",
            "s/DeadLetters",
            "s/NotPolled",
            "s/RetriesExhausted",
            "schedules/DeadLetters",
        ),
    ]
    assert all(
        each["AlarmActions"] == [stack.resolve(topic.topic_arn)] for each in properties(template, "CloudWatch::Alarm")
    )
    assert (
        "routed dlq redrive q --stack Test"
        in one(template, "CloudWatch::Alarm", "DeadLettersAlarmq")["AlarmDescription"]
    )
    assert "Duration by route" in json.dumps(one(template, "CloudWatch::Dashboard"))


@pytest.mark.parametrize(
    "registrations",
    [
        'for n in range(60):\n r.register(f"E{n}", handle, source=Event("s", f"E{n}"))\n'
        ' r.register(f"S{n}", handle, source=Schedule("rate(1 day)"))',
        'for n in range(25): r.register("K", handle, source=Queue(f"some-queue-{n}"))',
    ],
    ids=["120 routes", "25 queues"],
)
def test_a_large_function_is_deployable(stack, add, registrations):
    add(registrations)
    template = template_of(stack)
    assert len(template["Resources"]) < 500
    assert not resources(template, "Lambda::Permission")
    assert max(len(each["PolicyDocument"]["Statement"]) for each in properties(template, "SQS::QueuePolicy")) == 2 - (
        "Queue(" in registrations
    )


def test_functions_with_the_same_dependencies_share_a_layer_within_a_stack_only(stack, add):
    other = Stack(stack.node.root, "Other")
    one, two, three = add(routes("Invoke()"), "A"), add(routes("Invoke()"), "B"), add(routes("Invoke()"), "C", other)
    idempotent = add('r.register("K", handle, idempotent=True)', "D")
    assert one.layer is two.layer is idempotent.layer
    assert one.layer is not three.layer
    assert (one.idempotency_table, len(resources(template_of(stack), "DynamoDB::Table"))) == (None, 1)
