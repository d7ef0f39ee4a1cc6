"""Decides which steps run as CUDA graphs, and keeps a graph for each size of step."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from cudarun.cuda.launchers.work_lists import find_runs
from cudarun.cuda.model import Model
from cudarun.cuda.tables import Capacity, Planner, StepSize, Tables
from cudarun.errors import DeviceError
from cudarun.protocol import Step

# Python launches a layer this small more slowly than the GPU runs it, so its prefill uses graphs too.
# Larger layers hide their launches, except in a step of few rows. Those get graphs only if no row decodes,
# as mixed steps come in so many sizes that capturing them would hold up the streams.
_SMALL_LAYER_BYTES = 100 << 20
_FEW_ROWS = 512
_MOST_GRAPHS = 128  # each takes GPU memory; beyond this, steps with prefill get no new ones
# Another thread that synchronises the whole GPU spoils a capture, so the next step tries again. After this
# many failures in a row the cause is likely to last, and captures are tried only now and then.
_FAILURES_BEFORE_PAUSE = 8
_STEPS_PER_RETRY = 1024


def _bucket(count: int) -> int:
    """The next of 0, 1, 2, 3, 4, 6, 8, 12, 16, 24..."""
    power = 1 << max(count - 1, 0).bit_length()
    return count if count <= 2 else power * 3 // 4 if count <= power * 3 // 4 else power


def _is_short_prefill(step: Step) -> bool:
    slots = step.row_slots
    return len(slots) <= _FEW_ROWS and not step.decode_rows and bool(find_runs(slots)[1].min() > 1)


class Graphs:
    def __init__(self, largest: StepSize, layer_bytes: float) -> None:
        self.enabled = True
        self.captured: dict[Capacity, Callable[[], None]] = {}
        self._largest = largest
        self._misses = 0  # steps that have lacked their graph since the last capture
        self._warned = False
        self._covers_prefill = layer_bytes < _SMALL_LAYER_BYTES

    def capacity(self, step: Step, plans: Mapping[Planner, Any]) -> Capacity | None:
        """The step's sizes, rounded up so that few graphs serve all steps. None if it gets no graph."""
        slots, outputs = step.row_slots, len(step.output_rows)
        if only_decodes := step.decode_rows == len(slots):
            outputs = len(slots)  # some rows may have none, but need no graph of their own
        else:
            only_decodes = outputs == len(slots) and bool((slots[1:] != slots[:-1]).all())
        if not self.enabled or not (only_decodes or self._covers_prefill or _is_short_prefill(step)):
            return None
        size = StepSize(
            min(_bucket(len(slots)), self._largest.rows), min(_bucket(outputs), self._largest.outputs)
        )
        capacity = Capacity.of(step, plans, size)
        has_room = capacity in self.captured or len(self.captured) < _MOST_GRAPHS
        return capacity if only_decodes or has_room else None

    def run(self, model: Model, tables: Tables, capacity: Capacity) -> None:
        """Replays the forward pass, which is captured the first time."""
        if capacity not in self.captured:
            self._capture(model, tables, capacity)
        if graph := self.captured.get(capacity):
            graph()
        else:
            model.forward(tables)

    def _capture(self, model: Model, tables: Tables, capacity: Capacity) -> None:
        self._misses += 1
        if self._misses > _FAILURES_BEFORE_PAUSE and self._misses % _STEPS_PER_RETRY:
            return
        with model.kernels.recording() as launches:
            model.forward(tables)
        try:
            self.captured[capacity] = model.kernels.graph(launches)
            self._misses = 0
        except DeviceError as error:
            if self._misses == _FAILURES_BEFORE_PAUSE and not self._warned:
                self._warned = True
                warnings.warn(
                    f"CUDA graphs cannot be captured, so decoding is slower ({error}); update the NVIDIA "
                    "driver, unless another thread of this process keeps synchronising the GPU",
                    stacklevel=1,
                )
