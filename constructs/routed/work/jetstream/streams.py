"""Creates the streams that a worker needs."""

from functools import partial
from typing import Any

from nats.js.api import RetentionPolicy, StreamConfig, StreamInfo
from nats.js.errors import APIError, NotFoundError

from routed.runtime.logs import log
from routed.work.jetstream.connection import Connection
from routed.work.jetstream.names import DEAD_STREAM, DEAD_SUBJECTS, NOTES_STREAM, NOTES_SUBJECTS, SourceNames

DEDUPLICATION_SECONDS = 600
_REPLICAS_IN_A_CLUSTER = 3


async def declare_source_stream(connection: Connection, names: SourceNames) -> StreamInfo:
    """A new stream gets three replicas, so that it outlasts a node. A server that refuses so many gets one."""
    declare = partial(_ensure_stream, connection, names.stream, names.subject, names.retention)
    try:
        return await declare(num_replicas=_REPLICAS_IN_A_CLUSTER)
    except APIError:
        return await declare()


async def declare_own_streams(connection: Connection, source: StreamInfo) -> None:
    """Create the streams of dead letters and of notes. No source can be served while they are away.

    So they get three replicas in a cluster, or as many as a source's stream if that has more.
    """
    is_in_cluster = bool(source.cluster and source.cluster.name)
    replicas = max(source.config.num_replicas or 1, _REPLICAS_IN_A_CLUSTER if is_in_cluster else 1)
    limits = RetentionPolicy.LIMITS
    dead = await _ensure_stream(connection, DEAD_STREAM, f"{DEAD_SUBJECTS}.>", limits, allow_direct=True)
    notes = await _ensure_stream(connection, NOTES_STREAM, f"{NOTES_SUBJECTS}.>", limits, max_msgs_per_subject=1)
    for config in (dead.config, notes.config):
        if (config.num_replicas or 1) < replicas:
            try:
                await connection.streams.update_stream(config.evolve(num_replicas=replicas))
            except APIError as error:
                log.warning("The stream %s could not get %d replicas: %s.", config.name, replicas, error.description)


async def _ensure_stream(
    connection: Connection, name: str, subject: str, retention: RetentionPolicy, **more: Any
) -> StreamInfo:
    """Create a stream. One that exists is left as it is, with any replicas or limits that its owner gave it."""
    streams = connection.streams
    try:
        info: StreamInfo = await streams.stream_info(name)
    except NotFoundError:
        config = StreamConfig(
            name, subjects=[subject], retention=retention, duplicate_window=DEDUPLICATION_SECONDS, **more
        )
        info = await create_stream(connection, config)
    return info


async def create_stream(connection: Connection, config: StreamConfig) -> Any:
    """Another worker may have created and changed the stream a moment ago. Then that one is returned."""
    try:
        return await connection.streams.add_stream(config)
    except APIError as error:
        if "name already in use" not in str(error.description):
            raise
        return await connection.streams.stream_info(config.name)
