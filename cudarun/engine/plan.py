"""Gathers what the scheduler decides into one `Step`, and moves the sequences on as if it had run."""

import numpy as np

from cudarun.engine.experts import ExpertLog
from cudarun.engine.outputs import Draft, Outputs
from cudarun.engine.request import Sequence, Stripes
from cudarun.protocol import LAST_SAMPLE, Ints, SlotStart, Step


class StepPlan:
    """The scheduler adds decode rows, then chunks of prompts."""

    def __init__(self, page_copies: list[tuple[int, int]]) -> None:
        self.rows = 0
        self.decode_rows = 0
        self.prefill_work = 0.0  # the scheduler's estimate, in rows at the start of a prompt
        self.is_interactive = False  # an interactive request has a decode row in it
        self.has_decode_runs = False  # of drafts, or of replayed rows
        self.outputs = Outputs()
        self._starts: list[SlotStart] = []
        self._page_copies = page_copies
        self._page_table: list[tuple[int, int, int]] = []
        self._states: list[tuple[int, list[int]]] = []
        self._stripes: list[tuple[int, int, list[int]]] = []
        self._row_runs: list[tuple[Ints, Ints, Ints]] = []  # slots, positions, tokens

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
        tokens = np.full(len(slots), LAST_SAMPLE, np.int32)
        self._row_runs.append((np.array(slots, np.int32), positions, tokens))
        self.outputs.add_samples(sequences, slots, range(self.rows, self.rows + len(slots)))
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
            self.outputs.drafts.append(Draft(sequence, drafted, first_output=len(self.outputs.owners)))
        sampled_rows, count = range(self.rows + replayed, self.rows + len(tokens)), 1 + len(drafted)
        self.outputs.add_samples([sequence] * count, [sequence.slot] * count, sampled_rows)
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
        sequence.position += len(tokens)

    def _log_chunk(self, log: ExpertLog, start: int, end: int) -> None:
        """Notes the rows of the next chunk that the log still lacks."""
        lacking = log.prompt[log.submitted : end]
        if count := len(lacking):
            first_row = self.rows + log.submitted - start
            self.outputs.logged_chunks.append((lacking, slice(first_row, first_row + count)))
            log.submitted += count

    def score(self, sequence: Sequence) -> None:
        """Scores the rows of the last chunk that have a target and were not scored before."""
        request = sequence.request
        targets = request.targets[request.targets_submitted : sequence.position].tolist()
        if not targets:
            return
        first_row = self.rows - (sequence.position - request.targets_submitted)
        self.outputs.add_scores(sequence, first_row, targets)
        request.targets_submitted += len(targets)

    def sample(self, sequence: Sequence) -> None:
        """Draws the sequence's next token from the last row so far."""
        self.outputs.add_samples([sequence], [sequence.slot], [self.rows - 1])
        sequence.samples_left -= 1

    def step(self) -> Step:
        slots, positions, tokens = (np.concatenate(runs) for runs in zip(*self._row_runs, strict=True))
        outputs = self.outputs
        return Step(
            starts=self._starts,
            page_copies=self._page_copies,
            page_table=self._page_table,
            row_slots=slots,
            row_positions=positions,
            row_tokens=tokens,
            output_rows=np.array(outputs.rows, np.int32),
            output_slots=np.array(outputs.slots, np.int32),
            output_targets=np.array(outputs.targets, np.int32),
            keep_logits=any(run.sequence.request.logits is not None for run in outputs.scored),
            masked_outputs=list(outputs.masked),
            states=self._states,
            stripes=self._stripes,
            decode_rows=self.decode_rows if self.has_decode_runs else 0,
            keep_experts=bool(outputs.logged_chunks or outputs.logged),
        )
