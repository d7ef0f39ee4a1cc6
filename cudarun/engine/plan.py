"""The plan of one step: its rows, and the sequence that each of its outputs belongs to."""

from dataclasses import dataclass

import numpy as np

from cudarun.engine.experts import ExpertLog
from cudarun.engine.masks import Constraint
from cudarun.engine.request import Sequence, Stripes
from cudarun.protocol import LAST_SAMPLE, SAMPLE, Experts, Ints, SlotStart, Step
from cudarun.text.grammar import GrammarError

_ATTENTION_DOUBLES_AT = 8192  # at about this position, a row's attention takes as long as all its other work


def row_work(position: float) -> float:
    """Roughly what a prefill row costs, against one at the start of a prompt."""
    return 1 + position / _ATTENTION_DOUBLES_AT


@dataclass(frozen=True)
class Scored:
    """A run of outputs that score consecutive prompt positions."""

    sequence: Sequence
    outputs: slice


@dataclass(frozen=True)
class Draft:
    """Guesses at a sequence's next tokens. Output `first_output + i` samples in the place of token i."""

    sequence: Sequence
    tokens: list[int]
    first_output: int

    def count_accepted(self, samples: list[int]) -> int:
        pairs = zip(self.tokens, samples[self.first_output :], strict=False)
        return next(
            (index for index, (token, sample) in enumerate(pairs) if token != sample), len(self.tokens)
        )


