"""Finds what an app no longer does of all that its contract promised."""

import json
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from routed.plan.contracts.comparison import Sides, Weight, gaps
from routed.plan.contracts.openapi import MEDIA
from routed.plan.contracts.terms import Term
from routed.plan.contracts.values import NO_EXAMPLE
from routed.plan.contracts.wording import change
from routed.plan.manifest import Schema
from routed.registry.layout import Layout

_DRAIN = "Add the new one beside it, move the producers, and drain and redrive the old one before you remove it."


class Finding(NamedTuple):
    where: str
    subject: str
    text: str
    is_breaking: bool = True
    """Otherwise it could not be judged."""
    example: str | None = None
    """JSON that would break."""


def findings(old: Sequence[Term], new: Sequence[Term], registries: Mapping[tuple[str, str], str]) -> list[Finding]:
    """`registries` has the place of each function's, by its stack and name."""
    by_place: dict[Hashable, list[Term]] = {}
    for term in new:
        by_place.setdefault(_place(term), []).append(term)
    found: list[Finding] = []
    for before in old:
        here = by_place.get(_place(before), [])
        after = _successor(before, here)
        where = (
            after.where
            if after
            else here[0].where
            if here
            else registries.get((before.stack, before.function), "cdk.json:1")
        )
        problems = _changes(before, after) if after else _removal(before, here, new)
        found += (Finding(where, _subject(before), *each) for each in problems)
    return list(dict.fromkeys(found))


Problem = tuple[str, bool, str | None]


def _place(term: Term) -> Hashable:
    """A shared queue and an API outlast the function that serves them. Any other source has a buffer or a position."""
    source = term.source
    is_free = source.shared and (source.sole_consumer or source.responds or not term.is_received)
    return term.stack, None if is_free else term.function, term.is_received, source.kind, source.name


def _subject(term: Term) -> str:
    key = f'"{term.key}"' if term.key else "any key"
    label = (
        term.source.label
        if term.source.by_pattern or term.source.names_its_inputs
        else f'{key} on {term.source.kind} "{term.source.name}"'
    )
    return f"{term.function} {'receives' if term.is_received else 'publishes'} {label}"


def _successor(before: Term, here: list[Term]) -> Term | None:
    """Its own route; else the one that takes every other key."""
    here = sorted(here, key=lambda each: each.function != before.function)
    same = (each for each in here if each.source.slot(each.key) == before.source.slot(before.key))
    others = (each for each in here if each.key is None and each.source.slot(None) == before.source.slot(None))
    return next(same, None) or (next(others, None) if before.is_received and not before.source.by_pattern else None)


def _removal(before: Term, here: list[Term], everything: Sequence[Term]) -> Iterator[Problem]:
    source = before.source
    if before.is_received and any(source.sent_key(before.key) in getattr(each.source, "ignore", ()) for each in here):
        return
    moved = next(
        (
            each
            for each in everything
            if (each.stack, each.is_received, each.key) == (before.stack, before.is_received, before.key)
            and before.key
            and each not in here
        ),
        None,
    )
    if moved:
        yield (
            f'it has moved to {moved.source.kind} "{moved.source.name}" of {moved.function}, at {moved.where}. '
            "Keep it here too, until nothing uses this place.",
            True,
            None,
        )
    elif not before.is_received:
        yield "it is no longer published. Keep it until its readers have gone.", True, None
    elif source.responds or source.store == "failure queue":
        yield (
            "the route is gone. Keep it until nothing calls it, and none of its failures waits for a redrive.",
            True,
            None,
        )
    elif here:
        yield (
            "the route is gone, so its messages would be dead-lettered. Keep it, or add the key to ignore=.",
            True,
            None,
        )
    else:
        yield (
            "the source is gone from this function, so nothing would read what waits. Drain and redrive it first.",
            True,
            None,
        )


def _changes(before: Term, after: Term) -> Iterator[Problem]:
    old, new = before.source, after.source
    if old.ordered != new.ordered or before.resource != after.resource:
        why = (
            f"fifo={new.ordered}"
            if old.ordered != new.ordered
            else "it is supplied another way, or its construct has moved"
        )
        yield f"its {old.kind} would be replaced, with all that waits in it left behind: {why}. {_DRAIN}", True, None
    yield from _layout_changes(old.layout, new.layout, is_received=before.is_received)
    if before.is_received:
        yield from ((text, is_breaking, None) for text, is_breaking in new.narrowings(old))
    is_request = old.names_its_inputs
    sides = Sides(key=new.layout.rider[:1] * (not is_request), splits_arrays=not is_request, is_open=before.is_received)
    if before.is_received:
        schemas = _as_requests(before, after) if is_request else (before.schema, after.schema)
        yield from _worded(*schemas, sides, old.layout, is_received=True)
    else:
        yield from _worded(
            after.schema, before.schema, sides._replace(splits_arrays=False), new.layout, is_received=False
        )
    if before.response is not None:
        response = after.response or {}
        if response.get(MEDIA) != before.response.get(MEDIA):
            yield "its response has another content type. Give that a new path.", True, None
        for text, *rest in _worded(
            response, before.response, Sides(key=(), splits_arrays=False), Layout(), is_received=False
        ):
            yield f"in its response, {text.replace('the payload', 'the whole')}", *rest  # type: ignore[misc]


def _layout_changes(old: Layout, new: Layout, *, is_received: bool) -> Iterator[Problem]:
    if is_received:
        moved = old.attribute not in (None, new.attribute) or old.field not in ((), new.field)
    else:
        moved = (old.attribute or old.field) != (new.attribute or new.field)
    if moved:
        yield (
            f"its key has moved from the {old.key_place} to the {new.key_place}. Use a new source for the new form.",
            True,
            None,
        )
    if old.payload != new.payload:
        yield "its payload has moved within the body (payload_from). Use a new source for the new form.", True, None
    if is_received and old.default_key not in (None, new.default_key):
        yield f'a message with no key no longer counts as "{old.default_key}". Keep default_key.', True, None


def _as_requests(before: Term, after: Term) -> tuple[Schema, Schema]:
    """A path's parameters go by their position, and a plain string takes any text."""
    names = dict(zip(*(getattr(each.source, "parameters", ()) for each in (after, before)), strict=True))
    parts: dict[str, Any] = dict(after.schema["properties"])
    for place in ("path", "query"):
        renamed = names if place == "path" else {}
        fields: dict[str, Any] = {
            renamed.get(name, name): {}
            if each.keys() <= {"type", "default", "description"} and each.get("type") == "string"
            else each
            for name, each in parts[place]["properties"].items()
        }
        parts[place] = {
            "type": "object",
            "properties": fields,
            "required": [renamed.get(each, each) for each in parts[place]["required"]],
        }
    if MEDIA in parts.get("body", {}):
        parts["body"] = {}
    return before.schema, after.schema | {"properties": parts}


def _worded(offered: Schema, taken: Schema, sides: Sides, layout: Layout, *, is_received: bool) -> Iterator[Problem]:
    for gap in gaps(offered, taken, sides):
        body = gap.example
        for name in () if body is NO_EXAMPLE else reversed(layout.payload):
            body = {name: body}
        text = change(gap, is_received=is_received)
        if gap.weight == Weight.UNJUDGED and gap.kind not in ("code", "size"):
            text = f"{text.partition('. ')[0]}, but whether that matters depends on code or a pattern."
        yield text, gap.weight > Weight.UNJUDGED, None if body is NO_EXAMPLE else json.dumps(body)
