"""Constraints that follow a validator. Pydantic checks those with functions of its own, which its schemas misstate."""

from functools import partial
from typing import Any

_WRAPPERS = ("function-before", "function-after", "function-wrap", "nullable")
_NUMBERS = ("int", "float", "decimal", "date", "time", "datetime", "timedelta")
_SIZED = ("str", "bytes", "list", "tuple", "set", "frozenset", "dict")
_TYPES = {
    **dict.fromkeys(("gt", "ge", "lt", "le", "multiple_of"), _NUMBERS),
    **dict.fromkeys(("min_length", "max_length"), _SIZED),
    **dict.fromkeys(("max_digits", "decimal_places"), ("decimal",)),
    **dict.fromkeys(("pattern", "strip_whitespace"), ("str",)),
}
_MISSTATED = (*_TYPES, "minLength", "maxLength", "minItems", "maxItems")


def with_constraints_on_the_type(schema: Any) -> tuple[Any, dict[str, Any]]:
    """The core schema, and those of its constraints for which the type within has no place."""
    if not (constraints := _constraints(schema)):
        return schema, {}
    is_chain = schema["type"] == "chain"
    inner = schema["steps"][0] if is_chain else schema["schema"]
    moved = _moved_into(inner, constraints)
    metadata = dict(schema.get("metadata") or {})
    if updates := metadata.get(name := "pydantic_js_updates"):
        metadata[name] = {word: each for word, each in updates.items() if word not in _MISSTATED}
    parts = {"steps": [moved or inner]} if is_chain else {"schema": moved or inner}
    return schema | parts | {"metadata": metadata}, {} if moved else constraints


def _constraints(schema: Any) -> dict[str, Any]:
    given: list[Any] = []
    if schema.get("type") == "chain":
        given = [step["schema"] for step in schema["steps"][1:] if _own_function(step) and "schema" in step]
    elif isinstance(function := _own_function(schema), partial) and schema["type"] == "function-after":
        given = [function.keywords]
    return {name: value for each in given for name, value in each.items() if name in _TYPES}


def _own_function(schema: Any) -> Any:
    function = schema["function"]["function"] if str(schema.get("type")).startswith("function-") else None
    return (
        function
        if str(getattr(getattr(function, "func", function), "__module__", "")).startswith("pydantic.")
        else None
    )


def _moved_into(schema: Any, constraints: dict[str, Any]) -> Any:
    if "ref" in schema:  # Other fields share it.
        return None
    if schema["type"] in _WRAPPERS:
        return (inner := _moved_into(schema["schema"], constraints)) and schema | {"schema": inner}
    fits = all(schema["type"] in _TYPES[name] and schema.get(name, each) == each for name, each in constraints.items())
    return schema | constraints if fits else None
