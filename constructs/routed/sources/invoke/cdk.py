"""Invoke: an alias that leads only here, and a queue for the asynchronous calls that fail."""

from aws_cdk import aws_lambda as lambda_

from routed.cdk import queues
from routed.cdk.alias import asynchronous
from routed.cdk.build import FunctionBuild
from routed.cdk.kinds import KindCdk
from routed.plan.consumer import Consumer
from routed.registry.source import CALLERS_ALIAS

_OWN_DESTINATIONS = ("on_failure", "dead_letter_queue", "dead_letter_queue_enabled", "dead_letter_topic")


class InvokeCdk(KindCdk):
    fed_by_aws = False

    def consume(self, build: FunctionBuild, consumer: Consumer) -> None:
        alias = build.scope.callers_alias = lambda_.Alias(
            build.scope,
            "Callers",
            alias_name=CALLERS_ALIAS,
            version=build.alias.version if build.alias else build.function.latest_version,
            **asynchronous(build.props),
        )
        if any(map(build.props.get, _OWN_DESTINATIONS)):
            return build.output(consumer, alias)
        failures, settings = queues.failure_queue(build, consumer), build.function.node.default_child
        assert isinstance(settings, lambda_.CfnFunction)
        if any(each.source.settles == "reply" and each.source.store for each in build.plan.consumers.values()):
            # Apart from that source's failures, or a redrive could not tell a caller's request from its events.
            build.add_failure_destination("CallersFailures", alias, failures)
        else:  # Not a destination, since a function has only one invoke configuration, and the user may add theirs.
            settings.dead_letter_config = settings.DeadLetterConfigProperty(target_arn=failures.queue_arn)
            build.alarms.for_function_dead_letters()
        return build.output(consumer, alias, failure_queue=failures.queue_arn)
