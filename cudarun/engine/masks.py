"""Works out which tokens a constrained sequence may draw next.

A mask depends only on the request and on the sequence's own tokens. Its state stays with the sequence and
not with a slot, so preemption does not touch it.
"""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property, lru_cache

import numpy as np

from cudarun.protocol import Ints, mask_words
from cudarun.text.forced import forced_tokens
from cudarun.text.grammar import Grammar, GrammarError, explain
from cudarun.text.matcher import Matcher, next_masks
from cudarun.text.thinking import Thinking

_MOST_GAP_TOKENS = 2


@dataclass(frozen=True)
class Rules:
    """What restricts the sequences that share their settings."""

    vocab_size: int  # this and `stop_ids` hold only the tokens that can be drawn
    stop_ids: frozenset[int]
    min_tokens: int
    grammar: Grammar | None

    @cached_property
    def stop_mask(self) -> Ints:
        return _mask_allowing(self.stop_ids, self.vocab_size)

    @cached_property
    def all_but_stops(self) -> bytes:
        return (~self.stop_mask).tobytes()


class _Phase(Enum):
    START = auto()  # a thought or the answer may begin
    HEADER = auto()  # the tokens that lead into one or the other, in a reply made of messages
    THOUGHT = auto()
    GAP = auto()  # the newlines that models write between a thought and the answer
    ANSWER = auto()


class Constraint:
    """One sequence's progress through its rules. It reads the sequence's tokens when it needs a mask."""

    def __init__(self, rules: Rules, thinking: Thinking | None, token_ids: list[int]) -> None:
        self.rules = rules
        self.error: GrammarError | None = None
        self._thinking = thinking
        self._token_ids = token_ids
        self._read = 0
        self._gap_tokens = 0
        self._matcher = Matcher(rules.grammar) if rules.grammar else None
        self._phase = _Phase.ANSWER
        if thinking and thinking.state != "closed":
            self._phase = _Phase.THOUGHT if thinking.state == "open" else _Phase.START
        # What is left of each header that may come next, and where it leads.
        self._headers: tuple[tuple[tuple[int, ...], _Phase], ...] = ()
        if thinking and thinking.headers and rules.grammar and self._phase is _Phase.START:
            self._phase = _Phase.ANSWER
            # A grammar that itself begins with the marker describes all the messages.
            if not rules.grammar.start.validate_tokens([thinking.open_id]):
                self._phase = _Phase.HEADER
                self._headers = (
                    (thinking.headers.thought, _Phase.THOUGHT),
                    (thinking.headers.answer, _Phase.ANSWER),
                )

    @property
    def applies(self) -> bool:
        """Once false, it stays so."""
        return self.rules.grammar is not None or len(self._token_ids) < self.rules.min_tokens

    def advance(self) -> Matcher | None:
        """Reads the new tokens, and returns the matcher if the grammar has a say in the next one."""
        matcher = self._matcher
        if matcher is None:
            return None
        for token in self._token_ids[self._read :]:
            if self._phase is _Phase.ANSWER or self._begins_answer(token, matcher.grammar):
                self._phase = _Phase.ANSWER
                matcher.consume(token)
        self._read = len(self._token_ids)
        return None if self._phase in (_Phase.THOUGHT, _Phase.HEADER) else matcher

    def ahead(self, drafts: Sequence[int]) -> "list[Constraint | None]":
        """A stand-in for this constraint after each draft, for `build_masks` in this step only.

        They are None from the first draft that the sequence could not draw, or that would end it.
        """
        self.advance()
        # One fork of the matcher reads all the drafts, so llguidance's parser is copied at most once.
        fork = self._matcher.fork() if self._matcher else None
        last, stand_ins = copy.copy(self), []  # a copy, as finding a mask may set its `error`
        mask = last._next_mask()
        for draft in drafts:
            is_drawable = 0 <= draft < self.rules.vocab_size and _allows(mask, draft)
            if last.error or not is_drawable or draft in self.rules.stop_ids:
                break
            last = copy.copy(last)
            last._token_ids, last._matcher = [*last._token_ids, draft], fork
            mask = last._next_mask()
            # This copy keeps the grammar's mask for `build_masks`, while the fork goes on to the next draft.
            last._matcher = copy.copy(fork)
            stand_ins.append(last)
        return [*stand_ins, *[None] * (len(drafts) - len(stand_ins))]

    def forced_tokens(self) -> list[int]:
        """The tokens of the text that the grammar forces next. There are none before the answer has begun."""
        matcher = self.advance()
        return forced_tokens(matcher) if matcher and self._phase is _Phase.ANSWER else []

    def _next_mask(self) -> bytes:
        (mask,) = _next_mask_rows([self], self.rules.vocab_size)
        return mask

    def _begins_answer(self, token: int, grammar: Grammar) -> bool:
        """Follows a token that comes before the answer has begun."""
        thinking = self._thinking
        assert thinking is not None
        if self._phase is _Phase.HEADER:
            self._headers = tuple((rest[1:], phase) for rest, phase in self._headers if rest[0] == token)
            self._phase = next((phase for rest, phase in self._headers if not rest), _Phase.HEADER)
        elif self._phase is _Phase.THOUGHT:
            if token == thinking.close_id and thinking.headers:
                self._phase = _Phase.HEADER
                self._headers = ((thinking.headers.answer_after_thought, _Phase.ANSWER),)
            elif token == thinking.close_id:
                self._phase = _Phase.GAP
        elif self._phase is _Phase.GAP and token in grammar.vocabulary.newline_ids:
            self._gap_tokens += 1
            if self._gap_tokens == _MOST_GAP_TOKENS:
                self._phase = _Phase.ANSWER
        # A grammar that itself begins with the marker describes the thought too.
        elif token == thinking.open_id and not grammar.start.validate_tokens([token]):
            self._phase = _Phase.THOUGHT
        else:
            return True
        return False

    def free_mask(self) -> bytes:
        """The mask while no grammar has a say."""
        rules = self.rules
        if self._phase is _Phase.HEADER:
            return _mask_allowing([rest[0] for rest, _ in self._headers], rules.vocab_size).tobytes()
        if rules.grammar and self._thinking and self._thinking.headers:
            return _all_but(rules.stop_ids, self._thinking.headers.other_markers, rules.vocab_size)
        may_end = not rules.grammar and len(self._token_ids) >= rules.min_tokens
        return _every_token(rules.vocab_size) if may_end else rules.all_but_stops

    def complete_mask(self, matcher: Matcher, of_grammar: bytes) -> bytes:
        """Adds what the grammar does not know to its mask: thoughts, and the tokens that end a sequence."""
        rules, grammar = self.rules, matcher.grammar
        if matcher.error is not None:
            self.error = GrammarError(
                f"{grammar.keyword} failed after {len(self._token_ids):,} tokens: "
                f"{explain(matcher.error)}; simplify it"
            )
            return _every_token(rules.vocab_size)
        too_short = len(self._token_ids) < rules.min_tokens
        # The bit after the last token is llguidance's end of sequence: the answer may end here.
        may_end = _allows(of_grammar, rules.vocab_size)
        if self._phase is _Phase.ANSWER and not (may_end or too_short):
            return of_grammar
        mask = np.frombuffer(of_grammar, np.int32).copy()
        if may_end:
            mask |= rules.stop_mask
        if too_short:
            _put_off_the_end(mask, rules)
        if self._phase is _Phase.START and self._thinking:
            _allow(mask, [self._thinking.open_id])
        elif self._phase is _Phase.GAP:
            _allow(mask, grammar.vocabulary.newline_ids)
        return mask.tobytes()


