"""Event: a rule for each route, and one buffer queue for the function."""

from typing import Any

from aws_cdk import aws_events as events
from constructs import Construct

from routed.cdk import queues
from routed.cdk.ids import construct_id
from routed.cdk.internals import is_known, policy_of
from routed.cdk.site import Site
from routed.cdk.sources import Kind
from routed.plan.consumer import Consumer
from routed.registry.sources import Event, Source


class EventKind(Kind):
    interface, arn_attribute, exposed_as = "an events.IEventBus", "event_bus_arn", "buses"
    holds_messages = crosses_accounts = False

    def is_shared(self, source: Source) -> bool:
        return True

    def create(self, site: Site, scope: Construct, source: Source) -> events.IEventBus:
        identifier = construct_id("Bus", str(source.resource))
        if source.resource == "default":
            return events.EventBus.from_event_bus_name(scope, identifier, "default")
        return events.EventBus(scope, identifier)

    def consume(self, site: Site, consumer: Consumer) -> None:
        queue, dead_letters = queues.buffer(site, consumer, "events.amazonaws.com", site.stack.account, None)
        target = events.CfnRule.TargetProperty(
            id="Buffer",
            arn=queue.queue_arn,
            dead_letter_config=events.CfnRule.DeadLetterConfigProperty(arn=dead_letters.queue_arn),
        )
        policies, buses = (policy_of(queue), policy_of(dead_letters)), {}
        for event, _ in consumer.declarations(Event):
            bus = site.resource(event)
            buses[event.bus] = bus.arn
            rule = site.scope.rules[event.source, event.detail_type] = events.Rule(
                site.scope,
                construct_id("Rule", event.source, event.detail_type, event.bus),
                event_bus=bus.construct,
                event_pattern=events.EventPattern(source=[event.source], detail_type=[event.detail_type]),
            )
            # Not targets=, which adds a statement for each rule until the queue's policy is too long.
            settings: Any = rule.node.default_child
            settings.targets = [target]
            if bus.supplied_id and is_known(bus.arn):  # Its name alone would mean this account's bus of that name.
                settings.event_bus_name = bus.arn
            rule.node.add_dependency(*policies)
            bus.listeners.add(rule)
        site.output(consumer, buses=dict(sorted(buses.items())), queue=queue.queue_arn)

    def allow_sending(self, site: Site, resource: Any) -> None:
        site.access.allow(resource.event_bus_arn, "events:PutEvents")
