"""Topic: a topic, and for each consumer a subscription and a buffer queue."""

from collections.abc import Iterator
from typing import Any

from aws_cdk import aws_sns as sns
from constructs import Construct

from routed.cdk import queues
from routed.cdk.ids import construct_id
from routed.cdk.internals import is_known, policy_of
from routed.cdk.site import Site
from routed.cdk.sources import Kind, fifo_problems
from routed.plan.consumer import Consumer
from routed.registry.sources import Source, Topic


class TopicKind(Kind):
    interface, arn_attribute, exposed_as = "an sns.ITopic", "topic_arn", "topics"
    holds_messages = False

    def create(self, site: Site, scope: Construct, source: Source) -> sns.Topic:
        assert isinstance(source, Topic)
        topic = sns.Topic(
            scope, construct_id("Topic", source.name), fifo=source.fifo or None, master_key=site.key, enforce_ssl=True
        )
        if site.key is None:
            settings: Any = topic.node.default_child
            settings.kms_master_key_id = "alias/aws/sns"
        return topic

    def supplied_problems(self, source: Source, resource: Any, consumer: Consumer | None) -> Iterator[str]:
        return fifo_problems(source, resource, resource.topic_arn)

    def consume(self, site: Site, consumer: Consumer) -> None:
        resource = site.resource(consumer.source)
        owner = resource.construct.env.account
        account = owner if is_known(owner) else site.stack.account
        queue, dead_letters = queues.buffer(site, consumer, "sns.amazonaws.com", account, resource.arn)
        # L1, because sns.Subscription would add a second statement to the dead-letter queue's policy.
        subscription = sns.CfnSubscription(
            site.scope,
            construct_id("Subscription", consumer.source.name),
            topic_arn=resource.arn,
            protocol="sqs",
            endpoint=queue.queue_arn,
            redrive_policy={"deadLetterTargetArn": dead_letters.queue_arn},
        )
        subscription.node.add_dependency(policy_of(queue), policy_of(dead_letters))
        resource.listeners.add(subscription)
        site.output(consumer, address=resource.arn, queue=queue.queue_arn)

    def allow_sending(self, site: Site, resource: Any) -> None:
        site.access.allow(resource.topic_arn, "sns:Publish")
        site.access.allow_key(resource.master_key, write=True)
