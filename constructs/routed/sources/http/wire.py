"""API Gateway's requests, in its payload format 2.0."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from routed.registry.delivery import Reject
from routed.registry.errors import RegistryError
from routed.registry.handlers import model_name
from routed.registry.routes import Route
from routed.registry.source import Source
from routed.runtime.aws.provider import AwsProvider
from routed.runtime.aws.wiring import Wiring
from routed.runtime.context import Invocation, Message
from routed.runtime.report.logs import log
from routed.runtime.route.compiled import CompiledRoute, Pending, Run
from routed.runtime.route.decoding import json_or_none
from routed.runtime.settle.reply import failure_of
from routed.runtime.wires.base import Match, Wire
from routed.sources.http import Http
from routed.sources.http.binding import Binding
from routed.sources.http.messages import HttpError, Request
from routed.sources.http.responses import BYTES, BadResponse, Responder, problem

Respond = Callable[[Any], dict[str, Any]]


class _Endpoint(NamedTuple):
    source: Http
    bind: Callable[[Any], dict[str, Any]]
    call: Run
    respond: Respond


class HttpWire(Wire):
    answers_with = (HttpError, Reject)

    def __init__(self, source: Source, routes: Sequence[CompiledRoute], wiring: Wiring | None, reports: bool) -> None:
        super().__init__(source, routes, wiring, reports)
        self._endpoints: dict[str, _Endpoint] = {}

    def match_direct(self, event: Any, origin: str | None) -> Match:
        match event:
            case {"routeKey": str(key), "requestContext": {"apiId": api}}:
                if self.wiring is not None:
                    return Match.CERTAIN if self.wiring.sources.get(self.source.name) == api else Match.NO
                return Match.BY_KEY if key in self.router.routes else Match.LAST_RESORT
        return Match.NO

    def answer(self, event: Any, origin: str | None, invocation: Invocation, provider: AwsProvider | None) -> Any:
        if (failure := failure_of(invocation, event, self.receive)) is None:
            return invocation.response
        try:
            response = problem(failure.error, failure.id)
        except BadResponse as error:
            log.error("Request %s failed: %s", failure.id, error)
            return problem(error, failure.id)
        if isinstance(failure.error, self.answers_with):
            about = {"message_id": failure.id, "key": failure.key}
            log.info("Request %s is answered with %d.", failure.id, response["statusCode"], extra=about)
        return response

    def receive(self, message: Message) -> Pending:
        event = message.record
        key = message.known_key = event["routeKey"]
        source, bind, call, respond = self._endpoints.get(key) or self._new_endpoint(key)
        if not source.public:
            _authorize(source, event["requestContext"].get("authorizer"))
        message.payload = bind(event)
        if (pending := call(message, None)) is not None:
            return _later(pending, message, respond)
        message.lane.invocation.response = respond(message.result)
        return None

    def record_id(self, record: Any) -> str:
        return str(record["requestContext"].get("requestId"))

    def sent_at(self, record: Any) -> float | None:
        sent = record["requestContext"].get("timeEpoch")
        return None if sent is None else int(sent) / 1000

    def raw(self, record: Any) -> Any:
        return record

    def attributes(self, message: Message) -> Mapping[str, Any]:
        """Only those of a trace: middleware that logs attributes must not get the caller's token."""
        headers = Request(message.record).headers
        return {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}

    def sent(self, message: Message) -> Any:
        request, event = Request(message.record), message.record
        body: Any = None
        with suppress(ValueError):
            body = json_or_none(request.body) or request.body
        texts = (event.get(name) for name in ("pathParameters", "queryStringParameters", "rawQueryString"))
        return [body, *texts, [*request.headers.values()], request.cookies, [*request.claims.values()]]

    @staticmethod
    def facts(route: Route) -> dict[str, Any]:
        try:
            binding, responder = Binding(route), Responder(route)
        except RegistryError as error:
            return {"problems": [str(error)]}
        inputs = [
            ("body", "", each.annotation, False, BYTES)
            if each.place == "raw"
            else (each.place, each.alias, each.annotation, each.is_required, None)
            for each in sorted(binding.inputs, key=lambda each: each.place == "raw")
        ]
        model = binding.body and model_name(binding.body.annotation)
        return {"model": model, "inputs": inputs, "returns": responder.model, "media": responder.media}

    def _new_endpoint(self, key: str) -> _Endpoint:
        if (route := self.router.routes.get(key)) is None:
            log.warning("The API has a route that this version of the function lacks.")
            raise HttpError(404)
        source = route.route.source
        assert isinstance(source, Http)
        responder = Responder(route.route)
        route.shape, respond = (
            (responder.open, responder.respond) if route.has_middleware else (responder.respond, dict)
        )
        return self._endpoints.setdefault(key, _Endpoint(source, Binding(route.route).bind, route.call, respond))


async def _later(pending: Awaitable[None], message: Message, respond: Respond) -> None:
    await pending
    message.lane.invocation.response = respond(message.result)


def _authorize(source: Http, result: Any) -> None:
    """The gateway should have done the first half. Of the scopes, it asks for only one."""
    if not (result and ("jwt" in result or "iam" in result or "lambda" in result)):
        log.error("%s is not public, but the API let a request through with no authorizer.", source.label)
        raise HttpError(401)
    if source.scopes and (lacking := set(source.scopes).difference(scopes_in(result.get("jwt") or {}))):
        raise HttpError(403, f"the token lacks the scope {' '.join(sorted(lacking))}")


def scopes_in(token: Any) -> list[str]:
    """The gateway writes a claim that is a list as "[a b]"."""
    claims = token.get("claims") or {}
    texts = (str(claims.get(name) or "").strip("[]") for name in ("scope", "scp"))
    return [*(token.get("scopes") or ()), *(scope for text in texts for scope in text.split())]
