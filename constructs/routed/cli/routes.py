"""`routed routes`."""

from typing import Any

from routed.cli.output import print_json, print_table, say
from routed.plan.description import Described
from routed.plan.manifest import RouteInfo
from routed.plan.summary import policy, selector, settings
from routed.sources.schedule.plan import next_runs


def print_routes(functions: list[Described], as_json: bool) -> None:
    listed = [_function(each) for each in functions]
    if as_json:
        return print_json(listed)
    for function in listed:
        rows: list[tuple[object, ...]] = [
            (
                source["kind"],
                source["name"],
                (route["key"] or "*") + (f" [{route['selector']}]" if route["selector"] else ""),
                route["handler"]
                + "".join(f" ({each})" for each in ["idempotent"] * route["idempotent"] + route["scoped"]),
                route["takes"],
                source["on_failure"],
            )
            for source in function["sources"]
            for route in source["routes"]
        ]
        print_table(
            ("Kind", "Source", "Key", "Handler", "Model", "On failure"),
            rows,
            f"{function['stack']}/{function['function']}",
        )
        for source in (each for each in function["sources"] if each["settings"]):
            say(f"{source['name']} has {source['settings']}")
        if function["wrappers"]:
            say(f"Wrapped in {', '.join(function['wrappers'])}")
        if function["alias"]:
            say(f"Triggered through the alias {function['alias']}")
        for route in (route for source in function["sources"] for route in source["routes"] if route["next_runs"]):
            counted = ", counted from a deployment now" if route["selector"].startswith("rate") else ""
            say(f"{route['key']} runs next at {', '.join(route['next_runs'])}{counted}")
        for each in function["publishes"]:
            say(f"Publishes {each['key'] or '*'} ({each['model']}) to {each['to']}")
        say("")
    return None


def _function(function: Described) -> dict[str, Any]:
    plan = function.plan
    sources = [
        {
            "name": name,
            "kind": consumer.source.kind,
            "on_failure": policy(consumer),
            "settings": settings(consumer),
            "routes": [_route(route, consumer.enabled) for route in consumer.routes],
        }
        for name, consumer in plan.consumers.items()
    ]
    publishes = [{"key": each.key, "model": each.model, "to": each.source.label} for each in plan.publications]
    about = {"stack": function.stack, "function": plan.name, "alias": function.alias, "wrappers": plan.wrappers}
    return about | {"sources": sources, "publishes": publishes}


def _route(route: RouteInfo, enabled: bool) -> dict[str, Any]:
    about = {
        name: getattr(route, name) for name in ("key", "handler", "model", "takes", "idempotent", "scoped", "where")
    }
    return about | {"selector": selector(route), "next_runs": next_runs(route) if enabled else []}
