"""Turns schedules into messages. Every worker sends each tick, and the server keeps one."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import takewhile

from nats.js.errors import NotFoundError
from pydantic_core import to_jsonable_python

from routed.runtime.errors import error_code
from routed.runtime.invocation import is_host_thread
from routed.runtime.logs import log
from routed.sources.schedule import Schedule
from routed.sources.schedule.expressions import period_of, runs
from routed.sources.schedule.wire import tick
from routed.work.jetstream.connection import Connection, NatsMessage
from routed.work.jetstream.headers import MESSAGE_ID
from routed.work.jetstream.names import NOTES_STREAM, SourceNames, token


class Ticker:
    """Sends the ticks of one schedule. Of those that were missed, as while no worker ran, it sends only the latest."""

    def __init__(self, connection: Connection, names: SourceNames, key: str, schedule: Schedule) -> None:
        self._connection, self._names, self._key, self._schedule = connection, names, key, schedule
        self._note_subject = names.note_subject(key)
        self.stopped = threading.Event()
        threading.Thread(target=self._run, args=(datetime.now(UTC),), name="routed-ticker", daemon=True).start()

    def _run(self, started: datetime) -> None:
        is_host_thread.set(True)
        seconds = 0.0
        while not self.stopped.wait(seconds):
            try:
                next_due = self._catch_up(started)
            except Exception as error:
                log.warning('Could not send the tick of "%s": %s.', self._key, error_code(error))
                seconds = 2
                continue
            if next_due is None:
                return
            seconds = min(max(next_due.timestamp() - time.time(), 0), 60)  # The clock may be set meanwhile.

    def _catch_up(self, started: datetime) -> datetime | None:
        """Send the latest tick that is due, if there is one. Return when the next one is due."""
        now, last = datetime.now(UTC), self._last_sent()
        if due := list(takewhile(lambda due_at: due_at <= now, self._times(last or started))):
            if len(due) > 1:
                log.warning('"%s" missed %d ticks. Only the latest is sent.', self._key, len(due) - 1)
            stamp = f"{due[-1]:%Y-%m-%dT%H:%M:%SZ}"
            identity = f"{token(self._key)}-{stamp}"
            event = to_jsonable_python(tick(self._key, self._schedule.detail, identity, stamp))
            self._send(NatsMessage(self._names.subject, json.dumps(event).encode(), {MESSAGE_ID: identity}))
        if due or last is None:
            self._send(NatsMessage(self._note_subject, (due[-1] if due else started).isoformat().encode(), {}))
        return next(self._times(now), None)

    def _times(self, after: datetime) -> Iterator[datetime]:
        """A rate is counted from 1970, so that all workers agree on it."""
        period = period_of(self._schedule)
        return runs(
            self._schedule, datetime.fromtimestamp(after.timestamp() // period * period, UTC) if period else after
        )

    def _last_sent(self) -> datetime | None:
        with suppress(NotFoundError):
            found = self._connection.wait(self._connection.streams.get_last_msg(NOTES_STREAM, self._note_subject))
            return datetime.fromisoformat((found.data or b"").decode())
        return None

    def _send(self, message: NatsMessage) -> None:
        if error := self._connection.publish([message])[0]:
            raise error
