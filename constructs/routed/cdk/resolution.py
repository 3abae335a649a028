"""Finds the resource behind each name: supplied, made by another function of the stack, or made now."""

from collections.abc import Iterator, Mapping
from typing import Any

from aws_cdk import Stack
from aws_cdk import aws_kms as kms

from routed.cdk.ids import identity
from routed.cdk.internals import is_known
from routed.cdk.shared import KEEPING, Resource, Shared
from routed.cdk.site import Site
from routed.cdk.sources import kind_of
from routed.plan.contracts import disagreement
from routed.plan.function import FunctionPlan
from routed.registry.errors import nearest
from routed.registry.sources import Source
from routed.runtime.wiring import destination_id


class Resolution:
    def __init__(
        self, stack: Stack, plan: FunctionPlan, supplied: Mapping[str, Any], key: kms.IKey | None, where: str
    ) -> None:
        self._stack, self._plan, self._supplied, self._key, self._where = stack, plan, supplied, key, where
        self._shared = Shared.of(stack)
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
            first = (seen if kind_of(source.kind).is_shared(source) else own).setdefault(
                str(source.resource), (source, place)
            )
            if problem := disagreement(source, place, *first):
                yield problem
        names = {each.identity: each for each in self._shared.resources.values()}
        for name, (source, place) in self._first.items():
            yield from (
                f"{place}: {source.label}: {problem}" for problem in self._resource_problems(name, source, names)
            )

    def resolve(self, site: Site) -> None:
        for name, (source, place) in self._first.items():
            kind = kind_of(source.kind)
            resource = self._earlier(source) or self._given.get(name)
            if resource is None:
                made = kind.create(site, self._shared if kind.is_shared(source) else site.scope, source)
                arn = getattr(made, kind.arn_attribute)
                element = made.node.default_child
                who = element.node.path if element else identity(self._stack, made, arn)[0]
                resource = Resource(made, arn, source, place, who, None, site.scope, site.key)
            if kind.is_shared(source):
                self._shared.resources[str(source.resource)] = resource
            if not resource.supplied_id and KEEPING.index(site.removal_policy) > resource.keeping:
                resource.keeping = KEEPING.index(site.removal_policy)
                kind.keep(site, resource.construct)
            site.resources[name] = resource
            getattr(site.scope, kind.exposed_as)[source.resource] = resource.construct

    def _wrap_supplied(self, source: Source, place: str) -> Resource | None:
        kind, given = kind_of(source.kind), self._supplied.get(str(source.resource))
        if not kind.accepts(given):
            return None
        arn = getattr(given, kind.arn_attribute)
        who, short = identity(self._stack, given, arn)
        return Resource(
            given, arn, source, f"{place} (supplied at {self._where})", who, short, self._shared.creator_of(given)
        )

    def _earlier(self, source: Source) -> Resource | None:
        found = self._shared.resources.get(str(source.resource)) if kind_of(source.kind).is_shared(source) else None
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
                    f"{kind_of(sources[0].kind).interface}. Pass the construct, or import one with its from_* method."
                )

    def _resource_problems(self, name: str, source: Source, names: dict[str, Resource]) -> Iterator[str]:
        kind, given, earlier = kind_of(source.kind), self._given.get(name), self._earlier(source)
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
        elif kind.must_be_supplied and source.resource not in self._supplied:
            yield f'it has no table, so it would never run. Give the construct sources={{"{source.name}": table}}.'
        elif earlier and source.kind != "event" and _arn_of(earlier.key) != _arn_of(self._key):
            yield f"it is shared with {earlier.where}, which has another encryption_key. Give both the same one."

    def _distance_problems(self, source: Source, resource: Resource) -> Iterator[str]:
        for part in ("region",) if kind_of(source.kind).crosses_accounts else ("region", "account"):
            theirs, ours = getattr(resource.construct.env, part), getattr(self._stack, part)
            if is_known(theirs) and is_known(ours) and theirs != ours:
                yield (
                    f"the supplied resource is in the {part} {theirs}, and AWS cannot deliver from it to a function in "
                    f"{ours}. Deploy the function there, or forward the messages to a resource here."
                )


def key_problems(plan: FunctionPlan, key: kms.IKey | None) -> Iterator[str]:
    if key is not None and "alias/aws/" in key.key_arn:
        for source, place in plan.declarations():
            if source.kind != "queue" and (source.resource or source.kind == "schedule"):
                yield (
                    f"{place}: {source.label}: encryption_key is the AWS-managed key {key.key_id}, which other AWS "
                    "services cannot use, so nothing would arrive. Give a customer key, or none."
                )


def _arn_of(key: kms.IKey | None) -> object:
    return key and Stack.of(key).resolve(key.key_arn)
