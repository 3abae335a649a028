"""The NATS client, on an event loop of its own: a handler that blocks another must not stop leases being renewed."""

import asyncio
import re
import ssl
import threading
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

import nats
from nats.js.api import RetentionPolicy, StreamConfig
from nats.js.errors import NotFoundError

from routed.runtime.report.logs import log
from routed.work.broker import MalformedUrl, WorkError

T = TypeVar("T")
CALL_SECONDS = 10
DEDUPLICATION_SECONDS = 600
DEAD_STREAM, DEAD_SUBJECTS, NOTES_STREAM, NOTES_SUBJECTS = "routed_dead", "routed.dead", "routed_notes", "routed.notes"
_AT_ONCE = 500
_LASTING = (ssl.SSLCertVerificationError, nats.errors.SecureConnRequiredError, nats.errors.SecureConnWantedError)


class Outgoing(NamedTuple):
    subject: str
    data: bytes
    headers: dict[str, str]

    @property
    def size(self) -> int:
        """As the server counts it."""
        return len(self.data) + 12 + sum(len(f"{name}: {value}\r\n".encode()) for name, value in self.headers.items())


class Connection:
    def __init__(self, url: str, *, is_patient: bool) -> None:
        """A patient one waits for a server that is away, at the start too."""
        scheme, _, rest = url.partition("://")
        login, _, self.name = rest.rpartition("@")
        if not re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?/?", self.name):
            raise MalformedUrl(
                "the provider must be written nats://HOST:PORT, with any USER:PASSWORD@ before the host."
            )
        user, has_password, password = map(unquote, login.partition(":"))
        self._login = {"user": user, "password": password} if has_password else {"token": user or None}
        self._loop, self._complaint = asyncio.new_event_loop(), ""
        threading.Thread(target=self._loop.run_forever, name="routed-nats", daemon=True).start()
        self._is_patient = is_patient
        try:
            self.client = self.wait(self._connect(f"{scheme}://{self.name}"), None)
        except (nats.errors.Error, OSError, ValueError) as error:
            what = "refused the user, password or token" if "Authorization" in self._complaint else "cannot be reached"
            raise WorkError(f"NATS at {self.name} {what}: {self._complaint or error}.") from None
        self.streams = self.client.jetstream(timeout=CALL_SECONDS / 2)

    def wait(self, work: Coroutine[Any, Any, T], seconds: float | None = CALL_SECONDS) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result(seconds)
        finally:
            future.cancel()

    async def declare_own_streams(self) -> None:
        await self.ensure_stream(DEAD_STREAM, f"{DEAD_SUBJECTS}.>", RetentionPolicy.LIMITS, allow_direct=True)
        await self.ensure_stream(NOTES_STREAM, f"{NOTES_SUBJECTS}.>", RetentionPolicy.LIMITS, max_msgs_per_subject=1)

    async def ensure_stream(self, name: str, subject: str, retention: RetentionPolicy, **more: Any) -> None:
        """One that exists is left as it is, with any replicas or limits that its owner has given it."""
        try:
            await self.streams.stream_info(name)
        except NotFoundError:
            await self.streams.add_stream(
                StreamConfig(
                    name, subjects=[subject], retention=retention, duplicate_window=DEDUPLICATION_SECONDS, **more
                )
            )

    def publish(self, messages: Sequence[Outgoing]) -> list[BaseException | None]:
        """For each, why the server has not stored it."""

        async def some(part: Sequence[Outgoing]) -> list[Any]:
            if not self.client.is_connected:
                return [ConnectionError()] * len(part)
            calls = (self.streams.publish(each.subject, each.data, headers=each.headers or None) for each in part)
            return await asyncio.gather(*calls, return_exceptions=True)

        parts = (messages[start : start + _AT_ONCE] for start in range(0, len(messages), _AT_ONCE))
        return [each if isinstance(each, BaseException) else None for part in parts for each in self.wait(some(part))]

    def close(self) -> None:
        with suppress(Exception):
            self.wait(self.client.flush(2))
        with suppress(Exception):
            self.wait(self.client.close(), 2)

    async def _connect(self, url: str) -> Any:
        refused, is_up = asyncio.Event(), False

        async def complain(error: Exception) -> None:
            if refused.is_set() and not is_up:  # What follows a refusal only hides it.
                return
            text = str(error) if isinstance(error, nats.errors.Error) else type(error).__name__
            if text != self._complaint and self._is_patient:
                log.warning("NATS at %s is away: %s.", self.name, text)
            self._complaint = text
            if not self._is_patient or "authorization" in text.lower() or isinstance(error, _LASTING):
                refused.set()

        async def forget() -> None:
            self._complaint = ""

        options: dict[str, Any] = {"error_cb": complain, "reconnected_cb": forget, "ping_interval": 5, **self._login}
        connecting = asyncio.create_task(nats.connect(url, max_reconnect_attempts=-1, reconnect_time_wait=1, **options))
        either = [connecting, asyncio.create_task(refused.wait())]
        for each in (await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED))[1]:
            each.cancel()
        if not connecting.done():
            raise ConnectionError
        is_up = True
        return connecting.result()
