"""Takes a payload's values out of the text of an exception.

Exceptions quote, escape, encode, cut and split what they mention. So three overlapping things are masked: each value,
even under layers of escapes; each word of a value; and, if the payload has anything but ASCII, all that is not ASCII.
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import groupby, product
from operator import itemgetter
from typing import Any
from urllib.parse import unquote, unquote_plus

from pydantic import BaseModel
from pydantic_core import from_json

from routed.runtime.body.writing import plain
from routed.runtime.errors import MASK, first_line

_LONGEST_TEXT, _LAYERS = 4000, 3
_SHORTEST_WITHIN_WORDS = 4
"""A shorter value is masked only as a word, or "in" would go from every "invalid"."""
_CUTS = ("..", "…", "*")
_ESCAPE = r"%[0-9A-Fa-f]{2}|\\+(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8}|[abfnrtv])"
_ESCAPES = (r"%[0-9A-Fa-f]{2}", r"""\\(?:x[0-9a-f]{2}|u[0-9a-fA-F]{4}|U[0-9a-f]{8}|[nrtbf\\/'"])""")
_WORDS = (r"([A-Za-z0-9]+)", rf"{_ESCAPE}|([A-Za-z0-9]+)", rf"{_ESCAPE}|([A-Za-z]+|[0-9]+)")
_NOT_ASCII = r"""[^\x00-\x7f]|%[89A-Fa-f][0-9A-Fa-f]|\\(?:x[89a-f]|u[0-9a-f]|U0)"""
_COMMON_WORDS = "an and are as at be but by can for from has have if in is it no not of on or that the this to was with"
"""These are masked if they are a whole value, but not if they are a word of a longer one."""


class Masker:
    def __init__(self, payload: Any, sent: Any, public: Collection[str | None] = ()) -> None:
        """`sent` is the payload as it came, since the handler may have changed it. `public` texts are never masked."""
        values: set[str] = set()
        keys: set[str] = set()
        _collect([plain(payload), plain(sent)], values, keys)
        keys -= {*_field_names(payload), *public}
        values.difference_update(public)
        self._plain_keys = {key for key in keys if key.isascii() and key.isalpha() and key.islower()}
        """These keys may be data, but are as likely to be the error's own words. They are masked only in quotes."""
        self._values = {text for text in values | (keys - self._plain_keys) if len(text) > 1}
        self._lowercase_values = {text.lower() for text in self._values}
        self._has_non_ascii = any(re.search(_NOT_ASCII, value) for value in self._values)

        self._spellings = {form for text in self._values if len(text) <= _LONGEST_TEXT for form in _spellings(text)}
        self._lengths_by_start: dict[str, set[int]] = {}
        """The lengths of the spellings, by their first two characters. A batch has too many to search for each one."""
        for spelling in self._spellings:
            self._lengths_by_start.setdefault(spelling[:2], set()).add(len(spelling))

        sentences = " ".join(values | {key for key in keys if not key.isidentifier()}).lower()
        words = {*re.findall(r"[a-z0-9]{2,}", sentences), *re.findall(r"[a-z]{3,}|[0-9]{3,}", sentences)}
        self._words = words - set(_COMMON_WORDS.split())
        self._long_words = sorted(word for word in self._words if len(word) > 8)
        grouped_numbers = (re.sub(r"\D", "", value) for value in values if re.fullmatch(r"\+?[\d ().-]+", value))
        self._all_words = " ".join([*self._words, *grouped_numbers])
        """It has numbers such as "4111 1111" without their separators too, since handlers remove those."""

    def masked_first_line(self, text: str, *, is_literal: bool = False, keep: Collection[str] = ()) -> str:
        """Return the first line of a text, with *** in the place of each value. The words in `keep` stay.

        A text that `is_literal` in the source code holds a value only by chance, so only whole values are masked in it.
        """
        text = text.lstrip()[:_LONGEST_TEXT]
        is_hidden = [False] * len(text)
        for start, end in self._spans(text, is_literal):  # It searches all lines, since a value may have a line break.
            is_hidden[start:end] = [True] * (end - start)
        for word in set(keep) - self._values:
            for found in re.finditer(rf"\b{re.escape(word)}\b", text):
                is_hidden[found.start() : found.end()] = [False] * len(word)
        runs = groupby(zip(first_line(text), is_hidden, strict=False), key=itemgetter(1))
        masked = "".join(MASK if hidden else "".join(char for char, _ in run) for hidden, run in runs)
        return re.split(r"\\+n", masked)[0]  # The `repr` of an error has its later lines behind an escaped line break.

    def _spans(self, text: str, is_literal: bool) -> Iterator[tuple[int, int]]:
        """Yield the start and the end of everything that is to be masked."""
        for reading, positions in _readings(text).items():
            for start in range(len(reading)):
                for length in self._lengths_by_start.get(reading[start : start + 2], ()):
                    if start + length <= len(reading) and reading[start : start + length] in self._spellings:
                        yield positions[start], positions[start + length]
        for pattern in _WORDS:
            for found in re.finditer(pattern, text):
                if found[1] and self._is_sensitive_word(found, is_literal):
                    yield found.span(1)
        for found in re.finditer(r"\d{1,3}(?:,\d{3})+", text):
            if self._is_word_of_a_value(found[0].replace(",", "")):
                yield found.span()
        if self._has_non_ascii and not is_literal:
            for found in re.finditer(r"""[^ '"]+""", text):
                if re.search(_NOT_ASCII, found[0]):
                    yield found.span()

    def _is_sensitive_word(self, found: re.Match[str], is_literal: bool) -> bool:
        word = found[1].lower()
        if word in self._lowercase_values:
            return True
        if is_literal:
            return False
        before, after = found.string[found.start() - 1 : found.start()], found.string[found.end() : found.end() + 1]
        is_quoted_key = word in self._plain_keys and before in ("'", '"') and after in ("'", '"')
        return is_quoted_key or self._is_word_of_a_value(word) or self._is_piece_of_a_value(found)

    def _is_piece_of_a_value(self, found: re.Match[str]) -> bool:
        """A piece counts if it has a digit, as the end of a card's number does, or if dots show that it was cut."""
        word, text = found[1].lower(), found.string
        is_cut = text.startswith(_CUTS, found.end()) or text.endswith(_CUTS, 0, found.start())
        return len(word) >= _SHORTEST_WITHIN_WORDS and (is_cut or not word.isalpha()) and word in self._all_words

    def _is_word_of_a_value(self, word: str) -> bool:
        """The first eight or more characters of a longer word count too, since errors cut long values short."""
        index = bisect_left(self._long_words, word)
        is_cut_short = len(word) >= 8 and index < len(self._long_words) and self._long_words[index].startswith(word)
        return word in self._words or is_cut_short


def _spellings(value: str) -> set[str]:
    """Return a value as it is, and as it reads once the escapes of its bytes, of JSON or of a form are undone."""
    if value.isascii() and value.isalnum():
        return {value} if len(value) >= _SHORTEST_WITHIN_WORDS else set()
    as_bytes = value.encode(errors="surrogatepass").decode("latin-1")
    as_utf16 = "".join(map(chr, memoryview(value.encode("utf-16", "surrogatepass")).cast("H")[1:]))
    return {value, as_bytes, as_bytes.replace(" ", "+"), as_utf16}


def _readings(text: str) -> dict[str, list[int]]:
    """Return the text with up to three layers of escapes undone. Each form has its characters' positions in `text`."""
    readings = {text: list(range(len(text) + 1))}
    for _ in range(_LAYERS):
        for (reading, positions), escape in product(list(readings.items()), _ESCAPES):
            parts = list(re.finditer(f"{escape}|.", reading, re.DOTALL))
            undone = "".join(_unescaped(part[0]) for part in parts)
            readings.setdefault(undone, [*(positions[part.start()] for part in parts), positions[-1]])
    return readings


def _unescaped(part: str) -> str:
    if len(part) < 3:
        return {"\\n": "\n", "\\r": "\r", "\\t": "\t", "\\b": "\b", "\\f": "\f"}.get(part, part[-1])
    return chr(min(int(part.lstrip("%\\xuU"), 16), 0x10FFFF))


def _collect(pending: list[Any], values: set[str], keys: set[str], depth: int = 0) -> None:
    """Add the text of every leaf in `pending` to `values`, and every dict key to `keys`."""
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
    """Yield what a handler could decode from a value."""
    if "%" in text:
        yield from {unquote(text), unquote_plus(text)} - {text}
    if text.startswith(("{", "[", '"')):
        with suppress(ValueError):
            yield from_json(text)


def _field_names(payload: Any) -> Iterator[str]:
    """Yield the field names and aliases that the payload's models declare. They are no data."""
    pending, seen = [payload], set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, BaseModel) or is_dataclass(value):
            fields = type(value).model_fields if isinstance(value, BaseModel) else value.__dataclass_fields__
            yield from (*fields, *filter(None, (getattr(field, "alias", None) for field in fields.values())))
            pending += (getattr(value, name, None) for name in fields)
        elif isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
