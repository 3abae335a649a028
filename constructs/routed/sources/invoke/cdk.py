"""Invoke: an alias that reaches only the Invoke routes, and a queue for the asynchronous calls that fail."""

from aws_cdk import aws_lambda as lambda_

from routed.cdk import queues
from routed.cdk.alias import asynchronous_props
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
            version=build.version,
            **asynchronous_props(build.props),
        )
        if any(build.props.get(name) for name in _OWN_DESTINATIONS):
            build.output(consumer, alias)
            return
        failures, settings = queues.failure_queue(build, consumer), build.function.node.default_child
        assert isinstance(settings, lambda_.CfnFunction)
        sources = [other.source for other in build.plan.consumers.values()]
        if any(source.settles == "reply" and source.store for source in sources):
            # Keep these failures apart from that source's, so that a redrive can tell requests from events.
            build.add_failure_destination("CallersFailures", alias, failures)
        elif build.plan.outbox:
            # The function's dead-letter queue would apply to every alias, so it would also get the sweeps that fail.
            build.add_default_failure_destination(failures)
            build.add_failure_destination("CallersFailures", alias, failures)
            build.alarms.for_callers_destination()
        else:
            # A destination is not used: a function has only one invoke configuration, and the user may add theirs.
            settings.dead_letter_config = settings.DeadLetterConfigProperty(target_arn=failures.queue_arn)
            build.alarms.for_function_dead_letters()
        build.output(consumer, alias, failure_queue=failures.queue_arn)
