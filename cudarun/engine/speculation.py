"""Decides which sequences get drafts in a step, and how long.

A draft is a run of guessed tokens, each of which gets a row after the sequence's own. Every row samples as
usual, and its sample counts if all the tokens before it were guessed right. So the output is the plain
output, and only comes sooner. The host has to see such a step's results before it plans the next.

A draft never leaves the page of its sequence's row. It thus needs no page, and passes no place where the
scheduler has something to do.
"""

import struct

import numpy as np
from numpy.typing import NDArray

from cudarun.engine.drafters import TOKEN_BYTES, Drafter, FromGrammar, FromHistory, FromPrediction, Guess
from cudarun.engine.request import Sequence
from cudarun.protocol import PAGE_TOKENS, Ints, Runner, max_decode_rows

MAX_DRAFT_TOKENS = 31
# Looking for drafts takes the host's time. So a step looks at the sequences that had a guess before, and at
# one more for every so many.
_SEQUENCES_PER_LOOK = 64
_DOUBT = 4  # a guess with this much evidence is as likely to be wrong as right
_LEAST_CHANCE = 0.5  # of a token, for a guess to be considered
_HISTORY_PER_EVIDENCE = 4  # earlier successes multiply a guess's evidence by at most one more than this
_KEPT_ACCEPTED, _KEPT_REJECTIONS = 0.5, 0.8  # how much of each is remembered after a rejection, or any draft
# Each gives one way to draft: every token that has at least this chance of being accepted.
_CUTS = np.array([0.9, 0.75, 0.6, 0.45, 0.3, 0.15])[:, None]
_LEAST_GAIN = 1.05


class _Drafting:
    """One sequence's drafters, and how their drafts have fared."""

    def __init__(self, sequence: Sequence) -> None:
        request = sequence.request
        self._sequence, self._history = sequence, bytearray(request.prompt.data)
        self._accepted = self._rejections = 0.0
        self._drafters: list[Drafter] = [FromHistory(self._history)]
        if request.prediction is not None:
            self._drafters.append(FromPrediction(request.prediction, len(self._history)))
        if sequence.constraint and sequence.constraint.rules.grammar:
            self._drafters.append(FromGrammar(sequence.constraint))

    def guess(self) -> Guess | None:
        sequence = self._sequence
        new = sequence.token_ids[len(self._history) // TOKEN_BYTES - len(sequence.request.prompt) :]
        self._history += struct.pack(f"{len(new)}i", *new)
        guesses = (drafter.guess(self._history, MAX_DRAFT_TOKENS + 1) for drafter in self._drafters)
        return max(filter(None, guesses), key=lambda guess: guess.evidence, default=None)

    def chance(self, guess: Guess) -> float:
        """That a token of the guess is right, if those before it are."""
        right = guess.evidence + min(self._accepted, _HISTORY_PER_EVIDENCE * guess.evidence)
        return right / (right + self._rejections + _DOUBT)

    def record(self, accepted: int, was_rejected: bool) -> None:
        self._accepted = self._accepted * (_KEPT_ACCEPTED if was_rejected else 1) + accepted
        self._rejections = self._rejections * _KEPT_REJECTIONS + was_rejected


class Speculation:
    def __init__(self, runner: Runner, max_batch: int) -> None:
        self._runner = runner
        self._max_rows = min(max_decode_rows(max_batch), runner.max_rows, runner.max_outputs)
        self._drafting: dict[Sequence, _Drafting] = {}
        self._promising: dict[Sequence, None] = {}  # those that had a guess at the last look

    def propose(self, sequences: list[Sequence], rows: int) -> dict[Sequence, Ints]:
        """The drafts for a step that decodes these sequences, and has so many rows without any."""
        if rows >= self._max_rows:
            return {}
        offers, chances = self._gather(sequences)
        if not offers:
            return {}
        lengths = self._choose_lengths(sequences, rows, offers, np.array(chances))
        return {
            sequence: tokens[:length]
            for (sequence, tokens), length in zip(offers.items(), lengths, strict=True)
            if length
        }

    def record(self, sequence: Sequence, accepted: int, was_rejected: bool) -> None:
        self._drafting[sequence].record(accepted, was_rejected)

    def forget(self, sequence: Sequence) -> None:
        self._drafting.pop(sequence, None)
        self._promising.pop(sequence, None)

    def _gather(self, sequences: list[Sequence]) -> tuple[dict[Sequence, Ints], list[float]]:
        """The longest drafts that can be had, and the chance of a token in each."""
        turn = sequences[0].position % min(len(sequences), _SEQUENCES_PER_LOOK)
        looked_at = self._promising | dict.fromkeys(sequences[turn::_SEQUENCES_PER_LOOK])
        self._promising = {}
        offers, chances = {}, []
        for sequence in looked_at:
            if sequence not in self._drafting:
                self._drafting[sequence] = _Drafting(sequence)
            drafting = self._drafting[sequence]
            guess = drafting.guess()
            if guess is None or (chance := drafting.chance(guess)) < _LEAST_CHANCE:
                continue
            self._promising[sequence] = None
            left_in_page = PAGE_TOKENS - 1 - sequence.position % PAGE_TOKENS
            most = min(MAX_DRAFT_TOKENS, left_in_page, sequence.samples_left - 1)
            # A sample that is still in flight stands in the place of the guess's first token.
            if len(tokens := guess.tokens[sequence.sample_in_flight :][:most]):
                offers[sequence] = tokens
                chances.append(chance)
        return offers, chances

    def _choose_lengths(
        self, sequences: list[Sequence], rows: int, offers: dict[Sequence, Ints], chances: NDArray[np.float64]
    ) -> list[int]:
        """Of the ways to draft, and none, the one that promises the most tokens a second."""
        costs, positions = self._runner.costs, sum(sequence.position for sequence in sequences)
        limits, own_positions, in_flight = np.array(
            [
                (len(tokens), sequence.position, sequence.sample_in_flight)
                for sequence, tokens in offers.items()
            ]
        ).T
        lengths = np.minimum(np.log(_CUTS) // np.log(chances), limits)  # [ways, offers]
        room = self._max_rows - rows
        lengths = lengths * room // np.maximum(lengths.sum(1, keepdims=True), room)
        whole = chances**lengths
        accepted = chances**in_flight * chances * (1 - whole) / (1 - chances)
        # After a rejection, a recurrent model computes the accepted rows again.
        more_rows = lengths + bool(self._runner.state_pages) * (1 - whole) * (1 + accepted)
        seconds = costs.seconds(rows + more_rows.sum(1), positions + more_rows @ own_positions)
        rates = (len(sequences) + accepted.sum(1)) / (seconds + costs.for_drafts)
        best = rates.argmax()
        pays = rates[best] > _LEAST_GAIN * len(sequences) / costs.seconds(rows, positions)
        return [int(length) * pays for length in lengths[best]]
