"""The values that an option may take. Only the plan applies their rules, which keeps that out of a cold start."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

_SECONDS = {"second": 1, "minute": 60, "hour": 3600}
PACED_SHARE = 0.8
"""The turns of one record may take this share of the timeout."""
RATE_EXPECTED = 'a positive number per second, minute or hour, such as "10/second"'


class Rule(NamedTuple):
    fits: Callable[[Any], object]
    expected: str


def whole_number(low: int, high: int, *, optional: bool = False) -> Rule:
    return Rule(
        lambda value: (optional and value is None) or (type(value) is int and low <= value <= high),
        f"a whole number from {low:,} to {high:,}",
    )


def plain_text(low: int, high: int) -> Rule:
    """Return a rule for text that is copied into a template, so must not look like a CloudFormation or CDK token."""
    marker = r"\{\{resolve:|[$#]\{Token"
    return Rule(
        lambda value: isinstance(value, str) and low <= len(value) <= high and not re.search(marker, value),
        f"plain text of {low} to {high:,} characters",
    )


def is_path(value: object) -> bool:
    return isinstance(value, str) and all(value.split(".")) and plain_text(1, 256).fits(value) is True


def is_attribute_name(name: object) -> bool:
    """Return whether SQS and SNS allow this name for a message attribute."""
    shape = r"(?!(?i:aws|amazon)\.)[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*"
    return isinstance(name, str) and len(name) <= 256 and re.fullmatch(shape, name) is not None


def pattern_problems(pattern: object) -> list[str]:
    from routed.registry.patterns import problems

    if found := [f"pattern= {problem}." for problem in problems(pattern)]:
        return found
    if not plain_text(0, 1 << 20).fits(repr(pattern)):
        return ["pattern= must be plain text."]
    return []


NAME = Rule(
    lambda value: isinstance(value, str) and re.fullmatch(r"[A-Za-z0-9_./-]{1,200}", value),
    "a name of letters, digits and _ . / -, never an ARN or URL; an existing resource goes in the construct's sources=",
)
FLAG = Rule(lambda value: isinstance(value, bool), "True or False")
OPTIONAL_KEY = Rule(lambda value: value is None or isinstance(value, str), "a key")


class Rate(NamedTuple):
    calls: float
    seconds: int

    @property
    def interval(self) -> float:
        return self.seconds / self.calls

    def share(self, callers: int) -> "Rate":
        """Return the rate of one caller, if `callers` of them share this one.

        Callers do not know of each other, and may all call at the same moment. So each gets a whole number of calls,
        where the rate allows that.
        """
        return Rate(self.calls // callers if self.calls >= callers else self.calls / callers, self.seconds)


def parse_rate(rate: object) -> Rate | None:
    """Return None if the value is not written as a rate."""
    written = rate.strip().lower() if isinstance(rate, str) else ""
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) */ *(second|minute|hour)s?", written)
    if found is None or float(found[1]) == 0:
        return None
    return Rate(float(found[1]), _SECONDS[found[2]])
