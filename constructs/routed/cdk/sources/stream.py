"""Stream: a Kinesis stream, and for each consumer a mapping and a failure bucket."""

from typing import Any

from aws_cdk import aws_kinesis as kinesis
from constructs import Construct

from routed.cdk import streams
from routed.cdk.ids import construct_id
from routed.cdk.site import Site
from routed.cdk.sources import Kind
from routed.plan.consumer import Consumer
from routed.registry.sources import Source, Stream

_READ = ("DescribeStream", "DescribeStreamSummary", "GetRecords", "GetShardIterator", "ListShards", "ListStreams")


class StreamKind(Kind):
    interface, arn_attribute, exposed_as = "a kinesis.IStream", "stream_arn", "streams"

    def create(self, site: Site, scope: Construct, source: Source) -> kinesis.Stream:
        assert isinstance(source, Stream)
        return kinesis.Stream(
            scope,
            construct_id("Stream", source.name),
            shard_count=source.shards,
            stream_mode=kinesis.StreamMode.PROVISIONED if source.shards else kinesis.StreamMode.ON_DEMAND,
            encryption=kinesis.StreamEncryption.KMS if site.key else kinesis.StreamEncryption.MANAGED,
            encryption_key=site.key,
        )

    def consume(self, site: Site, consumer: Consumer) -> None:
        resource = site.resource(consumer.source)
        site.polled[consumer.source.name] = resource.construct.stream_name
        site.access.allow(resource.arn, *(f"kinesis:{action}" for action in _READ))
        site.access.allow_key(resource.construct.encryption_key)
        streams.read(site, consumer, resource.arn, expires_in_a_day=not resource.supplied_id)

    def allow_sending(self, site: Site, resource: Any) -> None:
        site.access.allow(resource.stream_arn, "kinesis:PutRecord", "kinesis:PutRecords")
        site.access.allow_key(resource.encryption_key, write=True)
