"""`routed send`: validates messages with the app's own code, then sends them."""

import json
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from routed.cli.output import MISUSED, CommandError, note, print_json, say
from routed.cli.project import Project
from routed.cli.synth_result import reader_of
from routed.cli.system import System
from routed.plan.description import Described
from routed.plan.manifest import RouteInfo
from routed.plan.options import runtime_options
from routed.registry.delivery import Reject
from routed.registry.errors import PublishError, nearest
from routed.registry.publisher import SendOptions
from routed.registry.source import Source
from routed.runtime.aws.outputs import DeployedSource
from routed.runtime.body.decoding import json_or_none, text_of
from routed.runtime.body.keys import as_text, key_in_body, showable, within
from routed.runtime.wire import SavedMessage
from routed.saved_events import file_text, key_beside_body, messages_in, own_key


class SendRequest(NamedTuple):
    """The arguments of `routed send`."""

    source: str
    key: str | None
    data: bytes
    send_options: SendOptions
    is_raw: bool = False


class _Message(NamedTuple):
    body: str | bytes
    key: str | None
    send_options: SendOptions


class _Receiver(NamedTuple):
    """A function that has a route for a message."""

    target: DeployedSource
    function: Described
    route: RouteInfo


def send_message(project: Project | None, connect: Callable[[], System], request: SendRequest) -> None:
    """Send every message in the file, or none if any of them would be rejected."""
    with ThreadPoolExecutor(2) as pool:
        validator = _Validator(pool, request)
        cached = project.cached_functions() if project else None
        # To save time, start validating with the likely functions while AWS is asked which are deployed.
        likely = [function for function in cached or () if request.source in function.plan.consumers]
        for function in likely[:2]:
            with suppress(CommandError):
                validator.start(function)

        deployment = connect()
        deployed = deployment.sources(request.source)
        if instead := deployed[0].declared.how_to_send:
            raise CommandError(
                f'nothing can be sent to the {deployed[0].kind} source "{request.source}". {instead}.', MISUSED
            )
        functions = deployment.functions(deployed) or cached or (project or Project.here()).describe()
        targets = [(target, function_of(target, functions, deployment.name)) for target in deployed]
        _, first_function = targets[0]
        messages = _messages(request, first_function.plan.consumers[request.source].source)
        receivers = [_receivers(request, message, targets) for message in messages]
        for _, function in targets:
            for index, problem in enumerate(validator.start(function).result()):
                if problem and any(receiver.function is function for receiver in receivers[index]):
                    which = f"record {index + 1}" if len(messages) > 1 else "it"
                    raise CommandError(
                        f"nothing was sent: {function.plan.name} would reject {which}: {problem.rstrip('.')}.", MISUSED
                    )
    sends = [_prepare(deployment, request, message, receivers[index]) for index, message in enumerate(messages)]
    for send in sends:
        send()


class _Validator:
    """Runs the messages through a function's own dispatcher, in a subprocess. Identical checks run only once."""

    def __init__(self, pool: ThreadPoolExecutor, request: SendRequest) -> None:
        self._pool, self._request = pool, request
        self._started: dict[str, Future[list[str | None]]] = {}

    def start(self, function: Described) -> "Future[list[str | None]]":
        """Return a future with each message's problem, or None for a valid message."""
        samples = [] if self._request.is_raw else self._samples(function)
        identity = json.dumps([function.entry, function.include, function.environment, samples])
        if identity not in self._started:
            self._started[identity] = self._pool.submit(
                lambda: reader_of(function).sample_problems(samples) if samples else []
            )
        return self._started[identity]

    def _samples(self, function: Described) -> list[dict[str, Any]]:
        source = function.plan.consumers[self._request.source].source
        options = runtime_options(function.plan.options)
        samples = []
        for body, key, _ in _messages(self._request, source):
            if source.by_pattern:
                route = _route_for(function, self._request, key)
                key = route.key if route else None
            samples.append({"source": self._request.source, "key": key, "body": body, "options": options})
        return samples


def _saved_messages(request: SendRequest, source: Source) -> list[SavedMessage]:
    """Return the messages in the file if it is a whole Lambda event from this kind of source, or else the file."""
    if request.is_raw:
        return [SavedMessage(request.data, {}, None)]
    try:
        text = file_text(request.data)
        messages = messages_in(text, source) or [SavedMessage(text, {}, None)]
        return [saved._replace(body=text_of(saved.body)) for saved in messages]
    except Reject as rejected:
        raise CommandError(f"nothing was sent: {rejected.reason}.", MISUSED) from None


