"""Writes the manifest of live registries."""

import json
from collections.abc import Iterable
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from routed.plan.schemas import schema_of
from routed.registry.delivery import Reject
from routed.registry.errors import RegistryError
from routed.registry.event_registry import EventRegistry
from routed.registry.manifest import Manifest, Publication, RouteInfo
from routed.registry.models import takes_both_images
from routed.registry.routes import Route, RouteSet, model_name
from routed.registry.sources import Change, Schedule
from routed.runtime.decoding import Document
from routed.runtime.payloads import Reader
from routed.runtime.transports.schedule import tick


def describe(registries: Iterable[EventRegistry]) -> Manifest:
    manifest, admitted = Manifest(), RouteSet()
    for registry in registries:
        for route in registry.routes:
            try:
                admitted.add(route)
                manifest.routes.append(_route(route))
            except RegistryError as error:
                manifest.problems.append(f"{route.where}: {error}")
        for publisher in registry.publishers:
            model, raw = model_name(publisher.model), publisher.model in (str, bytes)
            schema = None if raw else schema_of(publisher.adapter, "serialization")
            if '"writeOnly": true' in json.dumps(schema, default=repr):
                manifest.problems.append(
                    f"{publisher.where}: {model} has a secret field, which would be published as asterisks. "
                    "Publish a reference to the secret, or give the field a serializer that returns str."
                )
            manifest.publications.append(Publication(publisher.key, publisher.source, model, schema, publisher.where))
    return manifest


def _route(route: Route) -> RouteInfo:
    model = route.event_model
    return RouteInfo(
        key=route.key,
        source=route.source,
        handler=route.handler.name,
        model=model and model_name(model),
        schema=None if model in (str, bytes) else schema_of(route.adapter, "validation"),
        where=route.where,
        idempotent=bool(route.idempotent),
        takes_nothing=not route.handler.arguments,
        needs_image=isinstance(route.source, Change) and not takes_both_images(model),
        tick_problem=_tick_problem(route) if isinstance(route.source, Schedule | None) else None,
    )


def _tick_problem(route: Route) -> str | None:
    detail: Any = getattr(route.source, "detail", None)
    try:
        detail = json.loads(json.dumps(to_jsonable_python(detail), allow_nan=False))
    except (PydanticSerializationError, ValueError):
        return "its detail cannot be written as JSON. Use plain values or a pydantic model"
    try:
        event = tick(route.key or "", detail, "0", "2030-01-01T00:00:00Z")
        Reader(route.event_model, route.adapter).read(Document(event if detail is None else detail))
    except Reject as rejected:
        given = "its detail" if detail is not None else "a tick's id, source, detail-type, time and detail"
        return f"the model would reject {given} on every run ({rejected.reason}). Give a detail= that fits"
    except Exception:  # A validator that needs something which only the deployed function has.
        return None
    return None
