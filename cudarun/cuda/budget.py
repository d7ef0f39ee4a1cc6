"""How a GPU's memory is shared among weights, working buffers and the KV cache."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from cudarun.cuda.cache import SPARE_BYTES
from cudarun.cuda.driver.device import Allocate, Buffer, Device
from cudarun.cuda.driver.launch import Kernels, ceil_div, round_up
from cudarun.cuda.model import Model
from cudarun.cuda.tables import StepSize
from cudarun.errors import DeviceError
from cudarun.model.config import ModelConfig
from cudarun.protocol import PAGE_TOKENS, RunnerOptions, Window

_ALIGNMENT = 256
# Experts fill their tiles better with more rows. So a step has the first of these sizes whose working buffers
# take at most that share of what the weights leave.
_STEP_ROWS = {16384: 1 / 16, 8192: 1 / 16, 4096: 1 / 3, 2048: 1 / 3, 1024: 1}
# Scoring a prompt takes an output for each row. So that it is quick even with a small max_batch, a step has
# room for at least this many outputs, and for one in this many of its rows.
_FEWEST_OUTPUTS = 256
_ROWS_PER_OUTPUT = 32

BuildModel = Callable[[Allocate, Allocate], Model]  # from the allocators of weights and of working buffers


class Arena:
    """Hands out the regions of one allocation. Without one, it only adds up their sizes."""

    def __init__(self, buffer: Buffer | None = None) -> None:
        self._buffer = buffer or Buffer(0, 1 << 62)
        self.used = 0

    def __call__(self, nbytes: int) -> Buffer:
        region = self._buffer.region(self.used, nbytes)
        self.used += round_up(nbytes, _ALIGNMENT)
        return region


def _usable_bytes(device: Device, options: RunnerOptions) -> int:
    free, total = device.memory()
    return min(free - SPARE_BYTES, int(options.gpu_memory_fraction * total))


@dataclass(frozen=True)
class Budget:
    """What a model needs, in bytes."""

    weights: int
    work: int
    on_demand: int  # allocated when a step first needs it, and kept free until then
    page: int
    context_page: int  # what the planners' buffers may grow by, for each page of the longest context
    state_pages: int  # of each sequence
    window: Window | None

    @classmethod
    def measure(cls, build: BuildModel) -> "Budget":
        """Builds the model without memory, and notes what its blocks ask for."""
        weights, work = Arena(), Arena()
        model = build(weights, work)
        planned = sum(planner.starting_bytes for planner in model.planners)
        return cls(
            weights=weights.used,
            work=work.used,
            on_demand=model.sampler.most_adjustment_bytes + planned,
            page=model.pages.page_bytes,
            context_page=sum(planner.bytes_per_page for planner in model.planners),
            state_pages=model.pages.states.pages_per_state if model.pages.states else 0,
            window=model.pages.stripes.window if model.pages.stripes else None,
        )

    def count_pages(self, device: Device, options: RunnerOptions) -> int:
        """How many pages the cache may grow to. Raises DeviceError if the shortest sequence does not fit."""
        usable, (free, _) = _usable_bytes(device, options), device.memory()
        besides = self.state_pages + (self.window.pages_to_grow - 1 if self.window else 0)  # its first page
        fixed = self.weights + self.work + self.on_demand + besides * self.page
        per_page = self.page + self.context_page
        if fixed + per_page > usable:
            raise DeviceError(
                f"the model needs {(fixed + per_page) / 1e9:.1f} GB "
                f"({self.weights / 1e9:.1f} GB of weights); {device.name} has "
                f"{free / 1e9:.1f} GB free, of which {max(usable, 0) / 1e9:.1f} GB is usable with "
                f"gpu_memory_fraction={options.gpu_memory_fraction}"
            )
        context_pages = min(ceil_div(options.max_context, PAGE_TOKENS), (usable - fixed) // per_page)
        return besides + (usable - fixed - context_pages * self.context_page) // self.page

    def build(self, device: Device, build: BuildModel) -> Model:
        return build(Arena(device.allocate(self.weights)), Arena(device.allocate(self.work)))


def fit_to_memory(
    config: ModelConfig, options: RunnerOptions, kernels: Kernels, max_rows: int | None
) -> tuple[RunnerOptions, StepSize, Budget]:
    """The largest step, and the options with no more slots than there can be recurrent states."""

    def measure(options: RunnerOptions, rows: int) -> tuple[StepSize, Budget]:
        rows = max(rows, options.max_batch)
        largest = StepSize(
            rows, outputs=min(max(options.max_batch, _FEWEST_OUTPUTS, rows // _ROWS_PER_OUTPUT), rows)
        )
        return largest, Budget.measure(partial(Model, config, options, kernels, largest))

    usable = _usable_bytes(kernels.device, options)
    for rows, share in _STEP_ROWS.items() if max_rows is None else [(max_rows, 1)]:
        largest, budget = measure(options, rows)
        if budget.work <= (usable - budget.weights) * share:
            break
    if budget.state_pages:
        sequences = (usable - budget.weights - budget.work) // ((budget.state_pages + 1) * budget.page)
        if sequences < options.max_batch:
            options = replace(options, max_batch=max(sequences, 1))
            largest, budget = measure(options, rows)
    return options, largest, budget