def _messages(request: SendRequest, source: Source) -> list[_Message]:
    """Return the file's messages, with the key and the options from the command line applied."""
    layout = source.layout
    messages = []
    for saved in _saved_messages(request, source):
        body, attributes = saved.body, {**saved.attributes, **(request.send_options.attributes or {})}
        message = saved._replace(attributes=attributes)
        key = key_beside_body(message, layout)
        found_key = key if request.is_raw else own_key(message, layout)
        attributes.pop(layout.attribute or "", None)
        if request.key and found_key not in (None, request.key) and not source.by_pattern:
            raise CommandError(
                f'nothing was sent: a message has the key "{found_key}", and not "{request.key}". '
                "Give * to keep its own.",
                MISUSED,
            )
        if layout.payload and not request.is_raw:
            value = json_or_none(body)
            if isinstance(value, dict) and layout.payload[0] not in value:  # The body is only the payload, so wrap it.
                body = as_text(within(layout.payload, body))
        group = request.send_options.group or saved.group
        send_options = request.send_options._replace(group=group, attributes=attributes)
        messages.append(_Message(body, request.key or key, send_options))
    return messages


def function_of(target: DeployedSource, functions: list[Described], stack: str) -> Described:
    candidates = [
        function
        for function in functions
        if function.plan.name == target.function and target.source in function.plan.consumers
    ]
    if not candidates:
        raise CommandError(f"{target.label} is deployed, but is not in this folder's app.", MISUSED)
    return next((function for function in candidates if function.stack == stack), candidates[0])


def _receivers(
    request: SendRequest, message: _Message, targets: list[tuple[DeployedSource, Described]]
) -> list[_Receiver]:
    """Return the functions that have a route for the message, or raise if none has."""
    consumers = [function.plan.consumers[request.source] for _, function in targets]
    key = message.key or showable(key_in_body(message.body, consumers[0].source.layout.field))
    found = []
    for target, function in targets:
        if route := _route_for(function, request, key):
            found.append(_Receiver(target, function, route))
    if not found:
        keys = [route.key for consumer in consumers for route in consumer.routes if route.key]
        problem = f'has no key "{key}".{nearest(key, keys)}' if key else "needs a key."
        raise CommandError(f'"{request.source}" {problem}', MISUSED)
    return found


def _route_for(function: Described, request: SendRequest, key: str | None) -> RouteInfo | None:
    consumer = function.plan.consumers[request.source]
    if consumer.source.by_pattern:
        sent_with_key = (route for route in consumer.routes if route.source and route.source.sent_key(None) == key)
        return consumer.route_for(key) or next(sent_with_key, None)
    return consumer.route_for(key) if key and not request.is_raw else consumer.routes[0]


def _prepare(
    deployment: System, request: SendRequest, message: _Message, receivers: list[_Receiver]
) -> Callable[[], None]:
    """Return a function that sends the message. Raise now if it would be refused, before any message is sent."""
    addresses = {_address(target, route): (target, route.source) for target, _, route in receivers}
    if len(addresses) > 1:
        raise CommandError(f'several functions have their own "{request.source}". Choose one with --function.', MISUSED)
    [(target, source)] = addresses.values()
    assert source is not None
    body, key, send_options = message
    if request.is_raw and not source.layout.attribute and not isinstance(json_or_none(body), dict):
        key = None  # The message has neither an attribute nor a JSON object to carry a key.
    try:
        deliver = deployment.prepare(target, source, key, body, send_options)
    except PublishError as error:
        raise CommandError(str(error), MISUSED) from None
    attributes = dict(send_options.attributes or {})
    if key:
        attributes[source.layout.attribute or ""] = key
    for _, function, route in receivers:
        if route.source and route.source.filters_out(json_or_none(body), attributes):
            note(
                f"{function.plan.name} will not get it: it does not match the pattern of {route.source.label}.",
                "yellow",
            )

    def send() -> None:
        response = deliver()
        if response is not None or source.responds:
            print_json(response)
        else:
            say(f"Sent {key or 'a message'} to {source.label}.")

    return send


def _address(target: DeployedSource, route: RouteInfo) -> str | None:
    if target.buses and route.source:
        return route.source.resource
    return target.address or target.queue or target.lambda_name
