"""Decodes a sequence token by token, and ends it at a stop string."""

from bisect import bisect_left
from codecs import utf_8_decode
from collections.abc import Iterable, Sequence

from cudarun.text import harmony
from cudarun.text.tokenizer import Tokenizer

# The beginning of a stop string that runs through a skipped special token: where it starts in the held
# text, and its characters so far, with the token's name among them.
_Opening = tuple[int, str]


class TextStream:
    """Holds back only an unfinished character, and text that may yet turn out to be a stop string.

    A stop string is looked for in the text. It may also spell out special tokens that the text skips, but
    only whole ones: "user" does not stop at <|user|>. The work of a push does not grow with the sequence.

    The headers of Harmony's messages are hidden from the user, so in them only the stop strings count that
    spell out one of its markers.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        prompt_ids: Sequence[int] = (),
        stop: Sequence[str] = (),
        skip_special_tokens: bool = True,
    ) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = self._all_stops = sorted(stop)  # the first are those that count at this place
        marker_ids = harmony.marker_ids(tokenizer) if tokenizer and stop else None
        self._harmony_markers = {token: marker for marker, token in (marker_ids or {}).items()}
        self._after_header = False
        self._initials = frozenset(string[0] for string in stop)
        self._skip_special_tokens = skip_special_tokens
        self._unfinished = b""
        self._held = ""
        self._openings: list[_Opening] = []
        self._after_special = 0  # where the held text goes on after the last skipped token
        self._drop_space = (
            tokenizer is not None
            and tokenizer._drops_first_space
            and not any(tokenizer._piece(token) for token in prompt_ids)
        )

    def push(self, token_id: int) -> str:
        """Takes the next token, and returns the text that is now safe to emit."""
        if self._tokenizer is None or self.stopped:
            return ""
        if self._harmony_markers:
            self._follow_headers(token_id)
        piece = self._tokenizer._piece(token_id)
        if not piece:
            name = self._tokenizer._markers.texts.get(token_id)
            if name is None:
                return ""
            if self._skip_special_tokens:
                return self._skip(name) if self._all_stops else ""
            piece = name.encode()
        if self._drop_space:
            piece, self._drop_space = piece.removeprefix(b" "), False
        data = self._unfinished + piece
        text, used = utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return self._release(text) if self._all_stops else text

    def flush(self) -> str:
        """What is still held when the sequence ends. An unfinished character becomes U+FFFD."""
        if self.stopped:
            return ""
        text = self._release(self._unfinished.decode(errors="replace")) + self._held
        self._unfinished, self._held, self._openings = b"", "", []
        return text

    def _follow_headers(self, token_id: int) -> None:
        """Any marker of Harmony's begins a header, and the token after <|message|> ends it."""
        marker = self._harmony_markers.get(token_id)
        if marker:
            self._stops = [stop for stop in self._all_stops if any(each in stop for each in harmony.MARKERS)]
        elif self._after_header:
            self._stops = self._all_stops
        self._after_header = marker == harmony.MESSAGE

    def _release(self, new: str) -> str:
        """Takes new text."""
        text = self._held + new
        if self._openings:
            return self._settle(text, [(start, spelt + new) for start, spelt in self._openings], len(new))
        if self._initials.isdisjoint(text):
            self._held, self._after_special = "", 0
            return text
        return self._settle(text, [])

    def _skip(self, name: str) -> str:
        """Takes a special token, which adds no text but may begin, continue or end a stop string."""
        broken = self._unfinished.decode(errors="replace")
        text = self._held + broken
        openings = [(start, spelt + broken + name) for start, spelt in self._openings]
        openings += [(start, text[start:] + name) for start in range(self._after_special, len(text) + 1)]
        openings = [(start, spelt) for start, spelt in openings if self._begins_a_stop(spelt)]
        if openings:
            self._unfinished = b""
        else:
            text = self._held  # the character may yet be finished
        self._after_special = len(text)
        return self._settle(text, openings)

    def _settle(self, text: str, openings: list[_Opening], added: int = 1) -> str:
        """Stops at the earliest match, or else holds the text from the earliest place where one may begin.

        A match may end in any of the last `added` characters of an opening.
        """
        found = [text.index(stop) for stop in self._stops if stop in text]
        end = len(text)
        if openings:
            found += [start for start, spelt in openings if self._ends_a_stop(spelt, added)]
            openings = [(start, spelt) for start, spelt in openings if self._begins_a_stop(spelt)]
            end = openings[0][0] if openings else end
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        for start, letter in enumerate(text[:end]):
            if letter in self._initials and self._begins_a_stop(text[start:]):
                end = start
                break
        self._held = text[end:]
        self._openings = openings and [(start - end, spelt) for start, spelt in openings]
        self._after_special = self._after_special and max(0, self._after_special - end)
        return text[:end]

    def _begins_a_stop(self, tail: str) -> bool:
        return self._first_stop_from(tail).startswith(tail)

    def _ends_a_stop(self, spelt: str, added: int) -> bool:
        heads = (spelt[: len(spelt) - surplus] for surplus in range(added))
        return any(self._first_stop_from(head) == head for head in heads)

    def _first_stop_from(self, text: str) -> str:
        """In sorted order. It is empty if there is none."""
        index = bisect_left(self._stops, text)
        return self._stops[index] if index < len(self._stops) else ""


def decode_with_markers(tokenizer: Tokenizer, token_ids: Iterable[int]) -> str:
    """The text of the ids, in which special tokens have their names."""
    decoder = TextStream(tokenizer, skip_special_tokens=False)
    return "".join(map(decoder.push, token_ids)) + decoder.flush()
