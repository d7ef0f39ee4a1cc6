"""Splits a reply into reasoning, content and tool calls by their markers, as its tokens arrive.

Reasoning and content pass through at once. A call is held until it is whole, so that one that turns out to
be cut off or malformed can still be given as text. The work is linear in the length of the reply.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from cudarun.text.calls.bodies import ends_inside_value, read_body
from cudarun.text.calls.tools import ToolUse
from cudarun.text.marked_text import MarkedText, Signs
from cudarun.text.reply_parts import CallIds, Parts, ReplyFormat
from cudarun.text.stream import TextStream
from cudarun.text.thinking import begun_answer, find_thinking
from cudarun.text.tokenizer import Tokenizer

_CHARACTERS_PER_SLICE = 512  # each marker costs a copy of the rest of its slice


class _Search:
    """Finds the first of some markers in text that arrives in pieces."""

    def __init__(self, markers: Iterable[str]) -> None:
        self.markers = tuple(markers)
        self._pattern = re.compile("|".join(map(re.escape, self.markers)) or "(?!)")
        beginnings = [re.escape(marker[:end]) for marker in self.markers for end in range(1, len(marker))]
        self._beginning = re.compile(rf"(?:{'|'.join(beginnings) or '(?!)'})\Z")
        self._longest = max(map(len, self.markers), default=0)

    def split(self, text: str, last: bool) -> tuple[str, str, str]:
        """The text before the marker, the marker and the rest. With no marker, the rest may begin one."""
        if found := self._pattern.search(text):
            return text[: found.start()], found[0], text[found.end() :]
        unsure = None if last else self._beginning.search(text, max(0, len(text) - self._longest))
        return (text[: unsure.start()], "", unsure[0]) if unsure else (text, "", "")


class MarkedFormat(ReplyFormat):
    """A reply that is content, but for a thought and calls between their markers."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        skip_special_tokens: bool,
        use: ToolUse | None,
    ) -> None:
        super().__init__(tokenizer, prompt_ids, skip_special_tokens, use)
        thinking = find_thinking(tokenizer, prompt_ids)
        self.thinks_anywhere = thinking is not None and thinking.opens_anywhere
        if thinking and thinking.state == "closed" and not self.thinks_anywhere:
            thinking = None
        self.thinking = thinking
        self.may_split = bool(thinking or use)
        thought_ids = (thinking.open_id, thinking.close_id) if thinking else ()
        self.signs = signs = Signs(tokenizer, thought_ids, use.syntax.markers if use else ())
        openers = [signs[name] for name in (use.syntax.opener, *use.syntax.other_openers)] if use else []
        self.thought_end = _Search([signs.of_token[thinking.close_id]] if thinking else [])
        # A grammar leaves a thought free, so it would not have enforced a call there.
        free_openers = openers if use and not use.needs_grammar else []
        self.thought_end_or_call = _Search([*self.thought_end.markers, *free_openers])
        self.thought_opener = signs.of_token[thinking.open_id] if thinking else None
        thought_signs = [signs.of_token[token] for token in thought_ids] if self.thinks_anywhere else []
        self.content_end = _Search([*openers, *thought_signs])
        self.call_end = _Search([signs[use.syntax.closer]] if use and use.syntax.closer else openers)
        # The text alone cannot show a thought whose opener is in the prompt, or is a skipped token.
        self.text_hides_thought = thinking is not None and (
            thinking.state == "open" or not self.new_decoder().push(thinking.open_id)
        )
        self.open_call = ""  # the marked text of a call that the prompt has begun
        if use:
            decoder = TextStream(tokenizer)
            begun = (signs.of_token.get(i) or decoder.push(i) for i in begun_answer(tokenizer, prompt_ids))
            self.open_call = ReplyParser(self).call_left_open("".join(begun))

    @property
    def begun_part(self) -> str | None:
        return "a tool call" if self.open_call else None

    def new_parser(self) -> "ReplyParser":
        return ReplyParser(self)

    def reasoning_tokens(self, token_ids: list[int]) -> int:
        thinking = self.thinking
        if thinking is None:
            return 0
        count, is_thought = 0, thinking.state == "open"
        for index, token in enumerate(token_ids):
            is_thought |= token == thinking.open_id and (index == 0 or self.thinks_anywhere)
            count += is_thought
            is_thought &= token != thinking.close_id
        return count


