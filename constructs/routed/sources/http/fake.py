"""API Gateway in the harness, and a client for it."""

import json as jsonlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypedDict, Unpack
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

from routed.offline import ACCOUNT
from routed.plan.consumer import Consumer
from routed.registry.errors import RegistryError, quoted
from routed.sources.http import Http
from routed.sources.http.messages import Headers
from routed.sources.http.wire import scopes_in
from routed.testing.cloud import Cloud
from routed.testing.errors import HarnessError
from routed.testing.fakes import Fake, Send, body_of
from routed.testing.function import Function

MAX_REQUEST_BYTES = 6 * 1024 * 1024


class Given(TypedDict, total=False):
    json: Any
    content: str | bytes
    params: Any
    headers: Mapping[str, str]
    cookies: Mapping[str, str]
    claims: Mapping[str, Any]
    """Of the caller's token. Without them, only a public route answers."""
    api: str


@dataclass(frozen=True)
class HttpResponse:
    """With the commonest names of httpx's."""

    status_code: int
    headers: Headers
    content: bytes
    cookies: Mapping[str, str]

    @property
    def text(self) -> str:
        return self.content.decode()

    @property
    def is_success(self) -> bool:
        return 200 <= self.status_code < 300

    def json(self) -> Any:
        return jsonlib.loads(self.content)

    def raise_for_status(self) -> Self:
        if not self.is_success:
            raise HarnessError(f"The status is {self.status_code}: {self.content[:500]!r}")
        return self


class _Route(NamedTuple):
    function: Function
    source: Http
    where: str


class HttpFake(Fake):
    def __init__(self, cloud: Cloud) -> None:
        super().__init__(cloud)
        self._apis: dict[str, dict[str, _Route]] = {}

    def consume(self, function: Function, consumer: Consumer) -> None:
        routes = self._apis.setdefault(consumer.source.name, {})
        function.polled[consumer.source.name] = consumer.source.name
        for each in consumer.routes:
            assert isinstance(each.source, Http)
            earlier = routes.setdefault(each.source.shape, _Route(function, each.source, each.where))
            if earlier.function is not function:
                raise RegistryError(f"{each.where}: {each.source.label}: {earlier.where} claims it too. Remove one.")

    def send(self, send: Send, payload: Any) -> None:
        raise HarnessError("An API takes requests. Use harness.http.get(path), .post(path, json=...) and so on.")

    def request(self, method: str, url: str, given: Given) -> HttpResponse:
        if unknown := given.keys() - Given.__annotations__.keys():
            raise TypeError(f"a request takes {quoted(Given.__annotations__)}, and not {quoted(unknown)}")
        api = given.get("api") or (next(iter(self._apis)) if len(self._apis) == 1 else "api")
        if api not in self._apis:
            raise HarnessError(f'There is no API "{api}". There are: {quoted(self._apis)}. Pass api=.')
        path = urlsplit(url).path
        routes = (each for each in self._apis[api].values() if each.source.method == method.upper())
        found = [(match, each) for each in routes if (match := _match(each.source.path, path))]
        if not found:
            return _refusal(404, "Not Found")
        (_, parameters), route = min(found, key=lambda each: each[0][0])
        event = self._event(route.source, url, parameters, given)
        if not route.source.public:
            if given.get("claims") is None:
                return _refusal(401, "Unauthorized")
            token: dict[str, Any] = {"claims": {name: _claim(value) for name, value in given["claims"].items()}}
            if route.source.scopes and set(route.source.scopes).isdisjoint(scopes_in(token)):
                return _refusal(403, "Forbidden")
            event["requestContext"]["authorizer"] = {"jwt": token | {"scopes": scopes_in(token) or None}}
        if len(jsonlib.dumps(event)) > MAX_REQUEST_BYTES:
            return _refusal(413, "Request Entity Too Large")
        answer, error = self.cloud.invoke(route.function, event)
        if error:
            return _refusal(500, "Internal Server Error")
        body = b64decode(answer["body"]) if answer.get("isBase64Encoded") else answer["body"].encode()
        cookies = dict(each.partition(";")[0].partition("=")[::2] for each in answer.get("cookies", ()))
        return HttpResponse(answer["statusCode"], Headers(answer["headers"]), body, cookies)

    def _event(self, source: Http, url: str, parameters: dict[str, str], given: Given) -> dict[str, Any]:
        parts, key = urlsplit(url), source.route_key(None)
        query = "&".join(filter(None, [parts.query, _query(given.get("params"))]))
        body = _json(given["json"]) if "json" in given else given.get("content", "")
        headers = {"content-type": "application/json"} if "json" in given else {}
        headers |= {name.lower(): value for name, value in given.get("headers", {}).items()}
        cookies = [each.strip() for each in headers.pop("cookie", "").split(";") if each.strip()]
        about = {"accountId": ACCOUNT, "apiId": source.api, "routeKey": key, "stage": "$default"}
        about |= {"requestId": self.clock.new_id()}
        optional = {
            "body": body if isinstance(body, str) else b64encode(body).decode(),
            "cookies": cookies + [f"{name}={value}" for name, value in given.get("cookies", {}).items()],
            "pathParameters": parameters,
            "queryStringParameters": {name: ",".join(each) for name, each in parse_qs(query, True).items()},
        }
        http = {"method": source.method, "path": parts.path, "protocol": "HTTP/1.1", "sourceIp": "127.0.0.1"}
        return {
            **{"version": "2.0", "routeKey": key, "rawPath": parts.path, "rawQueryString": query, "headers": headers},
            **{name: value for name, value in optional.items() if value},
            "isBase64Encoded": isinstance(body, bytes),
            "requestContext": {**about, "http": http, "timeEpoch": int(self.clock.seconds * 1000)},
        }


