"""Takes a payload's values out of the text of an exception.

Exceptions quote, escape, encode, cut and split what they mention. So three nets overlap: each value, under
layers of escapes; each word of a value; and, if the payload has anything but ASCII, all that is not plain ASCII.
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import product
from typing import Any
from urllib.parse import unquote, unquote_plus

from pydantic import BaseModel
from pydantic_core import from_json

from routed.runtime.tracebacks import MASK
from routed.runtime.values import plain

_LONGEST_TEXT, _LAYERS = 4000, 3
_WITHIN_WORDS = 4
"""A shorter value is masked only as a word, or "in" would go from every "invalid"."""
_ESCAPE = r"%[0-9A-Fa-f]{2}|\\+(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8}|[abfnrtv])"
_ESCAPES = (r"%[0-9A-Fa-f]{2}", r"""\\(?:x[0-9a-f]{2}|u[0-9a-fA-F]{4}|U[0-9a-f]{8}|[nrtbf\\/'"])""")
_WORDS = (r"([A-Za-z0-9]+)", rf"{_ESCAPE}|([A-Za-z0-9]+)", rf"{_ESCAPE}|([A-Za-z]+|[0-9]+)")
_NOT_ASCII = r"""[^\x00-\x7f]|%[89A-Fa-f][0-9A-Fa-f]|\\(?:x[89a-f]|u[0-9a-f]|U0)"""
_COMMON = "an and are as at be but by can for from has have if in is it no not of on or that the this to was with"
"""Masked as whole values, but not as words of a longer one."""


class Masker:
    def __init__(self, payload: Any, sent: Any, public: Collection[str | None] = ()) -> None:
        """`sent` is the payload as it came, since the handler may have taken values out of it. `public` is no data."""
        values: set[str] = set()
        keys: set[str] = set()
        _collect([plain(payload), plain(sent)], values, keys)
        keys -= {*_field_names(payload), *public}
        values.difference_update(public)
        self._quoted = {key for key in keys if key.isascii() and key.isalpha() and key.islower()}
        """Keys that may be data, but are as likely to be words of the error's own."""
        self._values = {text for text in values | (keys - self._quoted) if len(text) > 1}
        self._spellings = {each for text in self._values if len(text) <= _LONGEST_TEXT for each in _spellings(text)}
        self._lengths: dict[str, set[int]] = {}
        """Of the spellings, by how they start: a batch has too many to search for each."""
        for spelling in self._spellings:
            self._lengths.setdefault(spelling[:2], set()).add(len(spelling))
        self._whole = {text.lower() for text in self._values}
        sentences = " ".join(values | {key for key in keys if not key.isidentifier()}).lower()
        pieces = {*re.findall(r"[a-z0-9]{2,}", sentences), *re.findall(r"[a-z]{3,}|[0-9]{3,}", sentences)}
        self._pieces = pieces - set(_COMMON.split())
        self._long = sorted(word for word in self._pieces if len(word) > 8)
        self._foreign = any(re.search(_NOT_ASCII, value) for value in self._values)

    def mask(self, text: str, *, is_literal: bool = False, keep: Collection[str] = ()) -> str:
        """A literal of the source code holds a value only by chance, so only whole ones go. `keep` are error codes."""
        text = text[:_LONGEST_TEXT]
        hidden = [False] * len(text)
        for start, end in self._spans(text, is_literal):
            hidden[start:end] = [True] * (end - start)
        for code in (code for code in keep if code not in self._values):
            for found in re.finditer(rf"\b{re.escape(code)}\b", text):
                hidden[found.start() : found.end()] = [False] * len(code)
        return "".join(
            char if not hidden[index] else "" if index and hidden[index - 1] else MASK
            for index, char in enumerate(text)
        )

    def _spans(self, text: str, is_literal: bool) -> Iterator[tuple[int, int]]:
        for reading, places in _readings(text).items():
            for start in range(len(reading)):
                for end in (start + length for length in self._lengths.get(reading[start : start + 2], ())):
                    if end <= len(reading) and reading[start:end] in self._spellings:
                        yield places[start], places[end]
        for found in (found for pattern in _WORDS for found in re.finditer(pattern, text) if found[1]):
            word, quoted = found[1].lower(), text[found.start() - 1 : found.start()] in ("'", '"')
            is_key = quoted and word in self._quoted and text[found.end() : found.end() + 1] in ("'", '"')
            if word in self._whole or (not is_literal and (is_key or self._is_piece(word))):
                yield found.span(1)
        for found in re.finditer(r"\d{1,3}(?:,\d{3})+", text):
            if self._is_piece(found[0].replace(",", "")):
                yield found.span()
        for found in re.finditer(r"""[^ '"]+""", text) if self._foreign and not is_literal else ():
            if re.search(_NOT_ASCII, found[0]):
                yield found.span()

    def _is_piece(self, word: str) -> bool:
        index = bisect_left(self._long, word)
        cut_short = len(word) >= 8 and index < len(self._long) and self._long[index].startswith(word)
        return word in self._pieces or cut_short


def _spellings(value: str) -> set[str]:
    """As it is, and as it reads once the escapes of its bytes, of JSON or of a form are undone."""
    if value.isascii() and value.isalnum():
        return {value} if len(value) >= _WITHIN_WORDS else set()
    as_bytes = value.encode(errors="surrogatepass").decode("latin-1")
    units = "".join(map(chr, memoryview(value.encode("utf-16", "surrogatepass")).cast("H")[1:]))
    return {value, as_bytes, as_bytes.replace(" ", "+"), units}


def _readings(text: str) -> dict[str, list[int]]:
    """The text with up to three layers of escapes undone, each with the places in `text` of its characters."""
    readings = {text: list(range(len(text) + 1))}
    for _ in range(_LAYERS):
        for (reading, places), escape in product(list(readings.items()), _ESCAPES):
            parts = list(re.finditer(f"{escape}|.", reading, re.DOTALL))
            undone = "".join(_unescaped(part[0]) for part in parts)
            readings.setdefault(undone, [*(places[part.start()] for part in parts), places[-1]])
    return readings


def _unescaped(part: str) -> str:
    if len(part) < 3:
        return {"\\n": "\n", "\\r": "\r", "\\t": "\t", "\\b": "\b", "\\f": "\f"}.get(part, part[-1])
    return chr(min(int(part.lstrip("%\\xuU"), 16), 0x10FFFF))


def _collect(pending: list[Any], values: set[str], keys: set[str], depth: int = 0) -> None:
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending += value.values()
            keys.update(map(str, value))
        elif isinstance(value, list):
            pending += value
        elif value is not None and not isinstance(value, bool):
            text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
            values.add(text)
            if depth < _LAYERS and (inside := list(_inside(text))):
                _collect(inside, values, keys, depth + 1)


def _inside(text: str) -> Iterator[Any]:
    """What a handler may decode from a value."""
    if "%" in text:
        yield from {unquote(text), unquote_plus(text)} - {text}
    if text.startswith(("{", "[", '"')):
        with suppress(ValueError):
            yield from_json(text)


def _field_names(payload: Any) -> Iterator[str]:
    """Those that the payload's models declare, which are no data."""
    pending, seen = [payload], set()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, BaseModel) or is_dataclass(value):
            fields = type(value).model_fields if isinstance(value, BaseModel) else value.__dataclass_fields__
            yield from (*fields, *filter(None, (getattr(field, "alias", None) for field in fields.values())))
            pending += (getattr(value, name, None) for name in fields)
        elif isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
