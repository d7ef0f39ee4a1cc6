"""A reply's text, in which the tokens that are markers can be told from the same characters.

Such a token becomes one lone surrogate, a code point that no decoded text holds. A marker for which the
vocabulary has no token of its own stands for itself.
"""

from collections import deque
from collections.abc import Iterable

from cudarun.text.stream import TextStream
from cudarun.text.tokenizer import Tokenizer, added_token_id

_FIRST_SIGN = 0xD800


class Signs:
    """What stands for each of some markers in marked text."""

    def __init__(self, tokenizer: Tokenizer, token_ids: Iterable[int], markers: Iterable[str]) -> None:
        """Some markers are known by their tokens, and the others by their names."""
        ids = {str(tokenizer._backend.id_to_token(token)): token for token in token_ids} | {
            marker: added_token_id(tokenizer, marker) for marker in markers
        }
        self._of_marker = {marker: marker for marker in ids}
        self.of_token: dict[int, str] = {}
        self._names: dict[int, str] = {}
        for code, (marker, token) in enumerate(ids.items(), _FIRST_SIGN):
            if token is not None:
                self._of_marker[marker] = self.of_token[token] = chr(code)
                self._names[code] = marker

    def __getitem__(self, marker: str) -> str:
        return self._of_marker[marker]

    def spell_out(self, marked: str) -> str:
        """Plain text, with each marker's name."""
        return marked if marked.isascii() else marked.translate(self._names)


class MarkedText:
    """Joins a sequence's tokens, which say where the markers are, with its text, which stop strings cut.

    Either may run ahead of the other.
    """

    def __init__(self, signs: Signs, decoder: TextStream) -> None:
        """`decoder` must decode as the sequence's own does, but without stop strings."""
        self._signs, self._decoder = signs, decoder
        self._marks: deque[tuple[int, int, str]] = deque()  # start, end and sign
        # These count characters from the start of the reply.
        self._decoded = 0
        self._returned = 0
        self._text_start = 0
        self._text = ""

    def push(self, token_ids: Iterable[int], text: str, last: bool) -> str:
        """Takes more of both, and returns the marked text that they now both cover."""
        for token in token_ids:
            piece = self._decoder.push(token)
            self._decoded += len(piece)
            if sign := self._signs.of_token.get(token):
                # A skipped token has no text, and any other may follow the remains of a broken character.
                length = len(piece.lstrip("\ufffd"))
                self._marks.append((self._decoded - length, self._decoded, sign))
        if text:
            self._text = self._text[self._returned - self._text_start :] + text
            self._text_start = self._returned
        available = self._text_start + len(self._text)
        pieces = []
        while self._marks and self._marks[0][1] <= available:
            start, end, sign = self._marks.popleft()
            pieces += [self._take(start), sign]
            self._returned = end
        known = self._marks[0][0] if self._marks else self._decoded
        return "".join(pieces) + self._take(available if last else min(available, known))

    def _take(self, end: int) -> str:
        start, self._returned = self._returned, end
        return self._text[start - self._text_start : end - self._text_start]
