"""Decides which sequences get drafts in a step, and how long.

A draft is a run of guessed tokens, each of which gets a row after the sequence's own. Every row samples as
usual, and its sample counts if all the tokens before it were guessed right. So the output is the plain
output, and only comes sooner. The host has to see such a step's results before it plans the next.

A draft never leaves the page of its sequence's row. It thus needs no page, and passes no place where the
scheduler has something to do.
"""

import itertools
import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from cudarun.engine.drafters import TOKEN_BYTES, Drafter, FromGrammar, FromHistory, FromPrediction, Guess
from cudarun.engine.request import Sequence
from cudarun.protocol import PAGE_TOKENS, Ints, Runner, max_decode_rows

MAX_DRAFT_TOKENS = 31

# Looking for a guess takes the host's time. So a step looks at the sequences that had drafts in the last one,
# and at others in turn: one for each so much of its own duration.
_SECONDS_PER_LOOK = 1.25e-3
_STEPS_PER_SURVEY = 16  # so often, one good guess makes it look at them all
# The device waits for the host's work on a step with drafts. These are estimates.
_HOST_SECONDS_PER_DRAFT = 50e-6
_HOST_SECONDS_PER_TOKEN = 4e-6
_ROWS_PER_OFFER = 4  # if rows are scarce, a few long drafts cost the host less than many short ones

_DOUBT = 4  # a guess with this much evidence is as likely to be wrong as right
_LEAST_CHANCE = 0.5  # of a token, for a guess to be considered
_HISTORY_PER_EVIDENCE = 4  # earlier successes add at most this many times a guess's own evidence
_KEPT_ACCEPTED = 0.75  # the share of accepted tokens that still counts after a rejection
_KEPT_REJECTIONS = 0.8  # the share of rejections that still counts after any draft
# Each gives one way to draft: every token that has at least this chance of being accepted.
_CUTS = np.array([0.9, 0.75, 0.6, 0.45, 0.3, 0.15, 0.05])[:, None]
_LEAST_GAIN = 1.05


class _Offer(NamedTuple):
    """The longest draft that a sequence can have."""

    sequence: Sequence
    tokens: Ints  # may be none, at the end of a page
    chance: float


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
        self._promising: list[Sequence] = []  # those to look at first in the next step

    def propose(self, sequences: list[Sequence], rows: int) -> dict[Sequence, Ints]:
        """The drafts for a step that decodes these sequences, and has so many rows without any."""
        if rows >= self._max_rows:
            return {}
        looked_at = dict.fromkeys([*self._promising, *self._in_turn(sequences)])
        offers, lengths = self._consider(looked_at, sequences, rows)
        # Drafts that do not pay for the pause alone may do so together.
        is_survey = sequences[0].position % _STEPS_PER_SURVEY == 0 and len(looked_at) < len(sequences)
        if is_survey and not any(lengths) and any(offer.chance >= _CUTS[0, 0] for offer in offers):
            offers, lengths = self._consider(sequences, sequences, rows)
        chosen = list(zip(offers, lengths, strict=True))
        self._promising = [offer.sequence for offer, length in chosen if length or not len(offer.tokens)]
        return {offer.sequence: offer.tokens[:length] for offer, length in chosen if length}

    def record(self, sequence: Sequence, accepted: int, was_rejected: bool) -> None:
        self._drafting[sequence].record(accepted, was_rejected)

    def forget(self, sequence: Sequence) -> None:
        if self._drafting.pop(sequence, None) and sequence in self._promising:
            self._promising.remove(sequence)

    def _consider(
        self, looked_at: Iterable[Sequence], sequences: list[Sequence], rows: int
    ) -> tuple[list[_Offer], list[int]]:
        """The offers of those that it looks at, and how many tokens of each are worth drafting."""
        most = max((self._max_rows - rows) // _ROWS_PER_OFFER, 1)
        offers = list(itertools.islice(filter(None, map(self._look, looked_at)), most))
        return offers, self._choose_lengths(sequences, rows, offers) if offers else []

    def _in_turn(self, sequences: list[Sequence]) -> list[Sequence]:
        """The oldest sequence's position serves as the clock, so that earlier calls change nothing."""
        count, clock = len(sequences), sequences[0].position
        per_step = self._runner.costs.seconds(count, 0) / _SECONDS_PER_LOOK
        if per_step >= count:
            return sequences
        return [sequences[turn % count] for turn in range(int(clock * per_step), int((clock + 1) * per_step))]

    def _look(self, sequence: Sequence) -> _Offer | None:
        if sequence not in self._drafting:
            self._drafting[sequence] = _Drafting(sequence)
        drafting = self._drafting[sequence]
        guess = drafting.guess()
        if guess is None or (chance := drafting.chance(guess)) < _LEAST_CHANCE:
            return None
        left_in_page = PAGE_TOKENS - 1 - sequence.position % PAGE_TOKENS
        most = min(MAX_DRAFT_TOKENS, left_in_page, sequence.samples_left - 1)
        # A sample that is still in flight stands in the place of the guess's first token.
        return _Offer(sequence, guess.tokens[sequence.sample_in_flight :][:most], chance)

    def _choose_lengths(self, sequences: list[Sequence], rows: int, offers: list[_Offer]) -> list[int]:
        """Of the ways to draft, and none, the one that promises the most tokens a second."""
        costs, positions = self._runner.costs, sum(sequence.position for sequence in sequences)
        chances, limits, own_positions, in_flight = np.array(
            [(chance, len(tokens), own.position, own.sample_in_flight) for own, tokens, chance in offers]
        ).T

        # [ways, offers]. A draft's token n is accepted with a chance of chance ** n.
        lengths = np.minimum(np.log(_CUTS) // np.log(chances), limits)
        room = self._max_rows - rows
        lengths = lengths * room // np.maximum(lengths.sum(1, keepdims=True), room)  # scaled down to fit

        # The expected tokens are a geometric series, which a sample in flight has to agree with too.
        rejected = 1 - chances**lengths
        accepted = chances**in_flight * chances * rejected / (1 - chances)
        tokens = len(sequences) + accepted.sum(1)

        # After a rejection, a recurrent model computes the accepted rows again.
        more_rows = lengths + rejected * (1 + accepted) if self._runner.state_pages else lengths
        seconds = costs.seconds(rows + more_rows.sum(1), positions + more_rows @ own_positions)
        seconds += costs.for_drafts + _HOST_SECONDS_PER_TOKEN * tokens
        seconds += _HOST_SECONDS_PER_DRAFT * np.count_nonzero(lengths, axis=1)

        best, plain_rate = np.argmax(tokens / seconds), len(sequences) / costs.seconds(rows, positions)
        if tokens[best] / seconds[best] < _LEAST_GAIN * plain_rate:
            return [0] * len(offers)
        return [int(length) for length in lengths[best]]
