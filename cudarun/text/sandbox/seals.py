"""Follows the markers that a template writes through its string operations, unseen by the template.

A `Sealed` string has its ordinary value, so it compares, splits and measures as in transformers. It also
carries a shadow: the same text, with a seal in place of the first character of each marker that the template
wrote. Whatever makes a string makes its shadow too. An operation that is not followed loses the seals, so
a marker can become text, but text never becomes a marker.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsIndex

from markupsafe import Markup

SEAL = "\ud800"  # a lone surrogate, which no message may hold


class Sealed(str):
    """A string that holds markers of the template's own."""

    _shadow: str

    def __str__(self) -> str:
        return self

    def __add__(self, other: str) -> str:
        return concatenate((self, other)) if type(other) in (str, Sealed) else NotImplemented

    def __radd__(self, other: str) -> str:
        return concatenate((other, self)) if type(other) is str else NotImplemented

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        return _with_shadow(super().__getitem__(key), self._shadow[key])

    # The methods that search must not search the shadow, so they cut it where they cut the text.

    def lstrip(self, chars: str | None = None, /) -> str:
        return self[len(self) - len(super().lstrip(chars)) :]

    def rstrip(self, chars: str | None = None, /) -> str:
        return self[: len(super().rstrip(chars))]

    def strip(self, chars: str | None = None, /) -> str:
        return self.lstrip(chars).rstrip(chars)

    def removeprefix(self, prefix: str, /) -> str:
        return self[len(prefix) :] if self.startswith(prefix) else self

    def removesuffix(self, suffix: str, /) -> str:
        return self[: len(super().removesuffix(suffix))]

    def split(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._cut(super().split(sep, maxsplit), sep)

    def rsplit(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._cut(super().rsplit(sep, maxsplit), sep)

    def partition(self, sep: str, /) -> tuple[str, str, str]:
        before, found, after = self._cut(super().partition(sep), "")
        return before, found, after

    def rpartition(self, sep: str, /) -> tuple[str, str, str]:
        before, found, after = self._cut(super().rpartition(sep), "")
        return before, found, after

    def _cut(self, pieces: Iterable[str], separator: str | None) -> list[str]:
        """The pieces with their seals. `separator` lies between them, or whitespace if it is None."""
        result, position = [], 0
        for piece in pieces:
            start = self.index(piece, position)
            result.append(self[start : start + len(piece)])
            position = start + len(piece) + len(separator or "")
        return result


class _SealedMarkup(Markup):
    """The same for the result of the `safe` filter, which escapes the HTML in what is added to it."""

    _shadow: str

    def __str__(self) -> str:
        return _with_shadow(super().__str__(), _shadow_of(self))


def seal(text: str, markers: re.Pattern[str]) -> str:
    """A string of the template's own, with a seal on each match of `markers`."""
    return _with_shadow(text, markers.sub(lambda match: SEAL + match[0][1:], text))


def show_seals(text: str) -> str:
    """The text, with a seal in front of each sealed marker."""
    starts = [match.start() for match in re.finditer(SEAL, _shadow_of(text))]
    spans = zip([0, *starts], [*starts, len(text)], strict=True)
    return SEAL.join(text[start:end] for start, end in spans)


def concatenate(pieces: Iterable[str]) -> str:
    pieces = list(pieces)
    return _with_shadow("".join(pieces), "".join([getattr(piece, "_shadow", piece) for piece in pieces]))


def replace(text: str, old: str, new: str, count: int = -1) -> str:
    """As `str.replace`. It finds `old` whoever wrote it, and keeps the seals of `new` and of the rest."""
    if not old:
        return text.replace(old, new, count)
    return concatenate([item for piece in text.split(old, count) for item in (new, piece)][1:])


def follow(operation: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Runs an operation that only copies its strings, such as join or format, on them and their shadows."""
    inputs = [list(item) if isinstance(item, Iterator) else item for item in arguments], keywords
    result = operation(*inputs[0], **inputs[1])
    if isinstance(result, str | list) and (shadows := _shadow_of(inputs)) != inputs:
        return _paired(result, operation(*shadows[0], **shadows[1]))
    return result


def _paired(result: Any, shadow: Any) -> Any:
    """The result with the shadow's seals, if nothing but seals tells the two apart."""
    if isinstance(result, list) and len(result) == len(shadow):
        return [_paired(*pair) for pair in zip(result, shadow, strict=True)]
    if isinstance(result, str) and len(result) == len(shadow):
        stretches = re.finditer(f"[^{SEAL}]+", shadow)
        if all(result.startswith(stretch[0], stretch.start()) for stretch in stretches):
            return _with_shadow(result, shadow)
    return result


def _with_shadow(text: str, shadow: str) -> str:
    if SEAL not in shadow:
        return text
    sealed = _SealedMarkup(text) if isinstance(text, Markup) else Sealed(text)
    sealed._shadow = shadow
    return sealed


def _shadow_of(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_shadow_of, value))
    if type(value) is dict:
        return {key: _shadow_of(item) for key, item in value.items()}
    return getattr(value, "_shadow", value) if isinstance(value, str) else value
