"""Follows the beginning of a JSON text through its schema's outline, and names the place that it has reached.

Two texts at the same place have the same mask. llguidance cannot tell this, as it does not show its state.
The cursor decides nothing about what is allowed, and reads only text that llguidance has allowed.
"""

import copy
import re
from collections.abc import Hashable
from typing import Any

from cudarun.text.outline import Outline, PlainArray, PlainObject, PlainString

_MAX_TEXT_BYTES = 64  # a place with more text than this is unlikely to be reached again
_MAX_DEPTH = 32  # deeper values are opaque

_QUOTE, _BACKSLASH, _COMMA, _COLON = b'"\\,:'
_KINDS = {ord("["): "array", ord("{"): "object"}
_CLOSERS = b"]}"
# One character of a string. An escaped surrogate is left out, as two of them may count as one.
_CHARACTER = re.compile(
    rb"[^\\\x80-\xff]|[\xc0-\xdf].|[\xe0-\xef]..|[\xf0-\xf7]...|\\[^u]|\\u[^dD]...", re.DOTALL
)


class JsonCursor:
    """A place is a path through plain arrays and objects, and the text that the path does not account for.

    That text begins anew at each bracket and comma of those, and after each of their keys and values. In a
    plain string it begins anew after each character, and the characters are counted.
    """

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._containers: list[PlainArray | PlainObject] = []  # the open ones, from the outside in
        self._commas: list[int] = []  # of each
        # Two numbers for each: its opener, and the summary of its commas or the rank of its last key.
        self._path: tuple[int, ...] = ()
        self._text = bytearray(b":")  # as after a key: a value comes next
        self._opaque_depth = 0
        self._in_string = self._in_key = self._escaped = False
        self._string: PlainString | None = None
        self._length = 0  # of the plain string that is open

    @property
    def place(self) -> Hashable | None:
        """None where it is not worth remembering."""
        if len(self._text) > _MAX_TEXT_BYTES:
            return None
        length = self._string and self._string.bounds.summary(self._length)
        return self._outline.serial, self._path, length, bytes(self._text)

    def copy(self) -> "JsonCursor":
        twin = copy.copy(self)
        twin._containers, twin._commas, twin._text = [*self._containers], [*self._commas], self._text.copy()
        return twin

    def read(self, piece: bytes) -> None:
        for byte in piece:
            self._text.append(byte)
            if self._in_string:
                self._read_in_string(byte)
            elif byte == _QUOTE:
                self._open_string()
            elif byte in _KINDS:
                self._open_container(byte)
            elif byte in _CLOSERS:
                self._close_container()
            elif byte == _COMMA and not self._opaque_depth:
                self._text[:] = b","
                if isinstance(array := self._containers[-1], PlainArray):
                    self._commas[-1] += 1
                    self._set_progress(array.bounds.summary(self._commas[-1]))

    def _read_in_string(self, byte: int) -> None:
        if byte == _QUOTE and not self._escaped:
            self._close_string()
            return
        self._escaped = byte == _BACKSLASH and not self._escaped
        if self._string and _CHARACTER.fullmatch(self._text):
            self._length += 1
            self._text.clear()

    def _open_string(self) -> None:
        self._in_string = True
        if self._opaque_depth:
            return
        in_object = bool(self._containers) and isinstance(self._containers[-1], PlainObject)
        self._in_key = in_object and _COLON not in self._text
        if not self._in_key and isinstance(string := self._plain_value("string"), PlainString):
            self._string, self._length = string, 0
            self._text.clear()

    def _close_string(self) -> None:
        self._in_string, self._string = False, None
        if self._opaque_depth:
            return
        if self._in_key:
            container = self._containers[-1]
            assert isinstance(container, PlainObject)
            key = bytes(self._text[self._text.index(_QUOTE) + 1 : -1])
            self._set_progress(container.ranks.get(key, len(container.ranks)))
            self._text[:] = b"key"
        else:
            self._text.clear()

    def _open_container(self, opener: int) -> None:
        is_opaque = self._opaque_depth or len(self._containers) == _MAX_DEPTH
        container = None if is_opaque else self._plain_value(_KINDS[opener])
        if isinstance(container, PlainArray | PlainObject):
            self._containers.append(container)
            self._commas.append(0)
            self._path += (opener, 0 if isinstance(container, PlainArray) else -1)
            self._text[:] = [opener]
        else:
            self._opaque_depth += 1

    def _close_container(self) -> None:
        if self._opaque_depth:
            self._opaque_depth -= 1
        else:
            del self._containers[-1], self._commas[-1]
            self._path = self._path[:-2]
        if not self._opaque_depth:
            self._text.clear()

    def _set_progress(self, progress: int) -> None:
        self._path = (*self._path[:-1], progress)

    def _plain_value(self, kind: str) -> object:
        """The outline of the value that begins here."""
        schema: Any = self._outline.root
        if self._containers:
            container = self._containers[-1]
            schema = (
                container.items if isinstance(container, PlainArray) else container.values[self._path[-1]]
            )
        return self._outline.plain(schema, kind)
