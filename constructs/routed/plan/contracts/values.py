"""Reads one schema: its alternatives, whether it takes a value, and a value that it takes."""

import json
import re
from contextlib import suppress
from math import ceil, floor, inf
from typing import Any

from routed.plan.contracts.schemas import CODE, KEYS, LIMITS, NAMES
from routed.plan.manifest import Schema

NO_EXAMPLE: Any = object()
TYPES = {
    "null": type(None),
    "boolean": bool,
    "integer": int,
    "number": float,
    "string": str,
    "array": list,
    "object": dict,
}
_FORMATS = {
    "date-time": "2030-01-01T00:00:00Z",
    "date": "2030-01-01",
    "time": "12:00:00",
    "duration": "PT1H",
    "decimal": "1",
    "email": "a@example.com",
    "uri": "https://example.com/",
    **dict.fromkeys(("uuid", "uuid4"), "00000000-0000-4000-8000-000000000000"),
}
_LARGEST_EXAMPLE, _DEEPEST_EXAMPLE = 300, 12


def resolved(node: Any, root: Schema) -> Schema:
    """What a reference leads to, with what stands beside it."""
    if not isinstance(node, dict):
        return {}
    if "$ref" not in node:
        return node
    target = resolved(root.get("$defs", {}).get(node["$ref"].rpartition("/")[2]), root)
    beside = {name: each for name, each in node.items() if name != "$ref"}
    return (
        target
        | beside
        | {name: target[name] + each for name, each in beside.items() if name == CODE and name in target}
    )


def choices(node: Schema, root: Schema) -> list[Schema]:
    """Its alternatives, each of one type or of any."""
    if members := node.get("anyOf") or node.get("oneOf"):
        tag = node.get("discriminator", {}).get("propertyName")
        found = [choice for each in members for choice in choices(resolved(each, root), root)]
        # Pydantic needs the tag to choose, even where the member has a default for it.
        found = [
            each | {"required": [*dict.fromkeys([*each.get("required", ()), tag])]}
            if tag and "properties" in each
            else each
            for each in found
        ]
        beside = {name: each for name, each in node.items() if name not in ("anyOf", "oneOf", "discriminator", CODE)}
        return [beside | each for each in found]
    return [node | {"type": each} for each in node["type"]] if isinstance(node.get("type"), list) else [node]


def finite_values(node: Schema) -> list[Any] | None:
    if "const" in node or "enum" in node:
        return [node["const"]] if "const" in node else list(node["enum"])
    return {"null": [None], "boolean": [True, False]}.get(node.get("type", ""))  # type: ignore[return-value]


def type_of(value: Any) -> str:
    return next(name for name, kind in TYPES.items() if type(value) is kind)


def bounds(node: Schema) -> tuple[tuple[float, bool], tuple[float, bool]]:
    """The lowest and the highest number, each with whether it is left out."""
    low = max((node.get("minimum", -inf), False), (node.get("exclusiveMinimum", -inf), "exclusiveMinimum" in node))
    high = min((node.get("maximum", inf), True), (node.get("exclusiveMaximum", inf), "exclusiveMaximum" not in node))
    if node.get("type") == "integer":
        low = low if low[0] == -inf else (floor(low[0]) + 1 if low[1] else ceil(low[0]), False)
        high = high if high[0] == inf else (floor(high[0]) if high[1] else ceil(high[0]) - 1, True)
    return low, (high[0], not high[1])


def admits(node: Schema, value: Any) -> bool:
    """Of a plain value and one alternative. False also where that cannot be told."""
    kind, wanted = type_of(value), node.get("type")
    if (values := finite_values(node)) is not None:
        return any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in values)
    if wanted is None:
        return True
    if kind in ("array", "object") or (kind != wanted and (kind, wanted) != ("integer", "number")):
        return False
    if kind == "string":
        with suppress(re.error):
            fits = node.get("minLength", 0) <= len(value) <= node.get("maxLength", inf) and "format" not in node
            return fits and re.search(node.get("pattern", ""), value) is not None
        return False
    (low, low_out), (high, high_out) = bounds(node)
    inside = (low < value or (low == value and not low_out)) and (value < high or (value == high and not high_out))
    return inside and ("multipleOf" not in node or value % node["multipleOf"] == 0)


def example(node: Schema, root: Schema, depth: int = 0) -> Any:
    """The least that it takes, or NO_EXAMPLE."""
    if CODE in (node := resolved(node, root)) or depth >= _DEEPEST_EXAMPLE:
        return NO_EXAMPLE
    made = (_example(each, root, depth) for each in choices(node, root) if CODE not in each)
    return next((each for each in made if each is not NO_EXAMPLE), NO_EXAMPLE)


def numbers_near(*limits: float) -> list[float]:
    whole = [round(each) for each in limits if abs(each) != inf]
    return [each + step for each in (*whole, 0) for step in (1, 0, -1, 0.5, -0.5, 2, -2)]


def _example(node: Schema, root: Schema, depth: int) -> Any:
    kind = node.get("type")
    if values := finite_values(node):
        return values[0]
    if node.get(LIMITS, {}).keys() - {"strict"} or KEYS in node or node.get("minProperties"):
        return {} if kind == "object" and KEYS in node and not node.get("minProperties") else NO_EXAMPLE
    if kind in ("integer", "number"):
        near = numbers_near(*(limit for limit, _ in bounds(node)), node.get("multipleOf", 0))
        return next((each for each in near if admits(node, each)), NO_EXAMPLE)
    if "contentSchema" in node:
        inner = example(node["contentSchema"], root, depth + 1)
        return inner if inner is NO_EXAMPLE else json.dumps(inner)
    if kind == "string" and "format" in node:
        return _FORMATS.get(node["format"], NO_EXAMPLE) if bounds(node) == bounds({}) else NO_EXAMPLE
    if kind == "string":
        text = "x" * min(max(node.get("minLength", 0), 1), _LARGEST_EXAMPLE)
        return next((each for each in (text, "") if admits(node, each)), NO_EXAMPLE)
    if kind == "array":
        count = node.get("minItems", 0)
        parts = node.get("prefixItems") or [node.get("items", {})] * min(count, _LARGEST_EXAMPLE)
        items = [example(each, root, depth + 1) for each in parts]
        is_sound = len(items) >= count and not (node.get("uniqueItems") and count > 1)
        return items if is_sound and all(each is not NO_EXAMPLE for each in items) else NO_EXAMPLE
    if kind == "object":
        fields = {
            name: example(node.get("properties", {}).get(name, {}), root, depth + 1)
            for name in node.get("required", ())
        }
        if any("." in alias for name in fields for alias in node.get("properties", {}).get(name, {}).get(NAMES, ())):
            return NO_EXAMPLE  # It is read from a path.
        return fields if all(each is not NO_EXAMPLE for each in fields.values()) else NO_EXAMPLE
    return "x"
