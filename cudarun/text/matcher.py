"""An answer's progress through its grammar, and the masks of many answers' next tokens.

llguidance takes from 30 microseconds to several milliseconds for a mask, and a step needs one for each
sequence. But answers to a JSON schema keep coming to the same few places. So a place's mask is computed once,
and an answer's tokens are given to llguidance only when it reaches a place that is new.
"""

import copy
from collections.abc import Hashable, Iterator, Sequence
from typing import cast

import numpy as np
from llguidance import LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par

from cudarun.protocol import mask_words
from cudarun.text.grammar import Grammar
from cudarun.text.json_cursor import JsonCursor

# llguidance limits its lexer's work between two masks, so it must compute one now and then as it catches up.
_TOKENS_PER_MASK = 32


class Matcher:
    """Only the engine's thread uses matchers."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.error: str | None = None  # llguidance's, once it cannot go on
        self.mask: bytes | None = None  # of the next token, once `next_masks` has found it
        self._cursor = JsonCursor(grammar.outline) if grammar.outline else None
        self._parser: LLMatcher | None = None
        self._unparsed: list[int] = []
        self._origin: Matcher | None = None  # of a fork, which copies its parser when it needs one

    @property
    def place(self) -> Hashable | None:
        """Matchers at the same place have the same mask. None is like no other place."""
        return self._cursor.place if self._cursor else None

    def consume(self, token: int) -> None:
        """Takes a token that the last mask allowed."""
        self.mask = None
        self._unparsed.append(token)
        if self._cursor:
            self._cursor.read(self.grammar.vocabulary.pieces[token])

    def fork(self) -> "Matcher":
        """A copy to try tokens on. It is of use only until this matcher consumes its next token."""
        twin = copy.copy(self)
        twin._cursor = self._cursor.copy() if self._cursor else None
        twin._parser, twin._unparsed, twin._origin = None, [], self
        return twin

    def parser(self) -> LLMatcher:
        """llguidance's matcher, after all the tokens so far."""
        if self._parser is None:
            self._parser = (self._origin.parser() if self._origin else self.grammar.start).deep_copy()
        for start in range(0, len(self._unparsed), _TOKENS_PER_MASK):
            if start:
                self._parser.compute_bitmask()
            self._parser.consume_tokens(self._unparsed[start : start + _TOKENS_PER_MASK])
        self._unparsed.clear()
        return self._parser


def next_masks(matchers: Sequence[Matcher]) -> list[bytes]:
    """The mask of each matcher's next token, unless this sets its `error`. They have one vocabulary."""
    waiting = [matcher for matcher in matchers if matcher.mask is None]
    # The first to reach a new place computes its mask, and the others find that in the next round. A failure
    # is not passed on, as it may be at a limit that depends on the whole answer.
    while waiting:
        known = waiting[0].grammar.vocabulary.known_masks
        firsts: dict[Hashable, Matcher] = {}
        for matcher in waiting:
            place = matcher.place
            if place and (mask := known.get(place)):
                matcher.mask = mask
            else:
                firsts.setdefault(place or matcher, matcher)
        for matcher, mask in _compute(list(firsts.values())):
            matcher.mask = mask
            if matcher.error is None and (place := matcher.place):
                known.put(place, mask)
        waiting = [matcher for matcher in waiting if matcher.mask is None]
    return [cast(bytes, matcher.mask) for matcher in matchers]


def _compute(matchers: Sequence[Matcher]) -> Iterator[tuple[Matcher, bytes]]:
    if not matchers:
        return
    vocabulary = matchers[0].grammar.vocabulary
    parsers = [(matcher.parser(), row) for row, matcher in enumerate(matchers)]
    masks = np.empty((len(parsers), mask_words(vocabulary.size)), np.int32)
    fill_next_token_bitmask_par(vocabulary.executor, parsers, masks)
    for matcher, (parser, row) in zip(matchers, parsers, strict=True):
        if parser.is_error():
            matcher.error = parser.get_error()
        yield matcher, masks[row].tobytes()
