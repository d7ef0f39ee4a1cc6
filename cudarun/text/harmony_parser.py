"""Splits a reply in Harmony into reasoning, content and tool calls, as its tokens arrive.

Thoughts and answers pass through at once. A call is held until its message ends, so that one that turns out
to be cut off or malformed can still be given as text. So can a header that never ends.
"""

import re
from collections.abc import Iterable, Sequence
from enum import Enum, auto

from cudarun.text import harmony
from cudarun.text.calls.bodies import read_message
from cudarun.text.calls.tools import ToolUse
from cudarun.text.harmony import Header
from cudarun.text.marked_text import MarkedText, Signs
from cudarun.text.reply_parts import CallIds, Parts, ReplyFormat
from cudarun.text.stream import decode_with_markers
from cudarun.text.thinking import harmony_state
from cudarun.text.tokenizer import Tokenizer

_BETWEEN_MESSAGES = "\n\n"
_RECIPIENT_OPENER = "to="
_LONGEST_LEAD = 16  # characters of a header before its first marker or recipient
_HEADER_WORDS = (*harmony.MARKERS, harmony.ROLE, *harmony.CHANNELS)
_EMPTY_HEADER = re.compile(rf"(?:\s|{'|'.join(map(re.escape, _HEADER_WORDS))})*")


class _Place(Enum):
    LEAD = auto()  # a header should begin, but the model may write plain text instead
    HEADER = auto()
    THOUGHT = auto()
    CONTENT = auto()
    CALL = auto()


class HarmonyFormat(ReplyFormat):
    text_hides_thought = may_split = True

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], skip_special_tokens: bool, use: ToolUse | None
    ) -> None:
        super().__init__(tokenizer, prompt_ids, skip_special_tokens, use)
        self._tokenizer = tokenizer
        self.state = harmony_state(tokenizer, prompt_ids)
        self.signs = Signs(tokenizer, (), harmony.MARKERS)
        self.any_sign = re.compile(f"([{''.join(self.signs.of_token.values())}])")

    @property
    def begun_part(self) -> str | None:
        return None if self.state == "unopened" else "a message"

    def new_parser(self) -> "HarmonyParser":
        return HarmonyParser(self)

    def reasoning_tokens(self, token_ids: list[int]) -> int:
        count, start, is_thought = 0, 0, self.state == "open"
        for index, token in enumerate(token_ids):
            marker = self.signs.spell_out(self.signs.of_token.get(token, ""))
            if marker == harmony.MESSAGE:
                is_thought = Header.read(
                    decode_with_markers(self._tokenizer, token_ids[start:index])
                ).is_thought
            if is_thought or marker in (harmony.MESSAGE, harmony.END):
                count += index + 1 - start if is_thought else 0
                start, is_thought = index + 1, is_thought and marker != harmony.END
        return count


class HarmonyParser:
    def __init__(self, form: HarmonyFormat) -> None:
        self._form = form
        self._marked = MarkedText(form.signs, form.new_decoder())
        self._ids = CallIds(form.prompt_digest)
        self._place = {"unopened": _Place.LEAD, "open": _Place.THOUGHT, "closed": _Place.CONTENT}[form.state]
        self._header: list[str] = []
        self._arguments: list[str] = []
        self._parts = Parts()
        self._written: set[_Place] = set()  # the parts that have text
        self._continues = False  # whether this message has added any

    def push(self, token_ids: Iterable[int], text: str, last: bool = False, cut_off: bool = False) -> Parts:
        self._parts, signs = Parts(), self._form.signs
        for index, piece in enumerate(self._form.any_sign.split(self._marked.push(token_ids, text, last))):
            if index % 2:
                self._read_marker(signs.spell_out(piece))
            elif piece:
                self._read_text(piece)
        if last:
            self._end_message(cut_off)
        return self._parts

    def _read_marker(self, marker: str) -> None:
        if marker in (harmony.END, harmony.CALL, harmony.RETURN):
            self._end_message()
            return
        # A model that leaves out <|end|> still begins a new message.
        if marker == harmony.START or self._place not in (_Place.LEAD, _Place.HEADER):
            self._end_message()
        self._header.append(marker)
        if marker != harmony.MESSAGE:
            self._place = _Place.HEADER
        elif (header := Header.read("".join(self._header))).recipient is not None:
            self._place = _Place.CALL
        else:
            self._place = _Place.THOUGHT if header.is_thought else _Place.CONTENT

    def _read_text(self, text: str) -> None:
        if self._place is _Place.LEAD:
            self._read_lead("".join(self._header) + text)
        elif self._place is _Place.HEADER:
            self._header.append(text)
        elif self._place is _Place.CALL:
            self._arguments.append(text)
        else:
            self._add(self._place, text)

    def _read_lead(self, lead: str) -> None:
        self._header, words = [lead], lead[:_LONGEST_LEAD].lstrip()
        if words.startswith(_RECIPIENT_OPENER):
            self._place = _Place.HEADER
        elif not _RECIPIENT_OPENER.startswith(words) or len(lead) >= _LONGEST_LEAD:
            self._place = _Place.CONTENT
            self._add(_Place.CONTENT, lead)

    def _end_message(self, cut_off: bool = False) -> None:
        use, place = self._form.use, self._place
        header, arguments = "".join(self._header), "".join(self._arguments)
        recipient = Header.read(header).recipient if place in (_Place.HEADER, _Place.CALL) else None
        functions = read_message(use, recipient, arguments) if use and recipient and not cut_off else []
        is_malformed = place is _Place.HEADER and not cut_off and not _EMPTY_HEADER.fullmatch(header)
        if functions:
            self._parts.calls += self._ids.name(f"{recipient}{arguments}", functions)
        elif recipient is not None or (place is _Place.LEAD and header.strip()) or is_malformed:
            self._add(_Place.CONTENT, header + arguments)
        self._place, self._header, self._arguments, self._continues = _Place.LEAD, [], [], False

    def _add(self, part: _Place, text: str) -> None:
        if part in self._written and not self._continues:
            text = _BETWEEN_MESSAGES + text
        self._written.add(part)
        self._continues = True
        if part is _Place.THOUGHT:
            self._parts.reasoning += text
        else:
            self._parts.content += text
