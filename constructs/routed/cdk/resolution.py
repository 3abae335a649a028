"""Finds the resource behind each name: supplied, made by another function of the stack, or made now."""

from collections.abc import Iterator, Mapping
from typing import Any

from aws_cdk import Stack
from aws_cdk import aws_kms as kms

from routed.cdk.build import FunctionBuild
from routed.cdk.holders import KEEPING
from routed.cdk.ids import identity
from routed.cdk.internals import is_known
from routed.cdk.kinds import cdk_of, fifo_problems
from routed.cdk.stack import Resource, StackResources
from routed.plan.channels import disagreement
from routed.plan.function import FunctionPlan
from routed.registry.errors import nearest
from routed.registry.source import Source
from routed.runtime.aws.wiring import destination_id


class Resolution:
    def __init__(
        self, stack: Stack, plan: FunctionPlan, supplied: Mapping[str, Any], key: kms.IKey | None, where: str
    ) -> None:
        self._stack, self._plan, self._supplied, self._key, self._where = stack, plan, supplied, key, where
        self._shared = StackResources.of(stack)
        self._named = [(source, place) for source, place in plan.declarations() if source.resource is not None]
        self._first: dict[str, tuple[Source, str]] = {}
        for source, place in self._named:
            self._first.setdefault(destination_id(source), (source, place))
        self._given = {name: found for name, each in self._first.items() if (found := self._wrap_supplied(*each))}

    def problems(self) -> Iterator[str]:
        yield from self._misnamed()
        seen = {name: (each.source, each.where) for name, each in self._shared.resources.items()}
        own: dict[str, tuple[Source, str]] = {}
        for source, place in self._named:
            first = (seen if source.shared else own).setdefault(str(source.resource), (source, place))
            if problem := disagreement(source, place, *first):
                yield problem
        names = {each.identity: each for each in self._shared.resources.values()}
        for name, (source, place) in self._first.items():
            yield from (
                f"{place}: {source.label}: {problem}" for problem in self._resource_problems(name, source, names)
            )

    def dead_letter_problems(self, named: Mapping[str, Any]) -> Iterator[str]:
        """With the construct's `dead_letter_queues=`."""
        consumed = {name: each.source for name, each in self._plan.consumers.items() if each.source.sole_consumer}
        used = {name: self._given.get(destination_id(each)) or self._earlier(each) for name, each in consumed.items()}
        supplied = {name: each.construct for name, each in used.items() if each and not each.creator}
        for name, given in named.items():
            prefix = f'{self._where}: dead_letter_queues= gives "{name}"'
            if name not in supplied:
                yield f"{prefix} one, but it is no queue that is supplied and consumed.{nearest(name, supplied)}"
            elif not hasattr(given, "queue_arn"):
                yield f"{prefix} a {type(given).__name__}. Give an sqs.IQueue."
            elif given.queue_arn == supplied[name].queue_arn:
                yield f"{prefix} the queue itself. Give the one that its redrive policy names."
            elif (own := getattr(supplied[name], "dead_letter_queue", None)) and own.queue is not given:
                yield f"{prefix} another queue than its own dead_letter_queue. Remove it."
            else:
                yield from (
                    f"{prefix} one, and {each}" for each in fifo_problems(consumed[name], given, given.queue_arn)
                )

    def resolve(self, build: FunctionBuild) -> None:
        for name, (source, place) in self._first.items():
            kind = cdk_of(source)
            resource = self._earlier(source) or self._given.get(name)
            if resource is None:
                made = kind.create(build, self._shared if source.shared else build.scope, source)
                arn = getattr(made, kind.arn_attribute)
                element = made.node.default_child
                who = element.node.path if element else identity(self._stack, made, arn)[0]
                resource = Resource(made, arn, source, place, who, None, build.scope, build.key)
            if source.shared:
                self._shared.resources[str(source.resource)] = resource
            if not resource.supplied_id and KEEPING.index(build.removal_policy) > resource.keeping:
                resource.keeping = KEEPING.index(build.removal_policy)
                kind.keep(build, resource.construct)
            build.resources[name] = resource
            if kind.exposed_as:
                getattr(build.scope, kind.exposed_as)[source.resource] = resource.construct

    def _wrap_supplied(self, source: Source, place: str) -> Resource | None:
        kind, given = cdk_of(source), self._supplied.get(str(source.resource))
        if not kind.accepts(given):
            return None
        arn = getattr(given, kind.arn_attribute)
        who, short = identity(self._stack, given, arn)
        return Resource(
            given, arn, source, f"{place} (supplied at {self._where})", who, short, self._shared.creator_of(given)
        )

    def _earlier(self, source: Source) -> Resource | None:
        found = self._shared.resources.get(str(source.resource)) if source.shared else None
        return found if found and found.source.kind == source.kind else None

    def _misnamed(self) -> Iterator[str]:
        for name, given in self._supplied.items():
            sources = [source for source, _ in self._first.values() if source.resource == name]
            if not sources:
                known = sorted(str(source.resource) for source, _ in self._first.values())
                yield f'{self._where}: sources= names "{name}", which the registry does not.{nearest(name, known)}'
            elif not any(destination_id(source) in self._given for source in sources):
                yield (
                    f'{self._where}: sources= gives "{name}" a {type(given).__name__}, but {sources[0].label} needs '
                    f"{cdk_of(sources[0]).interface}. Pass the construct, or import one with its from_* method."
                )

    def _resource_problems(self, name: str, source: Source, names: dict[str, Resource]) -> Iterator[str]:
        kind, given, earlier = cdk_of(source), self._given.get(name), self._earlier(source)
        if given:
            other = names.setdefault(given.identity, given)
            if other.source.resource != source.resource:
                yield f'its resource is also "{other.source.resource}" at {other.where}. Use one name for it.'
            if earlier and earlier.identity != given.identity:
                yield (
                    f"it is supplied here, but is another resource at {earlier.where}. Supply the same one to both "
                    "functions, or rename one."
                )
        if (used := given or earlier) and used.supplied_id:
            consumer = self._plan.consumers.get(source.name)
            # What another function created is fitted to its consumer, so only its shape can be wrong.
            yield from kind.supplied_problems(source, used.construct, None if used.creator else consumer)
            if consumer and any(route.source and route.source.resource == source.resource for route in consumer.routes):
                yield from self._distance_problems(source, used)
        elif kind.if_not_supplied and source.resource not in self._supplied:
            yield kind.if_not_supplied.format(name=source.name)
        elif earlier and kind.uses_key and _arn_of(earlier.key) != _arn_of(self._key):
            yield f"it is shared with {earlier.where}, which has another encryption_key. Give both the same one."

    def _distance_problems(self, source: Source, resource: Resource) -> Iterator[str]:
        for part in ("region",) if cdk_of(source).crosses_accounts else ("region", "account"):
            theirs, ours = getattr(resource.construct.env, part), getattr(self._stack, part)
            if is_known(theirs) and is_known(ours) and theirs != ours:
                yield (
                    f"the supplied resource is in the {part} {theirs}, and AWS cannot deliver from it to a function in "
                    f"{ours}. Deploy the function there, or forward the messages to a resource here."
                )


def key_problems(plan: FunctionPlan, key: kms.IKey | None) -> Iterator[str]:
    if key is not None and "alias/aws/" in key.key_arn:
        for source, place in plan.declarations():
            if cdk_of(source).fed_by_aws:
                yield (
                    f"{place}: {source.label}: encryption_key is the AWS-managed key {key.key_id}, which other AWS "
                    "services cannot use, so nothing would arrive. Give a customer key, or none."
                )


def _arn_of(key: kms.IKey | None) -> object:
    return key and Stack.of(key).resolve(key.key_arn)