class Client:
    """`harness.http`. Each call also runs what the handler published."""

    def __init__(self, call: Callable[[str, str, Given], HttpResponse]) -> None:
        self._call = call

    def request(self, method: str, url: str, **given: Unpack[Given]) -> HttpResponse:
        __tracebackhide__ = True
        return self._call(method, url, given)

    def get(self, url: str, **given: Unpack[Given]) -> HttpResponse:
        return self.request("GET", url, **given)

    def post(self, url: str, **given: Unpack[Given]) -> HttpResponse:
        return self.request("POST", url, **given)

    def put(self, url: str, **given: Unpack[Given]) -> HttpResponse:
        return self.request("PUT", url, **given)

    def patch(self, url: str, **given: Unpack[Given]) -> HttpResponse:
        return self.request("PATCH", url, **given)

    def delete(self, url: str, **given: Unpack[Given]) -> HttpResponse:
        return self.request("DELETE", url, **given)


def _match(template: str, path: str) -> tuple[list[int], dict[str, str]] | None:
    """How loosely each part matches, and the parameters. A whole match comes before one that takes the rest."""
    wanted, parts = template.split("/"), path.split("/")
    if greedy := template.endswith("+}"):
        parts[len(wanted) - 1 :] = ["/".join(parts[len(wanted) - 1 :])]
    pairs = list(zip(wanted, parts, strict=False))
    if len(wanted) != len(parts) or not all(part if name[:1] == "{" else name == part for name, part in pairs):
        return None
    looseness = [greedy, *(name.startswith("{") + name.endswith("+}") for name in wanted)]
    return looseness, {name.strip("{+}"): unquote(part) for name, part in pairs if name.startswith("{")}


def _query(params: Any) -> str:
    def text(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [*map(text, value)]
        return jsonlib.dumps(value) if isinstance(value, bool) else "" if value is None else value

    pairs = params.items() if isinstance(params, Mapping) else params or ()
    return params if isinstance(params, str) else urlencode([(name, text(each)) for name, each in pairs], doseq=True)


def _json(value: Any) -> str | bytes:
    return jsonlib.dumps(value) if isinstance(value, str) else body_of(value)


def _claim(value: Any) -> str:
    """The gateway gives every claim as a string."""
    if isinstance(value, list | tuple):
        return f"[{' '.join(map(_claim, value))}]"
    return value if isinstance(value, str) else jsonlib.dumps(value)


def _refusal(status: int, message: str) -> HttpResponse:
    """The gateway's own."""
    body = jsonlib.dumps({"message": message}).encode()
    return HttpResponse(status, Headers({"content-type": "application/json"}), body, {})
