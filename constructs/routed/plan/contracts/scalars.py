"""The gaps between two schemas of one plain type."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from math import inf
from typing import Any

from pydantic import TypeAdapter

from routed.plan.contracts.gap import Gap, Weight, in_words, limit_in_words
from routed.plan.contracts.schemas import LIMITS
from routed.plan.contracts.values import NO_EXAMPLE, admits, bounds, numbers_near
from routed.plan.manifest import Schema

TIMES = {"date-time": datetime, "date": date, "time": time, "duration": timedelta}
_SIDES = ("gt", "ge", "lt", "le")
_DIGITS = {"max_digits": "digits", "decimal_places": "decimal places", "whole_digits": "digits before the point"}
_RULES = {
    "strict": ("lax", "strict"),
    "strip_whitespace": ("the text as it is", "the stripped text"),
    "utf8": ("any bytes", "UTF-8 text"),
    "tz_constraint": ("any time", "{} times"),
    "unit": ("no unit", "{}"),
    "now_op": ("any time", "the {}"),
    "allowed_schemes": ("any scheme", "the schemes {}"),
    "gt": ("no bound", "above {}"),
    "ge": ("no bound", "at least {}"),
    "lt": ("no bound", "below {}"),
    "le": ("no bound", "at most {}"),
} | {name: ("no bound", f"at most {{}} {unit}") for name, unit in _DIGITS.items()}
"""Each limit in words: without it, and with it."""


def limit_gaps(one: Schema, other: Schema) -> Iterator[Gap]:
    ours, said_digits = one.get(LIMITS, {}), False
    for name, limit in other.get(LIMITS, {}).items():
        own, (without, within) = ours.get(name), _RULES[name]
        is_kept: bool | None = ours.get(name, ours.get("max_digits", inf)) <= limit if name in _DIGITS else own == limit
        if name in _SIDES:
            own_name = next((each for each in _SIDES if each[0] == name[0] and each in ours), name)
            own, without = None, _RULES[own_name][1].format(ours[own_name]) if own_name in ours else without
            is_kept = own_name in ours and _is_inside((own_name, ours[own_name]), (name, limit))
        if not is_kept and not (name == "whole_digits" and said_digits):
            said_digits |= name in _DIGITS
            kind = "zone" if is_kept is None else "type" if name == "unit" else "bound"
            weight = Weight.UNJUDGED if is_kept is None else Weight.SOME
            yield Gap(kind, without if own is None else within.format(own), within.format(limit), weight)


def _is_inside(own: tuple[str, str], other: tuple[str, str]) -> bool | None:
    """Of two bounds on one side of a time, each as its name and its value. None if only one has a time zone."""
    for kind in TIMES.values():
        with suppress(ValueError):
            ours, theirs = (TypeAdapter[Any](kind).validate_json(json.dumps(each[1])) for each in (own, other))
            if len({getattr(each, "tzinfo", None) is None for each in (ours, theirs)}) > 1:
                break
            if ours == theirs:
                return own[0].endswith("t") or other[0].endswith("e")
            return bool(ours > theirs) == own[0].startswith("g")
    return None


def number_gaps(one: Schema, other: Schema) -> Iterator[Gap]:
    (low, high), (lowest, highest) = bounds(one), bounds(other | {"type": one["type"]})
    near = numbers_near(low[0], high[0], lowest[0], highest[0]) if one["type"] != "string" else []
    sample = NO_EXAMPLE if LIMITS in one else first_refused(near, one, other)
    if low < lowest:
        yield Gap("bound", _edge("at least", "above", *low), _edge("at least", "above", *lowest), example=sample)
    if (high[0], not high[1]) > (highest[0], not highest[1]):
        yield Gap("bound", _edge("at most", "below", *high), _edge("at most", "below", *highest), example=sample)
    step = one.get("multipleOf", 1 if one["type"] == "integer" else None)
    if "multipleOf" in other and (step is None or step % other["multipleOf"]):
        yield Gap("bound", limit_in_words("multipleOf", one), limit_in_words("multipleOf", other), example=sample)


def text_gaps(one: Schema, other: Schema) -> Iterator[Gap]:
    sample = "x" if admits(one, "x") and not admits(other, "x") else NO_EXAMPLE
    ours, theirs = one.get("format"), other.get("format")
    takes_any_text = theirs in (None, "password", "path") or (theirs == "binary" and ours not in ("base64url", "hex"))
    if not (takes_any_text or theirs == ours or (theirs == "uuid" and str(ours).startswith("uuid"))):
        yield Gap("type", in_words([one]), in_words([other]), example=sample)
    if other.get("pattern") not in (None, one.get("pattern")):
        weight = Weight.UNJUDGED if "pattern" in one and sample is NO_EXAMPLE else Weight.SOME
        yield Gap("bound", limit_in_words("pattern", one), limit_in_words("pattern", other), weight, sample)


def first_refused(samples: list[Any], one: Schema, other: Schema) -> Any:
    return next((each for each in samples if admits(one, each) and not admits(other, each)), NO_EXAMPLE)


def _edge(closed: str, opened: str, limit: float, is_left_out: bool) -> str:
    return "no bound" if abs(limit) == inf else f"{opened if is_left_out else closed} {limit:g}"