class _Trimmed:
    """Passes text on, but holds whitespace back until it is clear that no marker follows it."""

    def __init__(self) -> None:
        self.skips_space = False  # up to the next other character
        self._space: list[str] = []
        self.has_text = False

    def add(self, text: str) -> str:
        if self.skips_space:
            text = text.lstrip()
            self.skips_space = not text
        kept = text.rstrip()
        self.has_text |= bool(kept)
        released = self.take_space() + kept if kept else ""
        if space := text[len(kept) :]:
            self._space.append(space)
        return released

    def take_space(self) -> str:
        space, self._space = "".join(self._space), []
        return space

    def end_paragraph(self) -> None:
        """Any further text follows an empty line."""
        self._space, self.skips_space = ["\n\n"] if self.has_text else [], True

    def follow_marker(self, is_empty: bool) -> None:
        """Whitespace around a marker is kept only as far as it separates two stretches of text."""
        if is_empty:
            self._space = []
        self.skips_space = is_empty or bool(self._space)


@dataclass
class _HeldCall:
    opener: str
    body: list[str] = field(default_factory=list)
    stretch: list[str] = field(default_factory=list)  # the rest of the body, since the last marker in it
    inside_value: bool = False  # at the end of `body`
    in_prompt: int = 0  # how many of its characters are the prompt's, and so never content


