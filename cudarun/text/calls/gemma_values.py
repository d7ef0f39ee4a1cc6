"""Reads the arguments of Gemma 4's calls: JSON's shapes, with bare keys and a token for the quote.

    {city:<|"|>Oslo<|"|>,days:3,hours:[1,2.5]}

Strings have no escapes, so they cannot hold that token.
"""

import re
from collections.abc import Callable
from typing import Any

from cudarun.json_input import MAX_NESTING, read_leading_value

BARE_KEY = re.compile(r"[^\s:,{}\[\]][^:,{}\[\]]*")
_SCALAR = re.compile(r"[\w.+-]+")
_SPACE = re.compile(r"\s*")


class ValueReader:
    """Raises a ValueError where the text is malformed."""

    def __init__(self, marked: str, start: int, quote: str, spell_out: Callable[[str], str]) -> None:
        self.at = start
        self._text, self._quote, self._spell_out = marked, quote, spell_out

    def value(self, depth: int = 0) -> Any:
        if depth > MAX_NESTING:
            raise ValueError("the value is nested too deeply")
        if self._take(self._quote):
            return self._rest_of_string()
        if self._take("["):
            return self._items("]", lambda: self.value(depth + 1))
        if self._take("{"):
            return dict(self._items("}", lambda: (self._key(), self.value(depth + 1))))
        word = self._match(_SCALAR)
        value, rest = read_leading_value("null" if word == "None" else word)  # as its template prints null
        if rest:
            raise ValueError("not a number or a constant")
        return value

    def _items(self, closer: str, read: Callable[[], Any]) -> list[Any]:
        items: list[Any] = []
        while not self._take(closer):
            if items and not self._take(","):
                raise ValueError("no comma")
            items.append(read())
        return items

    def _key(self) -> str:
        is_quoted = self._take(self._quote)
        key = self._rest_of_string() if is_quoted else self._spell_out(self._match(BARE_KEY)).rstrip()
        if not self._take(":"):
            raise ValueError("no colon")
        return key

    def _rest_of_string(self) -> str:
        start, end = self.at, self._text.index(self._quote, self.at)
        self.at = end + len(self._quote)
        return self._spell_out(self._text[start:end])

    def _take(self, wanted: str) -> bool:
        self._match(_SPACE)
        is_next = self._text.startswith(wanted, self.at)
        self.at += len(wanted) * is_next
        return is_next

    def _match(self, pattern: re.Pattern[str]) -> str:
        if not (found := pattern.match(self._text, self.at)):
            raise ValueError("no key or value")
        self.at = found.end()
        return found[0]
