"""Invoke: no resources. Callers are granted `function.grant_invoke`."""

from routed.cdk.site import Site
from routed.cdk.sources import Kind
from routed.plan.consumer import Consumer


class InvokeKind(Kind):
    def consume(self, site: Site, consumer: Consumer) -> None:
        site.output(consumer)
