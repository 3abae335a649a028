"""Queues with their dead-letter queues and mappings, for every queue-backed kind."""

from typing import Any

from aws_cdk import Duration
from aws_cdk import aws_iam as iam
from aws_cdk import aws_sqs as sqs
from constructs import Construct

from routed.cdk.ids import construct_id
from routed.cdk.internals import keep
from routed.cdk.site import Site
from routed.plan.consumer import DEAD_LETTER_RETENTION_DAYS, QUEUE_RETENTION_DAYS, Consumer
from routed.registry.sources import Queue
from routed.runtime.batching import SQS_BYTES


def new_queue(
    site: Site,
    scope: Construct,
    identifier: str,
    *,
    fifo: bool = False,
    days: int = DEAD_LETTER_RETENTION_DAYS,
    **props: Any,
) -> sqs.Queue:
    return sqs.Queue(
        scope,
        identifier,
        fifo=fifo or None,
        retention_period=Duration.days(days),
        max_message_size_bytes=SQS_BYTES,
        encryption=sqs.QueueEncryption.KMS if site.key else sqs.QueueEncryption.SQS_MANAGED,
        encryption_master_key=site.key,
        enforce_ssl=True,
        **props,
    )


def queue_with_dead_letters(
    site: Site, scope: Construct, name: str, fifo: bool, consumer: Consumer | None
) -> sqs.Queue:
    """Without a consumer, the one that comes later calls `fit`."""
    dead_letters = new_queue(site, scope, construct_id("DeadLetters", name), fifo=fifo)
    return new_queue(
        site,
        scope,
        construct_id("Queue", name),
        fifo=fifo,
        days=QUEUE_RETENTION_DAYS,
        visibility_timeout=consumer and Duration.seconds(consumer.visibility),
        dead_letter_queue=sqs.DeadLetterQueue(
            queue=dead_letters, max_receive_count=consumer.max_attempts if consumer else Queue.max_attempts
        ),
    )


def fit(queue: sqs.Queue, consumer: Consumer) -> None:
    resource = queue.node.default_child
    assert isinstance(resource, sqs.CfnQueue)
    assert queue.dead_letter_queue is not None
    resource.visibility_timeout = consumer.visibility
    target = queue.dead_letter_queue.queue.queue_arn
    resource.redrive_policy = {"deadLetterTargetArn": target, "maxReceiveCount": consumer.max_attempts}


def buffer(
    site: Site, consumer: Consumer, service: str, account: str, source_arn: str | None
) -> tuple[sqs.IQueue, sqs.IQueue]:
    """A polled queue of this function, and its dead-letter queue, both of which `service` may send to."""
    queue = queue_with_dead_letters(site, site.scope, consumer.source.name, consumer.fifo, consumer)
    keep(queue, site.removal_policy)
    assert queue.dead_letter_queue is not None
    pair = queue, queue.dead_letter_queue.queue
    conditions: dict[str, Any] = {"ArnEquals": {"aws:SourceArn": source_arn}} if source_arn else {}
    if service != "sns.amazonaws.com":  # A bucket's ARN names no account, and rules are too many to list.
        conditions["StringEquals"] = {"aws:SourceAccount": account}
    for each in pair:
        each.add_to_resource_policy(
            iam.PolicyStatement(
                principals=[iam.ServicePrincipal(service)],
                actions=["sqs:SendMessage"],
                resources=[each.queue_arn],
                conditions=conditions,
            )
        )
    site.let_service_encrypt(service, account)
    poll(site, consumer, queue, construct_id("Mapping", "queue", consumer.source.name))
    return pair


def poll(site: Site, consumer: Consumer, queue: sqs.IQueue, mapping_id: str) -> None:
    name, arn = consumer.source.name, queue.queue_arn
    site.scope.queues[name] = queue
    site.polled[name] = queue.queue_name
    site.access.allow(
        arn, "sqs:ChangeMessageVisibility", "sqs:DeleteMessage", "sqs:GetQueueAttributes", "sqs:ReceiveMessage"
    )
    site.access.allow_key(queue.encryption_master_key)
    site.alarms.for_queue(consumer, queue)
    if redrive := getattr(queue, "dead_letter_queue", None):
        use_dead_letter_queue(site, consumer, redrive.queue)
    site.add_mapping(consumer, mapping_id, arn, max_concurrency=consumer.option("max_concurrency"))


def use_dead_letter_queue(site: Site, consumer: Consumer, queue: sqs.IQueue) -> None:
    site.scope.dead_letter_queues[consumer.source.name] = queue
    site.access.allow(queue.queue_arn, "sqs:SendMessage")
    site.access.allow_key(queue.encryption_master_key, write=True)
    site.alarms.for_dead_letter_queue(consumer, queue)
