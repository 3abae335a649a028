"""The NATS client. It has an event loop of its own, so that a handler which blocks its loop cannot stop renewals."""

import asyncio
import re
import ssl
import threading
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

import nats

from routed.runtime.logs import log
from routed.work.broker import MalformedUrl, WorkError

T = TypeVar("T")
CALL_SECONDS = 10
_MAX_PUBLISHES_AT_ONCE = 500
_PERMANENT_ERRORS = (
    ssl.SSLCertVerificationError,
    nats.errors.SecureConnRequiredError,
    nats.errors.SecureConnWantedError,
)


class NatsMessage(NamedTuple):
    subject: str
    data: bytes
    headers: dict[str, str]

    @property
    def size(self) -> int:
        """Its bytes as the server counts them, with the 12 that frame the headers."""
        return len(self.data) + 12 + sum(len(f"{name}: {value}\r\n".encode()) for name, value in self.headers.items())


class Connection:
    def __init__(self, url: str, *, waits_for_server: bool) -> None:
        """With `waits_for_server`, it keeps trying until the server can be reached. Otherwise it fails at once."""
        scheme, _, rest = url.partition("://")
        login, _, self.name = rest.rpartition("@")
        if not re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?/?", self.name):
            raise MalformedUrl(
                "the provider must be written nats://HOST:PORT, with any USER:PASSWORD@ before the host."
            )
        user, has_password, password = map(unquote, login.partition(":"))
        self._login = {"user": user, "password": password} if has_password else {"token": user or None}
        self._loop, self._last_error = asyncio.new_event_loop(), ""
        threading.Thread(target=self._loop.run_forever, name="routed-nats", daemon=True).start()
        self._waits_for_server = waits_for_server
        try:
            self.client = self.wait(self._connect(f"{scheme}://{self.name}"), None)
        except (nats.errors.Error, OSError, ValueError) as error:
            what = "refused the user, password or token" if "Authorization" in self._last_error else "cannot be reached"
            raise WorkError(f"NATS at {self.name} {what}: {self._last_error or error}.") from None
        self.streams = self.client.jetstream(timeout=CALL_SECONDS / 2)

    def wait(self, work: Coroutine[Any, Any, T], seconds: float | None = CALL_SECONDS) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result(seconds)
        finally:
            future.cancel()

    def publish(self, messages: Sequence[NatsMessage]) -> list[BaseException | None]:
        """Return for each message the error that kept the server from storing it, or None if it is stored."""

        async def publish_together(part: Sequence[NatsMessage]) -> list[Any]:
            if not self.client.is_connected:
                return [ConnectionError()] * len(part)
            calls = (self.streams.publish(subject, data, headers=headers or None) for subject, data, headers in part)
            return await asyncio.gather(*calls, return_exceptions=True)

        results = []
        for start in range(0, len(messages), _MAX_PUBLISHES_AT_ONCE):
            results += self.wait(publish_together(messages[start : start + _MAX_PUBLISHES_AT_ONCE]))
        return [result if isinstance(result, BaseException) else None for result in results]

    def close(self) -> None:
        with suppress(Exception):
            self.wait(self.client.flush(2))
        with suppress(Exception):
            self.wait(self.client.close(), 2)

    async def _connect(self, url: str) -> Any:
        refused, is_connected_once = asyncio.Event(), False

        async def on_error(error: Exception) -> None:
            if refused.is_set() and not is_connected_once:  # The errors that follow a refusal would hide its cause.
                return
            text = str(error) if isinstance(error, nats.errors.Error) else type(error).__name__
            if text != self._last_error and self._waits_for_server:
                log.warning("NATS at %s is away: %s.", self.name, text)
            self._last_error = text
            if not self._waits_for_server or "authorization" in text.lower() or isinstance(error, _PERMANENT_ERRORS):
                refused.set()

        async def on_reconnect() -> None:
            self._last_error = ""

        options: dict[str, Any] = {
            "error_cb": on_error,
            "reconnected_cb": on_reconnect,
            "ping_interval": 5,
            **self._login,
        }
        connecting = asyncio.create_task(nats.connect(url, max_reconnect_attempts=-1, reconnect_time_wait=1, **options))
        either = [connecting, asyncio.create_task(refused.wait())]
        _, unfinished = await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        for task in unfinished:
            task.cancel()
        if not connecting.done():
            raise ConnectionError
        is_connected_once = True
        return connecting.result()
