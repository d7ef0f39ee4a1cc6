"""The Runner on the CPU. A step runs when it is submitted."""

import functools
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from cudarun.cpu.blocks.base import Pass, Run, Span
from cudarun.cpu.model import Model
from cudarun.cpu.sampler import log_softmax, rival_ids, sample
from cudarun.cpu.weight_writer import HostWriter
from cudarun.errors import DeviceError
from cudarun.host_memory import free_host_bytes
from cudarun.model.config import Weights
from cudarun.protocol import (
    LAST_SAMPLE,
    PAGE_TOKENS,
    SAMPLE,
    Experts,
    Floats,
    Ints,
    Observer,
    RunnerOptions,
    SlotStart,
    Step,
    StepResult,
)
from cudarun.sampling import count_rivals
from cudarun.step_costs import Speeds, StepCosts

FLOAT_BYTES = 4
CACHE_SHARE = 0.5  # of the memory that the weights leave free
# Fitted to SmolLM2-135M on one core. Two rows take 2.5 times as long as one: BLAS leaves its vector routine.
_SPEEDS = Speeds(bytes_per_second=5e9, operations_per_second=4e10, layer_seconds=3e-4, draft_share=1.5)


@dataclass
class _Slot:
    start: SlotStart
    generated: list[int]


def _runs(step: Step) -> list[slice]:
    """The rows of each slot."""
    edges = np.flatnonzero(np.diff(step.row_slots)) + 1
    return [slice(*ends) for ends in pairwise([0, *edges.tolist(), len(step.row_slots)])]


