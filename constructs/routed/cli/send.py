"""`routed send`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from routed.bundling.files import collect
from routed.bundling.reader import Reader
from routed.bundling.requirements import requirements_of
from routed.bundling.target import Target
from routed.cli.deployed import DeployedSource, Deployment
from routed.cli.output import MISUSED, CommandError, print_json, say
from routed.cli.project import Project
from routed.plan.description import Described
from routed.registry.delivery import Reject
from routed.registry.errors import PublishError, nearest
from routed.registry.manifest import RouteInfo
from routed.registry.sources import Event
from routed.runtime.decoding import text_of
from routed.runtime.keys import KEY, peek, showable
from routed.runtime.publishing import entries_for, send_all
from routed.runtime.senders import SENDERS, with_fields

_INSTEAD = {"schedule": "Use `routed fire KEY`", "blob": "Put an object in the bucket", "change": "Write to the table"}


def send_message(
    project: Project, deployment: Deployment, source: str, key: str | None, data: bytes, group: str | None
) -> None:
    deployed = deployment.sources(source)
    if deployed[0].kind in _INSTEAD:
        raise CommandError(
            f'only AWS sends to the {deployed[0].kind} "{source}". {_INSTEAD[deployed[0].kind]}.', MISUSED
        )
    try:
        body = text_of(data)
    except Reject as rejected:
        raise CommandError(f"nothing was sent: {rejected.reason}.", MISUSED) from None

    routed = _routes(project.describe(), deployment.name, deployed, key or showable(peek(body)))
    for _, function, route in routed:
        code = collect(Path(function.entry), map(Path, function.include), "routed send")
        reader = Reader(code, requirements_of(code.entry), function.environment, Target(function.python))
        if problem := reader.sample_problem(source=source, key=route.key, body=body):
            raise CommandError(f"nothing was sent: {function.plan.name} would reject it: {problem}.", MISUSED)

    addresses = {_address(target, route): (target, route) for target, _, route in routed}
    if len(addresses) > 1:
        raise CommandError(f'several functions have their own "{source}". Choose one with --function.', MISUSED)
    [(address, (target, route))] = addresses.items()
    assert route.source is not None
    if target.kind == "invoke":
        return _invoke(deployment, target, key, body)
    sender = SENDERS[target.kind](deployment.call, route.source, address, group)
    with _as_wrong_input():
        entries = entries_for(sender, key, [body])
    send_all(sender, entries, time.sleep)
    return say(f"Sent {key or 'a message'} to {route.source.label}.")


def _invoke(deployment: Deployment, target: DeployedSource, key: str | None, body: str) -> None:
    with _as_wrong_input():
        request = with_fields(body, {KEY: key} if key else {})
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


def _routes(
    functions: list[Described], stack: str, deployed: list[DeployedSource], key: str | None
) -> list[tuple[DeployedSource, Described, RouteInfo]]:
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
        if route := consumer.route_for(key or target.default_key):
            found.append((target, function, route))
    if not found:
        problem = f'has no key "{key}".{nearest(key, keys)}' if key else "needs a key, and the body has no event_type."
        raise CommandError(f'"{deployed[0].source}" {problem}', MISUSED)
    return found


def _address(target: DeployedSource, route: RouteInfo) -> str:
    if isinstance(route.source, Event):
        if route.source.bus not in target.buses:
            raise CommandError(f"{route.source.label} is not deployed yet.", MISUSED)
        return target.buses[route.source.bus]
    return target.address or target.queue or target.lambda_name
