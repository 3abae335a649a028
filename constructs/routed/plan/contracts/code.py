"""Names what acts on a value and cannot be compared, with a digest that changes when it does."""

import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from functools import partial
from hashlib import sha256
from os.path import isabs
from typing import Any

from routed.registry.handlers import name_of


def code_in(schema: Any, mode: str, config: Any, unplaced: dict[str, Any]) -> list[dict[str, str]]:
    """Of one node of a core schema. `unplaced` are its constraints that no keyword states."""
    notes = [note for role, function in _functions(schema, mode) if (note := _note(role, function))]
    settings = [*(("checks", f"{name}={each}") for name, each in unplaced.items()), *_unjudged_settings(schema, config)]
    return notes + [{"name": name, "role": role, "digest": ""} for role, name in settings]


def _functions(schema: Any, mode: str) -> Iterator[tuple[str, Any]]:
    """Each with its role: "converts" if it may accept or give what the types do not say, else "checks"."""
    if mode == "serialization":
        yield "converts", schema.get("serialization", {}).get("function")
    if str(schema.get("type")).startswith("function-"):
        only_checks = schema["type"] == "function-after" or mode == "serialization"
        yield "checks" if only_checks else "converts", schema["function"]["function"]
    if mode == "serialization":
        return
    if schema.get("type") == "enum" and schema["cls"]._missing_.__module__ != "enum":
        yield "converts", schema["cls"]._missing_
    if schema.get("custom_init"):
        yield "converts", schema["cls"].__init__
    if schema.get("post_init"):
        yield "checks", getattr(schema["cls"], "model_post_init", None) or schema["cls"].__post_init__
    if callable(schema.get("discriminator")):
        yield "checks", schema["discriminator"]


def _unjudged_settings(schema: Any, config: Any) -> Iterator[tuple[str, str]]:
    """Each with its role, as if it were code."""
    if flags := getattr(schema.get("pattern"), "flags", 0) & ~re.UNICODE:
        yield "converts", f"a pattern with {re.RegexFlag(flags)!r}"
    is_finite = schema.get("type") == "float" and not schema.get("allow_inf_nan", config.allow_inf_nan)
    if is_finite or "forbid_inf_nan" in str(schema.get("function")):
        yield "checks", "allow_inf_nan=False"
    if schema.get("type") == "decimal" and schema.get("allow_inf_nan", config.config_dict.get("allow_inf_nan")):
        yield "converts", "allow_inf_nan=True"


def _note(role: str, function: Any) -> dict[str, str] | None:
    """None for pydantic's own code, whose effect its schema states."""
    if getattr(function, "__qualname__", "").startswith("apply_known_metadata."):  # As around a Predicate.
        function = getattr(inspect.getclosurevars(function).nonlocals.get("annotation"), "func", function)
    given = function
    while isinstance(function, partial):
        function = function.func
    module = str(getattr(function, "__module__", None)).partition(".")[0]
    if (
        function is None
        or module in ("pydantic", "pydantic_core")
        or (role == "checks" and module in sys.stdlib_module_names and not _captured(given))
    ):
        return None
    try:
        words = inspect.getsource(function).split()
    except (OSError, TypeError):
        words = []
    words += _captured(given)
    return {"name": name_of(function), "role": role, "digest": sha256(" ".join(words).encode()).hexdigest()[:8]}


def _captured(value: Any, depth: int = 4) -> list[str]:
    """The plain values that a callable holds. Not a path, which differs between machines."""
    if isinstance(value, str | int | float | Decimal | date | time | timedelta | range | re.Pattern):
        return [] if isinstance(value, str) and isabs(value) else [repr(value)]  # noqa: PTH117
    held = [text for each in _parts(value) for text in _captured(each, depth - 1)] if depth else []
    # A list or a dict may have been made from a set, whose order differs from run to run.
    return [" ".join(held if isinstance(value, tuple) else sorted(held))] if held else []


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | set | frozenset | dict):
        yield from value.items() if isinstance(value, dict) else value
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif inspect.isfunction(value):
        yield from (value.__defaults__, value.__kwdefaults__)
        with suppress(ValueError):  # A cell may be empty.
            yield from [each.cell_contents for each in value.__closure__ or ()]
    elif inspect.isroutine(value) and not inspect.ismethod(value):  # Of a pattern or a set, say.
        yield getattr(value, "__self__", None)
