"""What the functions of one stack share: named resources, layers, and the checks that wait for the whole app."""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import jsii
from aws_cdk import Annotations, Stack, Stage
from aws_cdk import aws_kms as kms
from aws_cdk import aws_lambda as lambda_
from constructs import Construct, DependencyGroup, IConstruct, IValidation

from routed.bundling.assets import Asset
from routed.cdk.archive import Archive
from routed.cdk.ids import construct_id
from routed.cdk.internals import show_plainly
from routed.plan.channels import channel_problems, channels, unread
from routed.plan.description import DESCRIBE_CONTEXT, Described
from routed.registry.errors import quoted
from routed.registry.source import Source

_APPS: WeakKeyDictionary[IConstruct, list["StackResources"]] = WeakKeyDictionary()


@dataclass
class Resource:
    """The queue, topic, stream, bus, bucket or table behind a name."""

    construct: Any
    arn: str
    source: Source
    where: str
    identity: str
    """Equal for one resource throughout the app."""
    supplied_id: str | None
    """For a supplied resource, what ids are made from in place of its name."""
    creator: Construct | None = None
    key: kms.IKey | None = None
    keeping: int = -1
    """The index in KEEPING of its removal policy."""
    listeners: DependencyGroup = field(default_factory=DependencyGroup)
    """The subscriptions and rules without which a published message would vanish."""

    @property
    def mapping_id(self) -> str:
        """Lambda refuses a second mapping of one resource, so renaming a supplied source must not make one."""
        return construct_id("Mapping", self.source.kind, self.supplied_id or self.source.name)


@jsii.implements(IValidation)
class StackResources(Construct):
    def __init__(self, stack: Stack) -> None:
        super().__init__(stack, "Routed")
        self.resources: dict[str, Resource] = {}
        self.layers: dict[Hashable, tuple[lambda_.LayerVersion, Asset]] = {}
        self.policy_sizes: Counter[str] = Counter()
        """By the path of the role, which functions may share."""
        self.functions: list[Described] = []
        self.archive: Archive | None = None
        self.unheard: list[str] = []
        """The functions whose alarms have no action."""
        self.late_checks: list[Callable[[], Iterable[str]]] = []
        self._problems: list[str] = []
        self._stage = Stage.of(stack)
        self._app = _APPS.setdefault(self.node.root, [])
        self._app.append(self)
        self.node.add_validation(self)

    @staticmethod
    def of(stack: Stack) -> "StackResources":
        found = stack.node.try_find_child("Routed")
        return found if isinstance(found, StackResources) else StackResources(stack)

    def creator_of(self, construct: object) -> Construct | None:
        """The function of this app, if any, that created a resource."""
        everything = (resource for shared in self._app for resource in shared.resources.values())
        return next((each.creator for each in everything if each.construct is construct and each.creator), None)

    def validate(self) -> list[str]:
        problems = [problem for check in self.late_checks for problem in check()]
        if self.unheard:
            Annotations.of(self).add_warning_v2(
                "routed:alarms-reach-nobody",
                f"The alarms of {quoted(dict.fromkeys(self.unheard))} would reach nobody, so dead letters would go "
                'unnoticed. Pass alarm_emails=["you@example.com"] or alarm_topic=.',
            )
        everyone = [function for shared in self._app for function in shared.functions]
        if self is self._app[-1] and (folder := self.node.try_get_context(DESCRIBE_CONTEXT)):
            Path(folder).write_text(json.dumps([function.dump() for function in everyone]))
        staged = [function for shared in self._app if shared._stage is self._stage for function in shared.functions]
        problems = list(dict.fromkeys([*problems, *self._contract_problems(staged)]))
        self._problems = problems
        if problems:
            show_plainly([problem for shared in self._app for problem in shared._problems])
        return problems

    def _contract_problems(self, everyone: list[Described]) -> Iterator[str]:
        mine = {
            id(each)
            for function in self.functions
            for each in (*function.plan.consumers.values(), *function.plan.publications)
        }
        for channel in channels((function.plan, function.locate) for function in everyone).values():
            # A channel can span stacks. Only the stack of its first user reports on it.
            if id([*channel.consumers, *(publication for _, publication in channel.publishers)][0]) in mine:
                yield from channel_problems(channel)
            for publication in (each for each in unread(channel) if id(each) in mine):
                source = publication.source
                resource = self.resources.get(str(source.resource))
                prefix = f"{publication.where}: {source.label}: no function of this app consumes it"
                namesakes = [each for each in everyone if not source.private and _consumes(each, source)]
                if resource and resource.supplied_id and resource.source.kind == source.kind:
                    continue
                if namesakes:
                    yield (
                        f"{publication.where}: {source.label}: nothing consumes it. That of {namesakes[0].plan.name} "
                        f"in the stack {namesakes[0].stack} is another {source.kind}: each stack has its own names. "
                        f'To share one, give either function sources={{"{source.name}": ...}}.'
                    )
                elif source.sole_consumer:
                    yield (
                        f"{prefix}, so its messages would expire unread. Add a consumer to this stack, or supply "
                        f'the {source.kind} with sources={{"{source.name}": {source.kind}}}.'
                    )
                elif resource:
                    Annotations.of(resource.construct).add_warning_v2(
                        "routed:unread", f"{prefix}. Unless something else does, what is published is dropped."
                    )


def _consumes(function: Described, source: Source) -> bool:
    consumer = function.plan.consumers.get(source.name)
    return consumer is not None and consumer.source.kind == source.kind
