"""`routed send`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from routed.bundling.reader import ManifestReader
from routed.bundling.requirements import requirements_of
from routed.bundling.selection import collect
from routed.bundling.target import Target
from routed.cli.deployed import DeployedSource, Deployment
from routed.cli.output import MISUSED, CommandError, note, print_json, say
from routed.cli.project import Project
from routed.plan.description import Described
from routed.plan.manifest import RouteInfo
from routed.plan.options import at_run_time
from routed.registry.delivery import Reject
from routed.registry.errors import PublishError, nearest
from routed.registry.publisher import Sending
from routed.runtime.aws.sending import sender_for
from routed.runtime.route.decoding import json_or_none, text_of
from routed.runtime.route.keys import key_in_body, showable
from routed.runtime.route.serializing import as_text, with_key, within


def send_message(
    project: Project, deployment: Deployment, source: str, key: str | None, data: bytes, sending: Sending
) -> None:
    deployed = deployment.sources(source)
    if instead := deployed[0].declared.how_to_send:
        raise CommandError(f'nothing can be sent to the {deployed[0].kind} source "{source}". {instead}.', MISUSED)
    try:
        body = text_of(data)
    except Reject as rejected:
        raise CommandError(f"nothing was sent: {rejected.reason}.", MISUSED) from None

    layout, value = deployed[0].layout, json_or_none(body)
    if layout.payload and isinstance(value, dict) and layout.payload[0] not in value:  # It is the payload alone.
        body = as_text(within(layout.payload, body))
    receivers = _receivers(project.describe(), deployment.name, deployed, key, body)
    for _, function, route in receivers:
        code = collect(Path(function.entry), map(Path, function.include), "routed send", function.exclude)
        reader = ManifestReader(code, requirements_of(code.entry), function.environment, Target(function.python))
        if problem := reader.sample_problem(
            source=source,
            key=route.key if route.source and route.source.by_pattern else key,
            body=body,
            options=at_run_time(function.plan.options),
        ):
            raise CommandError(f"nothing was sent: {function.plan.name} would reject it: {problem}.", MISUSED)

        attributes = {**(sending.attributes or {}), **({layout.attribute: key} if layout.attribute and key else {})}
        if route.source and route.source.filters_out(value, attributes):
            note(
                f"{function.plan.name} will not get it: it does not match the pattern of {route.source.label}.",
                "yellow",
            )
    addresses = {_address(target, route): (target, route) for target, _, route in receivers}
    if len(addresses) > 1:
        raise CommandError(f'several functions have their own "{source}". Choose one with --function.', MISUSED)
    [(address, (target, route))] = addresses.items()
    assert route.source is not None
    if route.source.responds:
        if sending.delay or sending.attributes:
            raise CommandError(f"{route.source.label} takes no delay and no attributes.", MISUSED)
        return _invoke(deployment, target, key, body)
    sender = sender_for(deployment.call, route.source, address, sending)
    with _as_wrong_input():
        entries = sender.entries(key, [body], {})
    sender.send_all(entries, time.sleep)
    return say(f"Sent {key or 'a message'} to {route.source.label}.")


def _invoke(deployment: Deployment, target: DeployedSource, key: str | None, body: str) -> None:
    with _as_wrong_input():
        request = with_key(body, target.layout.field, key)
    response, error = deployment.invoke(target, request.encode() if isinstance(request, str) else request)
    if error:
        raise CommandError(f"{target.function} failed: {error}")
    print_json(response)


@contextmanager
def _as_wrong_input() -> Iterator[None]:
    try:
        yield
    except PublishError as error:
        raise CommandError(str(error), MISUSED) from None


def _receivers(
    functions: list[Described], stack: str, deployed: list[DeployedSource], key: str | None, body: str
) -> list[tuple[DeployedSource, Described, RouteInfo]]:
    """The consumers that are to judge a message, each with a route: those that take its key, if it has one key."""
    one_key = key or showable(key_in_body(body, deployed[0].layout.field))
    found, keys = [], []
    for target in deployed:
        namesakes = [
            each for each in functions if each.plan.name == target.function and target.source in each.plan.consumers
        ]
        if not namesakes:
            raise CommandError(f"{target.label} is deployed, but is not in this folder's app.", MISUSED)
        function = next((each for each in namesakes if each.stack == stack), namesakes[0])
        consumer = function.plan.consumers[target.source]
        keys += [route.key for route in consumer.routes if route.key]
        if route := consumer.route_for(one_key) if one_key or consumer.source.by_pattern else consumer.routes[0]:
            found.append((target, function, route))
    if not found:
        problem = f'has no key "{one_key}".{nearest(one_key, keys)}' if one_key else "needs a key."
        raise CommandError(f'"{deployed[0].source}" {problem}', MISUSED)
    return found


def _address(target: DeployedSource, route: RouteInfo) -> str:
    if target.buses and route.source:
        if route.source.resource not in target.buses:
            raise CommandError(f"{route.source.label} is not deployed yet.", MISUSED)
        return target.buses[route.source.resource]
    return target.address or target.queue or target.lambda_name
