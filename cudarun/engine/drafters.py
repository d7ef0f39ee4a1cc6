"""Guesses a sequence's next tokens. A wrong guess costs time, and changes nothing else."""

from typing import NamedTuple, Protocol

import numpy as np

from cudarun.engine.masks import Constraint
from cudarun.protocol import Ints

TOKEN_BYTES = 4  # tokens are searched as the bytes of int32

_MATCH_LENGTHS = (3, 5, 8, 12, 18, 27, 40, 64)  # that a search tries, in tokens
_COMPARED_TOKENS = _MATCH_LENGTHS[-1]  # the last of the history, to see how well a copy is going
_SEARCHED_PER_TOKEN = 8192  # a search that fails has read the whole source, so a long one then rests
_KEPT_EVIDENCE = 0.75  # the share that still counts after a changed token
_MOST_RUNS = 6  # of agreeing tokens, that count at all
_PREDICTION_EVIDENCE = 12  # for an output that has agreed with its prediction from the start
_GRAMMAR_EVIDENCE = 24  # the text is certain, but the model may cut it into other tokens


class Guess(NamedTuple):
    tokens: Ints
    evidence: int  # as many tokens as it would have to have got right in a row, to be trusted this much


class Drafter(Protocol):
    """Belongs to one sequence, which may have moved on by any number of tokens between two calls."""

    def guess(self, history: bytearray, count: int) -> Guess | None:
        """Up to `count` tokens to follow the prompt and the output so far."""


class Follower:
    """Finds the place in a source where the history's last tokens occur, and keeps to it while they agree."""

    def __init__(self, source: bytes | bytearray, shift: int | None = None) -> None:
        self._source = source
        self._shift = shift  # in bytes, from a place in the history to its place in the source
        self._next_search = 0  # the length of the history

    def guess(self, history: bytearray, count: int) -> Guess | None:
        run, before = self._agreement(history)
        # After one changed token, a copy often goes on where it was. One token that agrees confirms it.
        evidence = run + before if run else 0
        if run < _MATCH_LENGTHS[0] and (found := self._search(history)) and found[0] > evidence:
            evidence, self._shift = found
        elif not run and not before:
            self._shift = None
        if self._shift is None or not evidence:
            return None
        start = len(history) + self._shift
        tokens = np.frombuffer(self._source[start : start + count * TOKEN_BYTES], np.int32)
        return Guess(tokens, evidence) if len(tokens) else None

    def _agreement(self, history: bytearray) -> tuple[int, int]:
        """How many of the last tokens agree with the source, and what the agreement before them is worth.

        Changed tokens cut the history into runs that agree. Each counts for less than the run after it.
        """
        if self._shift is None or (end := len(history) + self._shift) > len(self._source):
            return 0, 0
        size = min(_COMPARED_TOKENS * TOKEN_BYTES, end, len(history))
        last, *earlier = _agreeing_runs(history[len(history) - size :], self._source[end - size : end])
        if not earlier or earlier[0] == 0:  # an empty run lies between two changed tokens, which end a copy
            return last, 0
        return last, int(sum(run * _KEPT_EVIDENCE**changes for changes, run in enumerate(earlier, 1)))

    def _search(self, history: bytearray) -> tuple[int, int] | None:
        """The length and the shift of the longest match that has a token after it."""
        if len(history) < self._next_search:
            return None
        best = None
        for length in _MATCH_LENGTHS:
            suffix = history[-length * TOKEN_BYTES :]
            start = self._find(suffix) if len(suffix) == length * TOKEN_BYTES else -1
            if start < 0 or start % TOKEN_BYTES:
                break
            best = length, start + len(suffix) - len(history)
        if best is None:
            self._next_search = len(history) + len(self._source) // _SEARCHED_PER_TOKEN
        return best

    def _find(self, suffix: bytearray) -> int:
        return self._source.rfind(suffix, 0, -TOKEN_BYTES)


class FromHistory(Follower):
    """Copies from the sequence's own prompt and output, at the latest place that matches."""

    def guess(self, history: bytearray, count: int) -> Guess | None:
        guess = super().guess(history, count)
        # A copy that reaches the history's end goes on with its own beginning.
        return guess and guess._replace(tokens=np.resize(guess.tokens, count))


class FromPrediction(Follower):
    """Follows the caller's prediction, and finds its way back after the output has departed from it."""

    def __init__(self, prediction: Ints, prompt_bytes: int) -> None:
        super().__init__(prediction.tobytes(), -prompt_bytes)
        self._prompt_bytes = prompt_bytes
        self._reached = 0  # in the source, at the last guess

    def guess(self, history: bytearray, count: int) -> Guess | None:
        if len(history) == self._prompt_bytes:
            return None  # the first token shows whether the prediction is worth a step
        guess = super().guess(history, count)
        if guess is None or self._shift is None:
            return None
        self._reached = len(history) + self._shift
        from_start = self._reached == guess.evidence * TOKEN_BYTES
        return guess._replace(evidence=guess.evidence + _PREDICTION_EVIDENCE * from_start)

    def _find(self, suffix: bytearray) -> int:
        """An edit moves forwards, so the next place wins over an earlier one."""
        start = self._source.find(suffix, max(self._reached - len(suffix), 0), -TOKEN_BYTES)
        return start if start >= 0 else super()._find(suffix)


class FromGrammar:
    """The tokens of whatever text the grammar allows no choice about, such as the keys of an object."""

    def __init__(self, constraint: Constraint) -> None:
        self._constraint = constraint

    def guess(self, history: bytearray, count: int) -> Guess | None:
        forced = self._constraint.forced_tokens()[:count]
        return Guess(np.array(forced, np.int32), _GRAMMAR_EVIDENCE) if forced else None


def _agreeing_runs(own: bytearray, source: bytes | bytearray) -> list[int]:
    """The lengths of the runs of equal tokens between those that differ, the last run first.

    For "abXdefYh" and "abcdefgh" they are 1, 3 and 2.
    """
    changed = np.flatnonzero(np.frombuffer(own, np.int32) != np.frombuffer(source, np.int32)).tolist()
    runs, end = [], len(own) // TOKEN_BYTES
    for place in reversed([-1, *changed][-_MOST_RUNS:]):  # the first run begins after place -1
        runs.append(end - place - 1)
        end = place
    return runs
