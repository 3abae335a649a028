"""From a body's bytes to a JSON value, within stated limits and without losing digits."""

import json
from decimal import Decimal
from typing import Any, NamedTuple

from pydantic_core import from_json

from routed.registry.delivery import Reject

MAX_INFLATED_BYTES = 16 * 1024 * 1024
MAX_VALUES = 1_000_000
MAX_DEPTH = 200
"""Pydantic's parser enforces it."""

_DIGITS_AS_ZERO = bytes.maketrans(b"123456789.E", b"0000000000e")


class _Exact(float):
    """A number that a float cannot hold. Pydantic makes a Decimal from a float's `str`; all else gets the float."""

    literal: str

    def __str__(self) -> str:
        return self.literal


class Document(NamedTuple):
    value: Any
    text: str | None = None
    """The JSON of `value`, where it is at hand."""
    precise: bool = False
    """Whether `value` may hold an `_Exact`."""

    def part(self, value: Any) -> "Document":
        return Document(value, None, self.precise)

    def json(self) -> str:
        return json.dumps(self.value) if self.text is None else self.text


def text_of(body: str | bytes) -> str:
    if isinstance(body, str):
        return body.removeprefix("\ufeff")
    try:
        return (_inflate(body) if body.startswith(b"\x1f\x8b") else body).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Reject("the body is not UTF-8 text") from None


def parse(body: str | bytes) -> Document:
    text = text_of(body)
    if len(text) > MAX_VALUES and sum(map(text.count, ",[{")) > MAX_VALUES:
        raise Reject(f"the body has more than {MAX_VALUES:,} commas and brackets, which is the limit")
    data = text.encode(errors="surrogatepass")
    try:
        value = from_json(data)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise Reject(f"the body is nested more than {MAX_DEPTH} deep, which is the limit") from None
        raise Reject(f"the body is not JSON: {error}" if text.strip() else "the body is empty, not JSON") from None
    if not may_lose_digits(data):
        return Document(value, text)
    del value
    kept: list[_Exact] = []

    def number(literal: str) -> float:
        rounded = float(literal)
        if len(literal) < 16 and "e" not in literal.lower():
            return rounded
        try:
            exact = Decimal(literal)
        except ArithmeticError:
            raise Reject("the body has a number whose exponent is out of range") from None
        if Decimal(repr(rounded)) == exact:
            return rounded
        kept.append(_Exact(literal))
        kept[-1].literal = literal
        return kept[-1]

    return Document(json.loads(text, parse_float=number), text, bool(kept))


def may_lose_digits(data: bytes) -> bool:
    """A quick test, with false alarms, for a number with more digits or a wider exponent than a float keeps."""
    shape = data.translate(_DIGITS_AS_ZERO)
    return shape.find(b"0000000000000000") >= 0 or shape.find(b"0e-000") >= 0


def _inflate(data: bytes) -> bytes:
    import gzip
    import io
    import zlib

    try:
        inflated = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_INFLATED_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise Reject("the body starts as gzip does, but is damaged") from None
    if len(inflated) > MAX_INFLATED_BYTES:
        raise Reject(f"the body inflates to more than {MAX_INFLATED_BYTES >> 20} MiB, which is the limit")
    return inflated


def json_or_none(body: str | bytes) -> Any:
    """For a look into a body that need not be JSON."""
    try:
        return parse(body).value
    except Reject:
        return None
