"""One module per source kind, named after it, that makes that kind's resources."""

from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any, ClassVar

from constructs import Construct

from routed.cdk.internals import keep
from routed.cdk.site import Site
from routed.plan.consumer import Consumer
from routed.registry.sources import Source


class Kind:
    interface: ClassVar[str] = ""
    """What `sources=` must give for this kind."""
    arn_attribute: ClassVar[str] = ""
    exposed_as: ClassVar[str] = ""
    """The construct's attribute that lists these resources by name."""
    holds_messages: ClassVar[bool] = True
    must_be_supplied: ClassVar[bool] = False
    crosses_accounts: ClassVar[bool] = True
    """Whether a function can consume one that belongs to another account."""

    def accepts(self, resource: object) -> bool:
        return bool(self.arn_attribute) and hasattr(resource, self.arn_attribute)

    def is_shared(self, source: Source) -> bool:
        """Whether the resource belongs to the stack rather than to one function."""
        return not source.private

    def create(self, site: Site, scope: Construct, source: Source) -> Any:
        raise NotImplementedError

    def keep(self, site: Site, resource: Any) -> None:
        if self.holds_messages:
            keep(resource, site.removal_policy)

    def supplied_problems(self, source: Source, resource: Any, consumer: Consumer | None) -> Iterator[str]:
        """What is wrong with a supplied resource, as far as the construct can see."""
        yield from ()

    def consume(self, site: Site, consumer: Consumer) -> None:
        raise NotImplementedError

    def allow_sending(self, site: Site, resource: Any) -> None:
        raise NotImplementedError


@cache
def kind_of(name: str) -> Kind:
    found: Kind = getattr(import_module(f"{__name__}.{name}"), f"{name.title()}Kind")()
    return found


def fifo_problems(source: Source, resource: Any, arn: str) -> Iterator[str]:
    """An import by a token may be FIFO without saying so."""
    visible = resource.node.default_child is not None or "${Token" not in arn.rpartition(":")[2] or resource.fifo
    if visible and bool(resource.fifo) != getattr(source, "fifo", False):
        fifo = bool(resource.fifo)
        yield f"the supplied {source.kind} is {'' if fifo else 'not '}FIFO. Declare it with fifo={fifo}."
