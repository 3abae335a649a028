"""What an HTTP handler can take, return and raise."""

from binascii import a2b_base64
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from routed.registry.delivery import View
from routed.registry.errors import RoutedError


class Headers(Mapping[str, str]):
    """By name, in any case."""

    def __init__(self, values: Mapping[str, str] | None) -> None:
        self._values = {name.lower(): value for name, value in (values or {}).items()}

    def __getitem__(self, name: str) -> str:
        return self._values[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"<Headers {list(self)}>"  # Not their values, one of which may be a token.


class Request(View):
    """Middleware can make one too: `Request(delivery.raw)`."""

    kind = "http"

    @property
    def method(self) -> str:
        return str(self.raw["requestContext"]["http"]["method"])

    @property
    def path(self) -> str:
        return str(self.raw["rawPath"])

    @cached_property
    def headers(self) -> Headers:
        return Headers(self.raw.get("headers"))

    @cached_property
    def cookies(self) -> dict[str, str]:
        """The gateway takes them out of the headers, and an emulator may not."""
        pairs = (each.partition("=") for each in self.raw.get("cookies") or self.headers.get("cookie", "").split(";"))
        return {name.strip(): value.strip() for name, sign, value in pairs if sign}

    @cached_property
    def claims(self) -> dict[str, Any]:
        """Of the caller: a token's claims, a Lambda authorizer's context, or IAM's identity."""
        result = self.raw["requestContext"].get("authorizer") or {}
        return dict((result.get("jwt") or {}).get("claims") or result.get("lambda") or result.get("iam") or {})

    @cached_property
    def body(self) -> bytes:
        """Exactly as it was sent."""
        body = body_in(self.raw)
        return body.encode(errors="surrogatepass") if isinstance(body, str) else body


class Response:
    """`str` and `bytes` are sent as they are, and any other body as JSON. Each cookie is a whole `Set-Cookie` value."""

    def __init__(
        self, body: Any = None, status: int = 200, headers: Mapping[str, str] | None = None, cookies: Sequence[str] = ()
    ) -> None:
        self.body, self.status, self.headers = body, _checked(status, 200), dict(headers or {})
        if isinstance(cookies, Mapping):
            raise TypeError('cookies must be a list of Set-Cookie values, such as ["a=b; Secure"]')
        self.cookies = [cookies] if isinstance(cookies, str) else list(cookies)


class HttpError(RoutedError):
    """Answer with this status, and tell the caller `detail`."""

    def __init__(self, status: int, detail: str = "", *, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(status, detail)
        self.status, self.detail, self.headers = _checked(status, 400), detail, dict(headers or {})


def body_in(event: Any) -> str | bytes:
    body: str = event.get("body") or ""
    return a2b_base64(body) if event.get("isBase64Encoded") else body


def _checked(status: Any, lowest: int) -> int:
    if not (isinstance(status, int) and lowest <= status <= 599):
        raise ValueError(f"the status must be a number from {lowest} to 599")
    return int(status)