class CpuRunner:
    """Keeps weights, activations and the KV cache in float32, whatever formats they are rounded to."""

    def __init__(self, weights: Weights, options: RunnerOptions) -> None:
        config = weights.config
        self.weight_bytes = config.count_parameters() * FLOAT_BYTES
        self.max_batch = options.max_batch
        self.max_rows = max(options.max_batch, 512)
        self.max_outputs = max(options.max_batch, 256)
        self.observer: Observer | None = None

        # Rounding the largest matrix, or holding a step's logits, takes room beside the weights.
        working_bytes = config.vocab_size * max(config.hidden_size, self.max_outputs) * 3 * FLOAT_BYTES
        needed, free = self.weight_bytes + working_bytes, free_host_bytes()
        if needed > free:
            raise DeviceError(
                f"on the CPU this model needs {needed / 1e9:,.1f} GB of memory and {free / 1e9:,.1f} GB "
                "is free; use a GPU or a smaller model"
            )
        self._model = Model(weights, options)
        self.page_bytes = self._model.page_floats * FLOAT_BYTES
        self.state_pages = -(-self._model.state_floats // self._model.page_floats)
        self.window = self._model.window
        fewest_pages = self.state_pages + (self.window.pages_to_grow if self.window else 1)
        self.max_pages = fewest_pages + int((free - needed) * CACHE_SHARE) // self.page_bytes
        costs = StepCosts.estimate(config, self.weight_bytes, self.page_bytes / PAGE_TOKENS, _SPEEDS)
        self.costs = self.window.apply_to(costs) if self.window else costs

        self._options = options
        self._pages: list[Floats] = []
        self._page_tables: defaultdict[int, dict[int, int]] = defaultdict(dict)
        self._stripes: defaultdict[int, dict[int, Sequence[int]]] = defaultdict(dict)
        self._states: dict[int, Sequence[int]] = {}
        self._slots: dict[int, _Slot] = {}
        self._results: deque[StepResult] = deque()
        self._unsampled: tuple[Step, Pass, Floats] | None = (
            None  # a step that waits for masks, with its residual
        )

    def grow(self, pages: int) -> int:
        with suppress(MemoryError):
            while len(self._pages) < pages:
                self._pages.append(np.zeros(self._model.page_floats, np.float32))
        return len(self._pages)

    def free_pages(self) -> None:
        self._pages.clear()

    def weight_writer(self) -> HostWriter:
        return HostWriter(self._model.tensors, self._options)

    def submit(self, step: Step) -> None:
        for start in step.starts:
            self._slots[start.slot] = _Slot(start, start.generated.tolist())
        for source, destination in step.page_copies:
            self._pages[destination][:] = self._pages[source]
        for slot, index, page in step.page_table:
            self._page_tables[slot][index] = page
        for slot, index, pages in step.stripes:
            self._stripes[slot][index] = pages
        self._states.update(step.states)
        tokens = step.row_tokens.copy()
        for row in np.flatnonzero(tokens == LAST_SAMPLE):
            tokens[row] = self._slots[step.row_slots[row]].generated[-1]
        stripes = self._read_stripes(step)
        rows = Pass(step.row_positions, self._spans(step, stripes), self._read_states(step))
        with np.errstate(all="ignore"):  # non-finite logits are reported in the result
            residual = self._model.forward(tokens, rows, self.observer)
        for run in rows.runs:
            self._split(run.state, self._states[step.row_slots[run.rows.start]])
        self._write_stripes(step, stripes)
        if step.masked_outputs:
            self._unsampled = step, rows, residual
        else:
            self._results.append(self._outputs(step, rows.experts, residual, {}))

    def sample(self, masks: Ints) -> None:
        assert self._unsampled is not None
        (step, rows, residual), self._unsampled = self._unsampled, None
        self._results.append(
            self._outputs(step, rows.experts, residual, dict(zip(step.masked_outputs, masks, strict=True)))
        )

    def collect(self) -> StepResult:
        return self._results.popleft()

    def reset(self) -> None:
        self._results.clear()
        self._unsampled = None

    def close(self) -> None:
        self.reset()
        self._pages.clear()
        vars(self).pop("_model", None)

    def _spans(self, step: Step, stripes: dict[int, dict[int, Floats]]) -> list[Span]:
        indices = step.row_positions // PAGE_TOKENS
        edges = np.flatnonzero((np.diff(step.row_slots) != 0) | (np.diff(indices) != 0)) + 1
        spans = []
        for first, end in pairwise([0, *edges.tolist(), len(indices)]):
            slot, position, last = step.row_slots[first], int(step.row_positions[first]), indices[first]
            table, seen = self._page_tables[slot], []
            pages = [self._pages[table[index]] for index in range(last + 1)] if table else []
            if self.window:
                seen = [stripes[slot][index] for index in range(self.window.first_page(position), last + 1)]
            spans.append(Span(slice(first, end), position, pages, seen))
        return spans

    def _read_stripes(self, step: Step) -> dict[int, dict[int, Floats]]:
        """Those that the rows see, by slot and index. Slots that share a stripe share the array."""
        if not self.window:
            return {}
        join, stripes = functools.cache(self._join), {}
        for rows in _runs(step):
            slot, positions = int(step.row_slots[rows.start]), step.row_positions[rows].tolist()
            seen = range(self.window.first_page(positions[0]), positions[-1] // PAGE_TOKENS + 1)
            stripes[slot] = {index: join(tuple(self._stripes[slot][index])) for index in seen}
        return stripes

    def _write_stripes(self, step: Step, stripes: dict[int, dict[int, Floats]]) -> None:
        if stripes:
            indices = step.row_positions // PAGE_TOKENS
            for slot, index in set(zip(step.row_slots.tolist(), indices.tolist(), strict=True)):
                self._split(stripes[slot][index], self._stripes[slot][index])

    def _read_states(self, step: Step) -> list[Run]:
        if not self.state_pages:
            return []
        runs = []
        for rows in _runs(step):
            state = self._join(self._states[step.row_slots[rows.start]])
            if step.row_positions[rows.start] == 0:
                state[:] = 0
            runs.append(Run(rows, state))
        return runs

    def _join(self, pages: Sequence[int]) -> Floats:
        """A state or a stripe in one array, so that the blocks need not know of its pages."""
        return self._pages[pages[0]] if len(pages) == 1 else np.concatenate([self._pages[p] for p in pages])

    def _split(self, joined: Floats, pages: Sequence[int]) -> None:
        for page, values in zip(pages, joined.reshape(len(pages), -1), strict=True):
            self._pages[page][:] = values

    @np.errstate(all="ignore")
    def _outputs(
        self, step: Step, experts: Experts | None, residual: Floats, masks: dict[int, Ints]
    ) -> StepResult:
        rows, row_of_output = np.unique(step.output_rows, return_inverse=True)
        all_logits = self._model.logits(residual[rows])
        result = StepResult(
            tokens=np.maximum(step.output_targets, 0),
            logprobs=np.full(len(row_of_output), np.nan, np.float32),
            logits=all_logits[row_of_output] if step.keep_logits else None,
            experts=experts if step.keep_experts else None,
        )
        # For each slot that has sampled, its last row and what that drew.
        sampled: dict[int, tuple[int, int]] = {}
        for output, row in enumerate(row_of_output):
            index = step.output_slots[output]
            logits, slot = all_logits[row], self._slots[index]
            if index in sampled and sampled[index] != (row - 1, step.row_tokens[rows[row]]):
                continue  # this draft is wrong, or one before it
            start, finite = slot.start, np.isfinite(logits).all()
            if step.output_targets[output] == SAMPLE:
                if finite:
                    allowed, position = (
                        logits[: self._options.sampled_vocab],
                        int(step.row_positions[rows[row]]),
                    )
                    result.tokens[output] = sample(
                        allowed,
                        start.sampling,
                        start.seed,
                        position,
                        start.prompt,
                        slot.generated,
                        masks.get(output),
                    )
                slot.generated.append(int(result.tokens[output]))
                sampled[index] = row, slot.generated[-1]
            if finite:
                logprobs = log_softmax(logits)
                result.logprobs[output] = logprobs[result.tokens[output]]
                if count_rivals(start.sampling):
                    rivals = rival_ids(logits, start.sampling)
                    result.top_logprobs[output] = {token: float(logprobs[token]) for token in rivals}
        return result
