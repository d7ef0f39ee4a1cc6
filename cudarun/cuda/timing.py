"""Times launches, stage by stage, against what the memory can deliver."""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cudarun.cuda.blocks.base import Workload
from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.driver.launch import Kernels, Launch
from cudarun.cuda.launchers.layout import WORD_BYTES
from cudarun.cuda.model import Model
from cudarun.cuda.tables import Tables
from cudarun.protocol import Floats, Ints

_CEILING_THREADS = 256
_CEILING_THREAD_WORDS = 8
_CEILING_BLOCK_BYTES = _CEILING_THREADS * _CEILING_THREAD_WORDS * WORD_BYTES


def time_launches(kernels: Kernels, launches: Sequence[Launch], seconds: float = 0.02) -> float:
    """Seconds for one replay of the launches as a graph: the median of three batches."""
    graph = kernels.graph(launches)

    def batch(replays: int) -> float:
        kernels.device.synchronize()
        start = time.perf_counter()
        for _ in range(replays):
            graph()
        kernels.device.synchronize()
        return (time.perf_counter() - start) / replays

    graph()
    replays = max(int(seconds / 3 / batch(1)), 1)
    return statistics.median(batch(replays) for _ in range(3))


def launch_read(kernels: Kernels, folded: Buffer, data: Buffer) -> None:
    """See read_ceiling.cu."""
    constants = {"kThreads": _CEILING_THREADS, "kThreadWords": _CEILING_THREAD_WORDS}
    grid = (data.nbytes // _CEILING_BLOCK_BYTES, 1)
    kernels.launch("read_ceiling", constants, grid, _CEILING_THREADS, folded, data, overlap=False)


def read_ceiling(kernels: Kernels, nbytes: int = 2 << 30) -> float:
    """Bytes a second for a kernel that only reads."""
    blocks = min(nbytes, kernels.device.memory()[0] // 2) // _CEILING_BLOCK_BYTES
    data = kernels.device.allocate(blocks * _CEILING_BLOCK_BYTES)
    noise = np.random.default_rng(0).integers(0, 256, min(data.nbytes, 8 << 20), np.uint8)
    kernels.device.upload(data, noise)
    for offset in range(len(noise), data.nbytes - len(noise) + 1, len(noise)):
        kernels.device.copy(data.region(offset), data.region(0, len(noise)))
    folded = kernels.device.allocate(4)
    with kernels.recording() as launches:
        launch_read(kernels, folded, data)
    return data.nbytes / time_launches(kernels, launches)


class ExpertCounter:
    """An observer that notes how many experts each sparse layer uses."""

    def __init__(self) -> None:
        self.touched: list[int] = []

    def __call__(self, layer: int, residual: Floats, experts: Ints | None, gates: Floats | None) -> None:
        if experts is not None:
            self.touched.append(len(np.unique(experts)))

    @property
    def mean(self) -> float:
        return statistics.fmean(self.touched or [0])

    @property
    def last(self) -> int:
        """What every layer has in `time_stages`."""
        return self.touched[-1] if self.touched else 0


def stage_bytes(model: Model, experts: float, cached_tokens: float, sequences: int) -> dict[str, float]:
    """What each stage of a decode step must move: weights, `experts` experts a layer, cache and states."""
    costs = model.costs(Workload(rows=0, experts=experts, cached_tokens=cached_tokens, sequences=sequences))
    return {stage: cost.bytes for stage, cost in costs.items()}


@dataclass(frozen=True)
class StageTime:
    launches: int
    seconds: float


def time_stages(model: Model, tables: Tables) -> tuple[float, dict[str, StageTime]]:
    """Replays the step that `tables` describes: its whole time, and each stage's on its own.

    A stage is replayed for all layers in a row, so its weights come from memory, not from L2. Every
    layer then has the last one's routing. The step's samples, cache entries and states are overwritten.
    For the stages, all rows take the last layer, so that it has the same work as the others.
    """
    with model.kernels.recording() as step:
        model.forward(tables)
    with model.kernels.recording() as launches:
        model.forward(replace(tables, last_rows=None))
    whole = time_launches(model.kernels, step)
    by_stage: dict[str, list[Launch]] = defaultdict(list)
    for launch in launches:
        by_stage[launch[0]].append(launch)
    # The experts go first, before any replay has changed the residual stream and so their routing.
    order = sorted(by_stage, key=lambda stage: not stage.startswith("experts"))
    seconds = {stage: time_launches(model.kernels, by_stage[stage]) for stage in order}
    return whole, {stage: StageTime(len(group), seconds[stage]) for stage, group in by_stage.items()}
