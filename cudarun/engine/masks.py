"""Works out which tokens a constrained sequence may draw next.

A mask depends only on the request and on the sequence's own tokens. Its state stays with the sequence and
not with a slot, so preemption does not touch it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np
from llguidance import LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par

from cudarun.protocol import MASK_WORD_BITS, Ints, mask_words
from cudarun.text.grammar import Grammar, GrammarError, explain
from cudarun.text.thinking import Thinking

_EVERY_TOKEN = -1  # as a word of a mask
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
        return _mask_of(self.stop_ids, self.vocab_size)


class _Phase(Enum):
    START = auto()  # a thought or the answer may begin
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
        self._matcher: LLMatcher | None = None
        self._phase = _Phase.ANSWER
        if thinking and thinking.state != "closed":
            self._phase = _Phase.THOUGHT if thinking.state == "open" else _Phase.START

    @property
    def applies(self) -> bool:
        """Once false, it stays so."""
        return self.rules.grammar is not None or len(self._token_ids) < self.rules.min_tokens

    def advance(self) -> LLMatcher | None:
        """Reads the new tokens, and returns the matcher if the grammar has a say in the next one."""
        grammar = self.rules.grammar
        if grammar is None:
            return None
        if self._matcher is None:
            self._matcher = grammar.start.deep_copy()
        for token in self._token_ids[self._read :]:
            if self._phase is _Phase.ANSWER or self._begins_answer(token, grammar, self._matcher):
                self._phase = _Phase.ANSWER
                self._matcher.consume_token(token)
        self._read = len(self._token_ids)
        return None if self._phase is _Phase.THOUGHT else self._matcher

    def _begins_answer(self, token: int, grammar: Grammar, matcher: LLMatcher) -> bool:
        """Follows a token that comes before the answer has begun."""
        thinking = self._thinking
        assert thinking is not None
        if self._phase is _Phase.THOUGHT:
            if token == thinking.close_id:
                self._phase = _Phase.GAP
        elif self._phase is _Phase.GAP and token in grammar.vocabulary.newline_ids:
            self._gap_tokens += 1
            if self._gap_tokens == _MOST_GAP_TOKENS:
                self._phase = _Phase.ANSWER
        # A grammar that itself begins with the marker describes the thought too.
        elif token == thinking.open_id and not matcher.validate_tokens([token]):
            self._phase = _Phase.THOUGHT
        else:
            return True
        return False

    def complete_mask(self, mask: Ints) -> None:
        """Adds what the grammar does not know to its mask: thoughts, and the tokens that end a sequence."""
        rules, matcher = self.rules, self._matcher
        too_short = len(self._token_ids) < rules.min_tokens
        if rules.grammar is None or matcher is None or self._phase is _Phase.THOUGHT:
            mask[:] = ~rules.stop_mask if too_short or rules.grammar else _EVERY_TOKEN
            return
        if matcher.is_error():
            self.error = GrammarError(
                f"{rules.grammar.keyword} failed after {len(self._token_ids):,} tokens: "
                f"{explain(matcher.get_error())}; simplify it"
            )
            mask[:] = _EVERY_TOKEN
            return
        # The bit after the last token is llguidance's end of sequence: the answer may end here.
        if int(mask[-1]) >> (rules.vocab_size % MASK_WORD_BITS) & 1:
            mask |= rules.stop_mask
        if too_short:
            _put_off_the_end(mask, rules)
        if self._phase is _Phase.START and self._thinking:
            mask |= _mask_of([self._thinking.open_id], rules.vocab_size)
        elif self._phase is _Phase.GAP:
            mask |= _mask_of(rules.grammar.vocabulary.newline_ids, rules.vocab_size)


def build_masks(constraints: Sequence[Constraint | None], vocab_size: int) -> Ints:
    """The mask of each constraint's next token. None, or one that sets its `error`, allows every token."""
    masks = np.empty((len(constraints), mask_words(vocab_size)), np.int32)
    matchers, executor = [], None
    for row, constraint in enumerate(constraints):
        if constraint and (matcher := constraint.advance()) and constraint.rules.grammar:
            matchers.append((matcher, row))
            executor = constraint.rules.grammar.vocabulary.executor
    if executor:
        fill_next_token_bitmask_par(executor, matchers, masks)
    for constraint, mask in zip(constraints, masks, strict=True):
        if constraint:
            constraint.complete_mask(mask)
        else:
            mask[:] = _EVERY_TOKEN
    return masks


def _put_off_the_end(mask: Ints, rules: Rules) -> None:
    """Bars the stop tokens, unless the grammar leaves nothing else."""
    others = mask & ~(rules.stop_mask | _mask_of([rules.vocab_size], rules.vocab_size))
    if others.any():
        mask[:] = others


def _mask_of(tokens: Collection[int], vocab_size: int) -> Ints:
    allowed = np.zeros(mask_words(vocab_size) * MASK_WORD_BITS, np.bool_)
    allowed[list(tokens)] = True
    return np.packbits(allowed, bitorder="little").view(np.int32)