class ReplyParser:
    """Reads one sequence. Each state is a method, which takes text and returns what it has not used."""

    def __init__(self, form: MarkedFormat) -> None:
        self._form = form
        self._marked = MarkedText(form.signs, form.new_decoder())
        self._state: Callable[[str], str] = self._at_start
        self._unused = ""
        self._last = False
        self._parts = Parts()
        self._reasoning, self._content = _Trimmed(), _Trimmed()
        self._reasoning.skips_space = True
        self._ends_with_call = False
        self._thought_opener = form.thought_opener  # None once a thought has ended
        self._ids = CallIds(form.prompt_digest)
        self._call = _HeldCall(opener="")
        self._held_thought: list[str] = []  # from the first opener of a call in it
        if form.thinking and form.thinking.state == "open":
            self._state = self._in_thought
        elif form.open_call:
            self._read_in_slices(form.open_call)
            self._call.in_prompt = len(form.signs.spell_out(form.open_call))

    def call_left_open(self, marked: str) -> str:
        """Reads the beginning of an answer, and returns the call in which that ends, if it does."""
        self._read_in_slices(marked)
        call = self._call
        if self._state != self._in_call:
            return ""
        return "".join([call.opener, *call.body, *call.stretch, self._unused])

    def push(self, token_ids: Iterable[int], text: str, last: bool = False, cut_off: bool = False) -> Parts:
        self._parts, self._last = Parts(), last
        self._read(self._marked.push(token_ids, text, last))
        if last:
            if self._held_thought:
                self._end_in_thought(cut_off)
            if self._state == self._in_call:
                self._close_call("", cut_off)
            if not self._ends_with_call:
                self._parts.content += self._content.take_space()
        return self._parts

    def _read_in_slices(self, marked: str) -> None:
        for start in range(0, len(marked), _CHARACTERS_PER_SLICE):
            self._read(marked[start : start + _CHARACTERS_PER_SLICE])

    def _read(self, marked: str) -> None:
        unused = self._unused + marked
        while unused:
            state, length = self._state, len(unused)
            unused = state(unused)
            if (self._state, len(unused)) == (state, length):
                break
        self._unused = unused

    def _at_start(self, text: str) -> str:
        """The first thing in a reply may open a thought, and only the first after it a bare call."""
        form, rest = self._form, text.lstrip()
        self._add_content(text[: len(text) - len(rest)])
        if rest[:1] == self._thought_opener:
            self._state = self._at_label
            return rest[1:]
        if form.use and form.use.syntax.bare and rest.startswith("{"):
            self._state = self._in_call
        elif rest:
            self._state = self._in_content
        return rest

    def _at_label(self, text: str) -> str:
        """Drops the word with which some models name their thought."""
        label = self._form.thinking.label if self._form.thinking else ""
        if len(text) < len(label) and label.startswith(text):
            return text
        self._state = self._in_thought
        return text.removeprefix(label)

    def _in_thought(self, text: str) -> str:
        form = self._form
        search = form.thought_end if self._held_thought else form.thought_end_or_call
        before, marker, rest = search.split(text, self._last)
        if self._held_thought:
            self._held_thought.append(before)
        else:
            self._add_reasoning(before)
        if marker in form.thought_end.markers:
            self._add_reasoning("".join(self._held_thought))
            self._reasoning.end_paragraph()
            self._content.follow_marker(is_empty=not self._content.has_text)
            self._state, self._thought_opener, self._held_thought = self._at_start, None, []
        elif marker:
            self._held_thought.append(marker)
        return rest

    def _end_in_thought(self, cut_off: bool) -> None:
        """Models sometimes go from their thought straight to their calls, and stop without closing it."""
        held, answer = "".join(self._held_thought), ReplyParser(self._form)
        answer._state, answer._ids = answer._in_content, self._ids
        answer._read_in_slices(held)
        whole = Parts.joined([answer._parts, answer.push([], "", last=True)])
        if whole.calls and not (whole.content or whole.reasoning or cut_off):
            self._parts.calls += whole.calls
        else:
            self._add_reasoning(held)

    def _add_reasoning(self, marked: str) -> None:
        self._parts.reasoning += self._reasoning.add(self._form.signs.spell_out(marked))

    def _in_content(self, text: str) -> str:
        form = self._form
        before, marker, rest = form.content_end.split(text, self._last)
        self._add_content(before)
        if marker == form.thought_opener:
            self._state = self._at_label
        elif marker and marker not in form.thought_end.markers:
            self._call = _HeldCall(marker)
            self._state = self._in_call
        return rest

    def _in_call(self, text: str) -> str:
        use, call = self._form.use, self._call
        assert use
        before, marker, rest = self._form.call_end.split(text, self._last)
        call.stretch.append(before)
        if marker:
            stretch, call.stretch = "".join(call.stretch), []
            call.body.append(stretch)
            call.inside_value = ends_inside_value(use.syntax, self._form.signs, stretch, call.inside_value)
            if call.inside_value:
                call.body.append(marker)
            elif use.syntax.closer:
                self._close_call(marker)
                self._state = self._in_content
            else:
                self._close_call("")
                self._call = _HeldCall(marker)
        return rest

    def _close_call(self, closer: str, cut_off: bool = False) -> None:
        """A model that stops by itself may leave the closer out, as may a stop string."""
        use, call = self._form.use, self._call
        assert use
        marked = "".join(call.body + call.stretch)
        body = self._form.signs.spell_out(marked)
        functions, rest = read_body(use, marked, self._form.signs)
        own_text = self._form.signs.spell_out(call.opener + body + closer)[call.in_prompt :]
        text_may_follow = bool(call.opener) and not use.syntax.closer
        if not functions or (cut_off and use.syntax.closer) or (rest.strip() and not text_may_follow):
            self._add_content(own_text)
            return
        self._parts.calls += self._ids.name(body, functions)
        self._content.follow_marker(is_empty=not self._content.has_text)
        self._ends_with_call = True
        self._add_content(min(rest, own_text, key=len))

    def _add_content(self, marked: str) -> None:
        if text := self._content.add(self._form.signs.spell_out(marked)):
            self._parts.content += text
            self._ends_with_call = False
