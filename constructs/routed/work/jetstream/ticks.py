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

from routed.runtime.aws.client import error_code
from routed.runtime.context import is_host
from routed.runtime.report.logs import log
from routed.sources.schedule import Schedule
from routed.sources.schedule.expressions import period_of, runs
from routed.sources.schedule.wire import tick
from routed.work.jetstream import forms
from routed.work.jetstream.connection import NOTES_STREAM, Connection, Outgoing
from routed.work.jetstream.forms import Place


class Ticker:
    """Of the ticks that fell due while no worker ran, or the server was away, the latest is sent."""

    def __init__(self, connection: Connection, place: Place, key: str, schedule: Schedule) -> None:
        self._connection, self._place, self._key, self._schedule = connection, place, key, schedule
        self._note = place.note_subject(key)
        self.stopped = threading.Event()
        threading.Thread(target=self._run, args=(datetime.now(UTC),), name="routed-ticker", daemon=True).start()

    def _run(self, started: datetime) -> None:
        is_host.set(True)
        seconds = 0.0
        while not self.stopped.wait(seconds):
            try:
                following = self._catch_up(started)
            except Exception as error:
                log.warning('Could not send the tick of "%s": %s.', self._key, error_code(error))
                seconds = 2
                continue
            if following is None:
                return
            seconds = min(max(following.timestamp() - time.time(), 0), 60)  # The clock may be set meanwhile.

    def _catch_up(self, started: datetime) -> datetime | None:
        """Returns when the next is due."""
        now, last = datetime.now(UTC), self._last()
        if due := list(takewhile(lambda each: each <= now, self._times(last or started))):
            if len(due) > 1:
                log.warning('"%s" missed %d ticks. Only the latest is sent.', self._key, len(due) - 1)
            stamp = f"{due[-1]:%Y-%m-%dT%H:%M:%SZ}"
            identity = f"{forms.token(self._key)}-{stamp}"
            event = to_jsonable_python(tick(self._key, self._schedule.detail, identity, stamp))
            self._send(Outgoing(self._place.subject, json.dumps(event).encode(), {forms.MESSAGE_ID: identity}))
        if due or last is None:
            self._send(Outgoing(self._note, (due[-1] if due else started).isoformat().encode(), {}))
        return next(self._times(now), None)

    def _times(self, after: datetime) -> Iterator[datetime]:
        """A rate is counted from 1970, so that all workers agree on it."""
        period = period_of(self._schedule)
        return runs(
            self._schedule, datetime.fromtimestamp(after.timestamp() // period * period, UTC) if period else after
        )

    def _last(self) -> datetime | None:
        with suppress(NotFoundError):
            found = self._connection.wait(self._connection.streams.get_last_msg(NOTES_STREAM, self._note))
            return datetime.fromisoformat((found.data or b"").decode())
        return None

    def _send(self, message: Outgoing) -> None:
        if error := self._connection.publish([message])[0]:
            raise error
