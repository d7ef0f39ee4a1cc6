"""The Runner on the CPU. A step runs when it is submitted."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from cudarun.cpu.cache import Cache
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

    def sample(self, logits: Floats, position: int, mask: Ints | None) -> int:
        start = self.start
        return sample(logits, start.sampling, start.seed, position, start.prompt, self.generated, mask)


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
        self._cache = Cache(self._model.page_floats, self.window, has_states=self.state_pages > 0)
        self._slots: dict[int, _Slot] = {}
        self._results: deque[StepResult] = deque()
        # A step that waits for masks, with its choices of experts and its residual stream.
        self._unsampled: tuple[Step, Experts | None, Floats] | None = None

    def grow(self, pages: int) -> int:
        return self._cache.grow(pages)

    def free_pages(self) -> None:
        self._cache.free_pages()

    def weight_writer(self) -> HostWriter:
        return HostWriter(self._model.tensors, self._options)

    def submit(self, step: Step) -> None:
        for start in step.starts:
            self._slots[start.slot] = _Slot(start, start.generated.tolist())
        self._cache.update_tables(step)
        tokens = step.row_tokens.copy()
        for row in np.flatnonzero(tokens == LAST_SAMPLE):
            tokens[row] = self._slots[step.row_slots[row]].generated[-1]
        rows = self._cache.read(step)
        with np.errstate(all="ignore"):  # non-finite logits are reported in the result
            residual = self._model.forward(tokens, rows, self.observer)
        self._cache.write_back(step, rows)
        if step.masked_outputs:
            self._unsampled = step, rows.experts, residual
        else:
            self._results.append(self._outputs(step, rows.experts, residual, {}))

    def sample(self, masks: Ints) -> None:
        assert self._unsampled is not None
        (step, experts, residual), self._unsampled = self._unsampled, None
        by_output = dict(zip(step.masked_outputs, masks, strict=True))
        self._results.append(self._outputs(step, experts, residual, by_output))

    def collect(self) -> StepResult:
        return self._results.popleft()

    def reset(self) -> None:
        self._results.clear()
        self._unsampled = None

    def close(self) -> None:
        self.reset()
        self.free_pages()
        vars(self).pop("_model", None)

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
            sampling, finite = slot.start.sampling, np.isfinite(logits).all()
            if step.output_targets[output] == SAMPLE:
                if finite:
                    allowed = logits[: self._options.sampled_vocab]
                    position = int(step.row_positions[rows[row]])
                    result.tokens[output] = slot.sample(allowed, position, masks.get(output))
                slot.generated.append(int(result.tokens[output]))
                sampled[index] = row, slot.generated[-1]
            if finite:
                logprobs = log_softmax(logits)
                result.logprobs[output] = logprobs[result.tokens[output]]
                if count_rivals(sampling):
                    rivals = rival_ids(logits, sampling)
                    result.top_logprobs[output] = {token: float(logprobs[token]) for token in rivals}
        return result
