"""Decodes a sequence token by token, and ends it at a stop string."""

from bisect import bisect_left
from codecs import utf_8_decode
from collections.abc import Sequence

from cudarun.text.tokenizer import Tokenizer


class TextStream:
    """Holds back only an unfinished character, and text that may yet turn out to be a stop string.

    The work of a push does not grow with the sequence.
    """

    def __init__(self, tokenizer: Tokenizer | None, prompt_ids: Sequence[int], stop: Sequence[str]) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = sorted(stop)
        self._initials = frozenset(string[0] for string in stop)
        self._unfinished = b""
        self._held = ""
        self._drop_space = (
            tokenizer is not None
            and tokenizer._drops_first_space
            and not any(tokenizer._piece(token) for token in prompt_ids)
        )

    def push(self, token_id: int) -> str:
        """Takes the next token, and returns the text that is now safe to emit."""
        if self._tokenizer is None or self.stopped:
            return ""
        piece = self._tokenizer._piece(token_id)
        if not piece:  # a special token has no text, but a stop string may name it
            if self._tokenizer._markers.texts.get(token_id) not in self._stops:
                return ""
            text, self.stopped = self.flush(), True
            return text
        if self._drop_space:
            piece, self._drop_space = piece.removeprefix(b" "), False
        data = self._unfinished + piece
        text, used = utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return self._release(text) if self._stops else text

    def flush(self) -> str:
        """What is still held when the sequence ends. An unfinished character becomes U+FFFD."""
        if self.stopped:
            return ""
        text = self._release(self._unfinished.decode(errors="replace")) + self._held
        self._unfinished, self._held = b"", ""
        return text

    def _release(self, new: str) -> str:
        text, self._held = self._held + new, ""
        if self._initials.isdisjoint(text):
            return text
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        for start, letter in enumerate(text):
            if letter in self._initials and self._begins_a_stop(text[start:]):
                self._held = text[start:]
                return text[:start]
        return text

    def _begins_a_stop(self, tail: str) -> bool:
        index = bisect_left(self._stops, tail)
        return index < len(self._stops) and self._stops[index].startswith(tail)
