"""Checks a declaration's values against AWS's ranges and against each other."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from routed.registry.sources import Batched, Blob, Buffered, Event, Source

_NAME = re.compile(r"[A-Za-z0-9_./-]{1,200}")
Rule = tuple[Callable[[Any], object], str]


def _whole(low: int, high: int, *, optional: bool = False) -> Rule:
    def fits(value: Any) -> bool:
        return (optional and value is None) or (type(value) is int and low <= value <= high)

    return fits, f"a whole number from {low:,} to {high:,}"


def _text(low: int, high: int) -> Rule:
    """Text that goes into a template as it is, so it must not look like one of CloudFormation's or CDK's markers."""

    def fits(value: Any) -> bool:
        return (
            isinstance(value, str) and low <= len(value) <= high and not re.search(r"\{\{resolve:|[$#]\{Token", value)
        )

    return fits, f"plain text of {low} to {high:,} characters"


_NAMED: Rule = (
    lambda value: isinstance(value, str) and _NAME.fullmatch(value),
    "a name of letters, digits and _ . / -, never an ARN or URL; an existing resource goes in the construct's sources=",
)
_RULES: dict[str, Rule] = {
    **dict.fromkeys(("name", "table", "bucket", "bus"), _NAMED),
    **dict.fromkeys(("source", "detail_type"), _text(1, 256)),
    **dict.fromkeys(("prefix", "suffix"), _text(0, 1024)),
    "batch_size": _whole(1, 10_000, optional=True),
    "batch_window": (lambda value: type(value) in (int, float) and value in range(301), "whole seconds from 0 to 300"),
    "max_concurrency": _whole(2, 1000, optional=True),
    "concurrency": _whole(1, 1000),
    "shards": _whole(1, 100_000, optional=True),
    "fifo": (lambda value: isinstance(value, bool), "True or False"),
    "on_unknown": (lambda value: value in ("dead_letter", "discard"), '"dead_letter" or "discard"'),
    "ignore": (lambda keys: all(isinstance(key, str) for key in keys), "a list of keys"),
    "default_key": (lambda value: value is None or isinstance(value, str), "a key"),
    "expression": (lambda value: isinstance(value, str), 'a string such as "rate(1 hour)"'),
}
_MAX_ATTEMPTS = {"queue": 1000, "stream": 10_001, "call": 3}


def value_problems(source: Source) -> Iterator[str]:
    rules = _RULES | {"max_attempts": _whole(1, _MAX_ATTEMPTS[source.family])}
    for name, value in source.values().items():
        if name in rules and not rules[name][0](value):
            yield f"{name}={value!r} must be {rules[name][1]}."


def combination_problems(source: Source) -> Iterator[str]:
    """For a source whose values are each in range."""
    if isinstance(source, Buffered):
        size = source.batch_size or 10
        if source.ordered and size > 10:
            yield f"batch_size={size} is above the 10 that a FIFO queue allows. Lower it."
        elif size > 10 and not source.batch_window:
            yield f"batch_size={size} is above 10, for which SQS needs a batch window. Add batch_window=1."
        if source.ordered and source.batch_window:
            yield f"batch_window={source.batch_window} is not allowed on a FIFO queue. Remove it."
        if source.concurrency > size:
            yield f"concurrency={source.concurrency} is above the batch size of {size}. Lower it, or raise batch_size."
    if isinstance(source, Batched) and source.default_key and (source.fixed_keys or isinstance(source, Event)):
        yield f'default_key="{source.default_key}" has no effect: these messages always have a key. Remove it.'
    if isinstance(source, Blob) and "*" in source.prefix + source.suffix:
        yield f'S3 takes * in "{source.prefix}", "{source.suffix}" literally. Give a plain prefix and suffix.'
