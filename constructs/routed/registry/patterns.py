"""The language of EventBridge's patterns, which SNS's filter policies share: its rules, and what it matches."""

import json
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from ipaddress import ip_address, ip_network
from math import isfinite, prod
from typing import Any

from routed.registry.errors import nearest

MAX_DEPTH = 20
_COMPARISONS = {"=": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_TEXT_TESTS = ("prefix", "suffix", "equals-ignore-case", "wildcard")
_OPERATORS = (*_TEXT_TESTS, "anything-but", "numeric", "exists", "cidr")


def problems(pattern: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """Each completes a sentence about the pattern."""
    place = f' for "{".".join(path)}"' if path else ""
    if not (isinstance(pattern, dict) and pattern and all(isinstance(name, str) for name in pattern)):
        yield f"has {pattern!r}{place}, where a dict of fields belongs"
    elif len(path) > MAX_DEPTH:
        yield f"is nested more than {MAX_DEPTH} deep, which is the limit"
    else:
        for name, wanted in pattern.items():
            yield from _field_problems(name, wanted, path)


def matches(pattern: dict[str, Any], value: Any) -> bool:
    if isinstance(value, list) and value:  # Of objects: one of them must meet all the conditions.
        return any(matches(pattern, each) for each in value)
    fields = value if isinstance(value, dict) else {}
    return all(_field_matches(name, wanted, fields) for name, wanted in pattern.items())


def leaves(pattern: dict[str, Any]) -> set[str]:
    """The names at its top, also within `$or`."""
    return set(pattern) - {"$or"} | {name for each in pattern.get("$or", ()) for name in leaves(each)}


def combinations(pattern: dict[str, Any]) -> int:
    """Of a flat pattern, as SNS counts them."""
    return prod(sum(map(combinations, each)) if name == "$or" else len(each) for name, each in pattern.items())


def _field_problems(name: str, wanted: Any, path: tuple[str, ...]) -> Iterator[str]:
    label = ".".join((*path, name))
    if name == "$or":
        if not (isinstance(wanted, list | tuple) and len(wanted) > 1):
            yield 'has a "$or" that is no list of two or more patterns'
        else:
            yield from (problem for each in wanted for problem in problems(each, (*path, name)))
    elif "." in name and not path and name.startswith("detail."):
        yield f'has "{name}". Nest it, as in {{"detail": {{"{name[7:]}": [...]}}}}'
    elif isinstance(wanted, dict) and not _is_condition(wanted):
        yield from problems(wanted, (*path, name))
    elif not (isinstance(wanted, list | tuple) and wanted):
        yield f'has {wanted!r} for "{label}", which takes a list of alternatives. Write [{wanted or "..."!r}]'
    else:
        for each in (each for each in wanted if not _is_literal(each) and not _is_condition(each)):
            unknown = [one for one in each if one not in _OPERATORS] if isinstance(each, dict) else []
            hint = f".{nearest(unknown[0], _OPERATORS)}".removesuffix(".") if unknown else ""
            yield f'has {each!r} for "{label}", which is no value and no condition that AWS knows{hint}'


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and isfinite(value)


def _is_literal(value: Any) -> bool:
    return value is None or isinstance(value, str | bool) or _is_number(value)


def _is_condition(condition: Any) -> bool:
    if not (isinstance(condition, dict) and len(condition) == 1):
        return False
    match next(iter(condition.items())):
        case ("prefix" | "suffix", str() | {"equals-ignore-case": str()}) | ("equals-ignore-case", str()):
            return True
        case "exists", bool():
            return True
        case "wildcard", str(text):
            return re.fullmatch(r"(?:[^\\*]|\\[\\*]|\*(?!\*))*", text) is not None
        case "cidr", str(text):
            with suppress(ValueError):
                return "/" in text and ip_network(text, strict=False) is not None
        case "numeric", [str(comparison), bound]:
            return comparison in _COMPARISONS and _is_number(bound)
        case "numeric", [">" | ">=", low, "<" | "<=", high]:
            return _is_number(low) and _is_number(high) and low < high
        case "anything-but", dict(inner):
            return len(inner) == 1 and all(
                name in _TEXT_TESTS and _listed(given) and all(_is_condition({name: each}) for each in _listed(given))
                for name, given in inner.items()
            )
        case "anything-but", given:
            values = _listed(given)
            return bool(values) and (all(isinstance(each, str) for each in values) or all(map(_is_number, values)))
    return False


def _field_matches(name: str, wanted: Any, fields: dict[str, Any]) -> bool:
    if name == "$or":
        return any(matches(each, fields) for each in wanted)
    if isinstance(wanted, dict):
        return matches(wanted, fields.get(name))
    values = list(_scalars(fields[name])) if name in fields else []
    return any(
        each["exists"] == bool(values)
        if isinstance(each, dict) and "exists" in each
        else any(_meets(value, each) for value in values)
        for each in wanted
    )


def _scalars(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        yield from (scalar for each in value for scalar in _scalars(each))
    elif not isinstance(value, dict):
        yield value


def _meets(value: Any, condition: Any) -> bool:
    if not isinstance(condition, dict):
        return value == condition if _is_number(value) and _is_number(condition) else _same(value, condition)
    [(name, given)] = condition.items()
    if name == "anything-but":
        ruled_out = (
            [{test: each} for test, texts in given.items() for each in _listed(texts)]
            if isinstance(given, dict)
            else _listed(given)
        )
        return not any(_meets(value, each) for each in ruled_out)
    if name == "numeric":
        tests = zip(given[::2], given[1::2], strict=True)
        return _is_number(value) and all(_COMPARISONS[test](value, bound) for test, bound in tests)
    if isinstance(value, str) and isinstance(given, dict):
        value, given = value.lower(), given["equals-ignore-case"].lower()
    return isinstance(value, str) and _ON_TEXT[name](value, given)


def _same(one: Any, other: Any) -> bool:
    return json.dumps(one) == json.dumps(other)  # To Python, True is 1.


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_like(value: str, wildcard: str) -> bool:

    def spelled(part: re.Match[str]) -> str:
        return "\\" if part[0] == "\\\\" else f"[{part[0][-1]}]"

    return fnmatchcase(value, re.sub(r"\\[\\*]|[?\[]", spelled, wildcard))


def _is_within(value: str, network: str) -> bool:
    with suppress(ValueError):
        return ip_address(value) in ip_network(network, strict=False)
    return False


_ON_TEXT: dict[str, Callable[[str, str], bool]] = {
    "prefix": str.startswith,
    "suffix": str.endswith,
    "equals-ignore-case": lambda value, given: value.lower() == given.lower(),
    "wildcard": _is_like,
    "cidr": _is_within,
}