def build_masks(constraints: Sequence[Constraint | None], vocab_size: int) -> Ints:
    """The mask of each constraint's next token. None, or one that sets its `error`, allows every token.

    The result is read-only. Rows are joined as bytes, since NumPy would give up the GIL for each one.
    """
    rows = _next_mask_rows(constraints, vocab_size)
    return np.frombuffer(b"".join(rows), np.int32).reshape(len(rows), mask_words(vocab_size))


def _next_mask_rows(constraints: Sequence[Constraint | None], vocab_size: int) -> list[bytes]:
    matchers = [constraint.advance() if constraint else None for constraint in constraints]
    of_grammars = iter(next_masks([matcher for matcher in matchers if matcher]))
    rows = []
    for constraint, matcher in zip(constraints, matchers, strict=True):
        if constraint and matcher:
            rows.append(constraint.complete_mask(matcher, next(of_grammars)))
        else:
            rows.append(constraint.free_mask() if constraint else _every_token(vocab_size))
    return rows


def _allows(mask: bytes, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)


@cache
def _every_token(vocab_size: int) -> bytes:
    return np.full(mask_words(vocab_size), -1, np.int32).tobytes()


@lru_cache(maxsize=16)
def _all_but(stop_ids: frozenset[int], markers: tuple[int, ...], vocab_size: int) -> bytes:
    return (~_mask_allowing([*stop_ids, *markers], vocab_size)).tobytes()


def _put_off_the_end(mask: Ints, rules: Rules) -> None:
    """Bars the stop tokens, unless the grammar leaves nothing else."""
    others = mask & ~(rules.stop_mask | _mask_allowing([rules.vocab_size], rules.vocab_size))
    if others.any():
        mask[:] = others


def _mask_allowing(tokens: Collection[int], vocab_size: int) -> Ints:
    mask = np.zeros(mask_words(vocab_size), np.int32)
    _allow(mask, tokens)
    return mask


def _allow(mask: Ints, tokens: Collection[int]) -> None:
    as_bytes = mask.view(np.uint8).data
    for token in tokens:
        as_bytes[token // 8] |= 1 << token % 8
