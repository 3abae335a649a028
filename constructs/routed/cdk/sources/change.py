"""Change: a filtered mapping on a supplied table's stream, and a failure bucket."""

import json
from collections.abc import Iterator
from typing import Any

from routed.cdk import streams
from routed.cdk.internals import setting
from routed.cdk.site import Site
from routed.cdk.sources import Kind
from routed.plan.consumer import Consumer
from routed.registry.sources import Source

_READ = ("DescribeStream", "GetRecords", "GetShardIterator", "ListStreams")
_KEYS_WITH_AN_IMAGE = {"KEYS_ONLY": (), "NEW_IMAGE": ("INSERT", "MODIFY"), "OLD_IMAGE": ("REMOVE",)}


class ChangeKind(Kind):
    interface, arn_attribute, exposed_as = "a dynamodb.ITable", "table_arn", "tables"
    must_be_supplied = True

    def supplied_problems(self, source: Source, resource: Any, consumer: Consumer | None) -> Iterator[str]:
        owned = resource.node.default_child is not None
        stream = setting(resource, "streamSpecification") if owned else None
        if not resource.table_stream_arn or (owned and not stream):
            yield (
                "the supplied table has no stream, so the function would never run. Give it stream= (dynamo_stream= on "
                "TableV2) with StreamViewType.NEW_AND_OLD_IMAGES, or import it with table_stream_arn=."
            )
        elif stream and consumer:
            view = stream.get("streamViewType")
            for key in consumer.subscribed_keys():
                route = consumer.route_for(key)
                if route and route.needs_image and key not in _KEYS_WITH_AN_IMAGE.get(str(view), source.fixed_keys):
                    yield (
                        f"{route.handler} needs the row of a {key}, which a {view} stream lacks. "
                        f"Take RowChange[{route.model}], or use StreamViewType.NEW_AND_OLD_IMAGES."
                    )

    def consume(self, site: Site, consumer: Consumer) -> None:
        table, keys = site.resource(consumer.source).construct, consumer.subscribed_keys()
        site.polled[consumer.source.name] = table.table_name
        site.access.allow(table.table_stream_arn, *(f"dynamodb:{action}" for action in _READ))
        site.access.allow_key(table.encryption_key)
        narrowed = len(keys) < len(consumer.source.fixed_keys)
        filters = [{"pattern": json.dumps({"eventName": keys})}] if narrowed else []
        streams.read(site, consumer, table.table_stream_arn, expires_in_a_day=True, filters=filters)
