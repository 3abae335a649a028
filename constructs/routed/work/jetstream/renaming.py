"""Takes over a stream or a consumer that has a % in its name, as version 0.2 made them. See `names.server_name`.

NATS cannot rename, so the messages are copied. Each step can be repeated, by a worker that starts after one was killed,
or by several at once. A message is removed only after its copy is stored.
"""

import asyncio
from contextlib import suppress
from hashlib import sha256
from typing import Any

from nats.js.api import DeliverPolicy, StreamConfig
from nats.js.errors import APIError, NotFoundError

from routed.runtime.logs import log
from routed.work.broker import WorkError
from routed.work.jetstream.connection import Connection, NatsMessage
from routed.work.jetstream.headers import MESSAGE_ID
from routed.work.jetstream.names import SourceNames, server_name
from routed.work.jetstream.streams import create_stream

_UNUSED_SUBJECTS = "routed.renaming."
_COPIES_AT_ONCE = 200


async def take_over_old_stream(connection: Connection, names: SourceNames) -> None:
    old_name = names.stream_label
    if old_name == names.stream:
        return
    try:
        with suppress(NotFoundError):  # There is no such stream, or another worker has just finished with it.
            old = await connection.streams.stream_info(old_name)
            log.info("Moving %d messages from the stream %s to %s.", old.state.messages, old_name, names.stream)
            new = await _create_like(connection, old.config, names.stream)
            await _hand_over_subjects(connection, old.config, new.config, names.subject)
            await _move_messages(connection, old_name, names.subject)
            await connection.streams.delete_stream(old_name)
    except APIError as error:
        raise WorkError(
            f"the messages of the stream {old_name} could not all be moved to {names.stream} ({error.description}). "
            "None is lost. If the new stream is full, raise its limits. Then start the worker again."
        ) from None


async def delete_old_consumer(connection: Connection, names: SourceNames) -> None:
    """Call this once the new consumer exists. A topic drops the messages that no consumer is waiting for."""
    if names.consumer_label == names.durable:
        return
    streams = connection.streams
    with suppress(NotFoundError):
        old = await streams.consumer_info(names.stream, names.consumer_label)
        new = await streams.consumer_info(names.stream, names.durable)
        if (old.num_pending or old.num_ack_pending) and new.config.deliver_policy != DeliverPolicy.ALL:
            raise WorkError(
                f'the consumer "{new.name}" on {names.stream} would skip the messages that wait for "{old.name}". '
                f'Delete "{new.name}", and the worker creates one that starts at the oldest message.'
            )
        await streams.delete_consumer(names.stream, names.consumer_label)


async def _create_like(connection: Connection, old: StreamConfig, name: str) -> Any:
    """Create the new stream on a subject that nobody uses. It gets its consumers before any message can reach it."""
    streams = connection.streams
    new = await create_stream(connection, old.evolve(name=name, subjects=_unused(name)))
    existing = {consumer.name for consumer in await streams.consumers_info(name)}
    for consumer in await streams.consumers_info(old.name):
        durable = server_name(consumer.name)
        if durable not in existing:
            config = consumer.config.evolve(name=durable, durable_name=durable, filter_subject=None)
            await streams.add_consumer(name, config.evolve(deliver_policy=DeliverPolicy.ALL, opt_start_seq=None))
    return new


async def _hand_over_subjects(connection: Connection, old: StreamConfig, new: StreamConfig, subject: str) -> None:
    """A subject belongs to one stream at a time. Between the two updates, a JetStream publish gets an error."""
    # The source's own subject is added, because a run that was killed may have taken it from the old stream already.
    subjects = {subject, *(old.subjects or ()), *(new.subjects or ())} - {*_unused(old.name), *_unused(new.name)}
    await connection.streams.update_stream(old.evolve(subjects=_unused(old.name)))
    await connection.streams.update_stream(new.evolve(subjects=sorted(subjects)))


def _unused(stream: str | None) -> list[str]:
    return [_UNUSED_SUBJECTS + sha256(str(stream).encode()).hexdigest()]


async def _move_messages(connection: Connection, stream: str, subject: str) -> None:
    streams = connection.streams

    async def read(sequence: int) -> Any:
        with suppress(NotFoundError):  # It has been acknowledged.
            return await streams.get_msg(stream, sequence)

    while (state := (await streams.stream_info(stream)).state).messages:
        sequences = range(state.first_seq, min(state.first_seq + _COPIES_AT_ONCE, state.last_seq + 1))
        messages = filter(None, await asyncio.gather(*map(read, sequences)))
        copies = [_copy_of(message, stream, subject, connection.client.max_payload) for message in messages]
        await asyncio.gather(*(streams.publish(subject, copy.data, headers=copy.headers or None) for copy in copies))
        await streams.purge_stream(stream, seq=sequences.stop)


def _copy_of(message: Any, stream: str, subject: str, max_bytes: int) -> NatsMessage:
    """The copy has an id, so that the server drops a second copy, unless that would make it too large."""
    headers = {name: value for name, value in (message.headers or {}).items() if not name.startswith("Nats-")}
    plain_copy = NatsMessage(subject, message.data or b"", headers)
    with_id = plain_copy._replace(headers=headers | {MESSAGE_ID: f"{stream}/{message.seq}"})
    return with_id if with_id.size <= max_bytes else plain_copy