class StepPlan:
    """The scheduler adds decode rows, then chunks of prompts. The engine keeps it until the results come."""

    def __init__(self, page_copies: list[tuple[int, int]]) -> None:
        self.rows = 0
        self.decode_rows = 0
        self.prefill_work = 0.0  # the sum of row_work
        self.owners: list[Sequence | None] = []  # of each output; None where it scores a prompt
        self.scored: list[Scored] = []
        self.drafts: list[Draft] = []
        self.masked: dict[int, Sequence] = {}  # by output
        self.mask_errors: dict[int, GrammarError] = {}  # likewise; they count only if the output does
        self.has_decode_runs = False  # of drafts, or of replayed rows
        self._logged_chunks: list[tuple[Experts, slice]] = []  # parts of prompts' logs, and their rows
        self._logged_outputs: list[int] = []
        self._starts: list[SlotStart] = []
        self._page_copies = page_copies
        self._page_table: list[tuple[int, int, int]] = []
        self._states: list[tuple[int, list[int]]] = []
        self._stripes: list[tuple[int, int, list[int]]] = []
        self._row_runs: list[tuple[Ints, Ints, Ints]] = []  # slots, positions, tokens
        self._output_rows: list[int] = []
        self._output_slots: list[int] = []
        self._output_targets: list[int] = []

    def start(self, sequence: Sequence) -> None:
        request, slot = sequence.request, sequence.slot
        generated = np.array(sequence.token_ids, np.int32)
        self._starts.append(SlotStart(slot, request.sampling, sequence.seed, request.prompt, generated))
        self._page_table += [(slot, index, page) for index, page in enumerate(sequence.pages)]
        self._stripes += [(slot, index, pages) for index, pages in sequence.stripes.items()]
        if sequence.state:
            self._states.append((slot, sequence.state))

    def copy_pages(self, sources: list[int], destinations: list[int]) -> None:
        """The step makes its copies before it runs its rows."""
        self._page_copies += zip(sources, destinations, strict=True)

    def add_page(self, sequence: Sequence, page: int) -> None:
        self._page_table.append((sequence.slot, len(sequence.pages), page))
        sequence.pages.append(page)

    def add_stripes(self, sequence: Sequence, stripes: Stripes) -> None:
        self._stripes += [(sequence.slot, index, pages) for index, pages in stripes.items()]
        sequence.stripes |= stripes

    def decode(self, sequences: list[Sequence]) -> None:
        """Gives each sequence a row for its last sampled token, and an output that samples the next."""
        slots = [sequence.slot for sequence in sequences]
        positions = np.array([sequence.position for sequence in sequences], np.int32)
        self._row_runs.append((np.array(slots, np.int32), positions, np.full_like(positions, LAST_SAMPLE)))
        self._output_rows += range(self.rows, self.rows + len(slots))
        self._output_slots += slots
        self._output_targets += [SAMPLE] * len(slots)
        self.owners += sequences
        self.rows += len(slots)
        self.decode_rows += len(slots)
        for sequence in sequences:
            sequence.position += 1
            sequence.samples_left -= 1

    def decode_run(self, sequence: Sequence, replayed: int, draft: Ints | None) -> None:
        """As `decode`, with more rows: before its own, to bring its state up to date, or a draft's after it.

        The sequence moves on by its own row alone. Only the results can tell how much of a draft counts.
        """
        drafted = [] if draft is None else draft.tolist()
        earlier = sequence.token_ids[-1 - replayed : -1] if replayed else []
        tokens = np.array([*earlier, LAST_SAMPLE, *drafted], np.int32)
        positions = np.arange(len(tokens), dtype=np.int32) + (sequence.position - replayed)
        self._row_runs.append((np.full_like(tokens, sequence.slot), positions, tokens))
        if replayed:
            self._states.append((sequence.slot, sequence.state))
        if drafted:
            self.drafts.append(Draft(sequence, drafted, len(self.owners)))
        outputs = 1 + len(drafted)
        self._output_rows += range(self.rows + replayed, self.rows + len(tokens))
        self._output_slots += [sequence.slot] * outputs
        self._output_targets += [SAMPLE] * outputs
        self.owners += [sequence] * outputs
        self.rows += len(tokens)
        self.decode_rows += len(tokens)
        self.has_decode_runs = True
        sequence.position += 1
        sequence.samples_left -= 1

    def prefill(self, sequence: Sequence, tokens: Ints) -> None:
        if log := sequence.request.experts:
            self._log_chunk(log, sequence.position, sequence.position + len(tokens))
        positions = np.arange(sequence.position, sequence.position + len(tokens), dtype=np.int32)
        self._row_runs.append((np.full_like(positions, sequence.slot), positions, tokens))
        self.rows += len(tokens)
        self.prefill_work += len(tokens) * row_work(sequence.position + len(tokens) / 2)
        sequence.position += len(tokens)

    def _log_chunk(self, log: ExpertLog, start: int, end: int) -> None:
        """Notes the rows of the next chunk that the log still lacks."""
        if count := len(places := log.prompt[log.submitted : end]):
            first_row = self.rows + log.submitted - start
            self._logged_chunks.append((places, slice(first_row, first_row + count)))
            log.submitted += count

    def score(self, sequence: Sequence) -> None:
        """Scores the rows of the last chunk that have a target and were not scored before."""
        request = sequence.request
        targets = request.targets[request.targets_submitted : sequence.position].tolist()
        if not targets:
            return
        first_row = self.rows - (sequence.position - request.targets_submitted)
        self.scored.append(Scored(sequence, slice(len(self.owners), len(self.owners) + len(targets))))
        self._output_rows += range(first_row, first_row + len(targets))
        self._output_slots += [sequence.slot] * len(targets)
        self._output_targets += targets
        self.owners += [None] * len(targets)
        request.targets_submitted += len(targets)

    def sample(self, sequence: Sequence) -> None:
        """Draws the sequence's next token from the last row so far."""
        self._output_rows.append(self.rows - 1)
        self._output_slots.append(sequence.slot)
        self._output_targets.append(SAMPLE)
        self.owners.append(sequence)
        sequence.samples_left -= 1

    def mask_constrained(self) -> None:
        """Marks the outputs that must wait for a mask, once the plan is complete."""
        for output, owner in enumerate(self.owners):
            if owner and owner.constraint and owner.constraint.applies:
                self.masked[output] = owner

    def mark_logged(self) -> None:
        """Marks the outputs whose experts are wanted, once the plan is complete."""
        self._logged_outputs = [i for i, owner in enumerate(self.owners) if owner and owner.request.experts]

    def log_experts(self, experts: Experts) -> None:
        """Hands out the step's experts, once wrong drafts have lost their owners."""
        for places, rows in self._logged_chunks:
            places[:] = experts[rows]
        for output in self._logged_outputs:
            if (owner := self.owners[output]) and (log := owner.request.experts):
                log.add(owner.index, experts[self._output_rows[output]])

    def constraints(self) -> dict[int, Constraint | None]:
        """Of each masked output, once the earlier steps' tokens are back. None needs no mask after all."""
        constraints = {output: sequence.constraint for output, sequence in self.masked.items()}
        for draft in self.drafts:
            if constraint := constraints.get(draft.first_output):
                constraints.update(enumerate(constraint.ahead(draft.tokens), draft.first_output + 1))
        return constraints

    def step(self) -> Step:
        slots, positions, tokens = (np.concatenate(runs) for runs in zip(*self._row_runs, strict=True))
        return Step(
            starts=self._starts,
            page_copies=self._page_copies,
            page_table=self._page_table,
            row_slots=slots,
            row_positions=positions,
            row_tokens=tokens,
            output_rows=np.array(self._output_rows, np.int32),
            output_slots=np.array(self._output_slots, np.int32),
            output_targets=np.array(self._output_targets, np.int32),
            keep_logits=any(run.sequence.request.logits is not None for run in self.scored),
            masked_outputs=list(self.masked),
            states=self._states,
            stripes=self._stripes,
            decode_rows=self.decode_rows if self.has_decode_runs else 0,
            keep_experts=bool(self._logged_chunks or self._logged_outputs),
        )
