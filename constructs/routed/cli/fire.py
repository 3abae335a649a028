"""`routed fire`."""

import json
from uuid import uuid4

from routed.cli.deployed import Deployment
from routed.cli.output import MISUSED, CommandError, say, step
from routed.registry.errors import nearest
from routed.sources.schedule import Schedule
from routed.sources.schedule.wire import BY_HAND, now


def fire_schedule(deployment: Deployment, key: str) -> None:
    """Invoke the function with the deployed schedule's own input."""
    functions = {each.target: each for each in deployment.sources() if each.kind == Schedule.kind}
    ticks = []
    for identity in deployment.resources("AWS::Scheduler::Schedule"):
        group, _, name = identity.rpartition("/")
        try:
            target = deployment.call("scheduler", "get_schedule", Name=name, GroupName=group or "default")["Target"]
            tick = json.loads(target["Input"])
            ticks.append((tick["detail-type"], functions[target["Arn"].partition(":function:")[2]], tick))
        except (
            LookupError,
            ValueError,
            TypeError,
            deployment.client("scheduler").exceptions.ResourceNotFoundException,
        ):
            continue  # One of the user's own schedules.
    chosen = [(function, tick) for known, function, tick in ticks if known == key]
    if not chosen:
        raise CommandError(
            f'{deployment.name} has no schedule "{key}".{nearest(key, [each[0] for each in ticks])}', MISUSED
        )
    if len(chosen) > 1:
        raise CommandError(f'several functions have a schedule "{key}". Choose one with --function.', MISUSED)
    [(function, tick)] = chosen
    tick |= {"id": f"{BY_HAND}{uuid4()}", "time": now()}
    with step(f"Running {key}"):
        _, error = deployment.invoke(function, json.dumps(tick).encode())
    if error:
        raise CommandError(f"{key} failed: {error}")
    say(f"{key} ran on {function.function}.")
