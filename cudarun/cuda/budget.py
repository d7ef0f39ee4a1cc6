"""How a GPU's memory is shared among weights, working buffers and the KV cache."""

from collections.abc import Callable
from dataclasses import dataclass

from cudarun.cuda.cache import SPARE_BYTES
from cudarun.cuda.driver.device import Allocate, Buffer, Device
from cudarun.cuda.driver.launch import ceil_div, round_up
from cudarun.cuda.model import Model
from cudarun.errors import DeviceError
from cudarun.protocol import PAGE_TOKENS, RunnerOptions

_ALIGNMENT = 256
_WORK_SHARE = 1 / 16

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
    context_page: int  # besides, for each page of the longest context, when a whole batch shares it
    state_pages: int  # of each sequence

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
        )

    def is_roomy(self, device: Device, options: RunnerOptions) -> bool:
        """Whether the working buffers take only a small share of what the weights leave."""
        return self.work <= (_usable_bytes(device, options) - self.weights) * _WORK_SHARE

    def count_pages(self, device: Device, options: RunnerOptions) -> int:
        """How many pages the cache may grow to. Raises DeviceError if the shortest sequence does not fit."""
        usable, (free, _) = _usable_bytes(device, options), device.memory()
        fixed = self.weights + self.work + self.on_demand + self.state_pages * self.page
        per_page = self.page + self.context_page
        if fixed + per_page > usable:
            raise DeviceError(
                f"the model needs {(fixed + per_page) / 1e9:.1f} GB "
                f"({self.weights / 1e9:.1f} GB of weights); {device.name} has "
                f"{free / 1e9:.1f} GB free, of which {max(usable, 0) / 1e9:.1f} GB is usable with "
                f"gpu_memory_fraction={options.gpu_memory_fraction}"
            )
        context_pages = min(ceil_div(options.max_context, PAGE_TOKENS), (usable - fixed) // per_page)
        return self.state_pages + (usable - fixed - context_pages * self.context_page) // self.page

    def build(self, device: Device, build: BuildModel) -> Model:
        return build(Arena(device.allocate(self.weights)), Arena(device.allocate(self.work)))
