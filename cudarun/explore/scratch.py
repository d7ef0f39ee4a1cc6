"""Runs sequences straight on a runner, out of sight of other requests and of the prefix cache."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np

from cudarun.engine.engine import Engine
from cudarun.engine.pages import pages_for
from cudarun.engine.worker import Worker, raise_copy
from cudarun.errors import RequestError
from cudarun.protocol import SAMPLE, Ints, Observer, SlotStart, Step
from cudarun.sampling import Sampling

if TYPE_CHECKING:
    from cudarun.cpu.runner import CpuRunner
    from cudarun.cuda.runner import CudaRunner

T = TypeVar("T")


class Scratch:
    """Slots 0 to `count` - 1 of an idle runner, on pages that the prefix cache never learns of."""

    def __init__(self, engine: Engine, count: int, pages: list[int]) -> None:
        self.runner = cast("CpuRunner | CudaRunner", engine.runner)
        self._page_table: list[tuple[int, int, int]] = []
        self._states: list[tuple[int, list[int]]] = []
        each, state_pages = len(pages) // count, self.runner.state_pages
        for slot in range(count):
            own = pages[slot * each : (slot + 1) * each]
            self._page_table += [(slot, index, page) for index, page in enumerate(own[state_pages:])]
            if state_pages:
                self._states.append((slot, own[:state_pages]))

    def prefill(self, tokens: Ints, observer: Observer | None = None) -> None:
        """Reads [count, length] tokens, in as many steps as they need."""
        slots, positions = np.indices(tokens.shape, np.int32).reshape(2, -1)
        for first in range(0, tokens.size, self.runner.max_rows):
            rows = slice(first, first + self.runner.max_rows)
            self._run(self._step(slots[rows], positions[rows], tokens.ravel()[rows]), observer)

    def decode(self, tokens: Ints, position: int, observer: Observer | None = None) -> None:
        """One greedy step, from a given token in each slot."""
        slots = np.arange(len(tokens), dtype=np.int32)
        step = replace(
            self._step(slots, np.full_like(slots, position), tokens),
            starts=[SlotStart(slot, Sampling(), 0, slots[:0], slots[:0]) for slot in range(len(slots))],
            output_rows=slots,
            output_slots=slots,
            output_targets=np.full_like(slots, SAMPLE),
        )
        self._run(step, observer)

    def _step(self, slots: Ints, positions: Ints, tokens: Ints) -> Step:
        page_table, self._page_table = self._page_table, []
        states, self._states = self._states, []
        no_outputs = slots[:0], slots[:0], slots[:0]
        return Step([], [], page_table, slots, positions, tokens, *no_outputs, states=states)

    def _run(self, step: Step, observer: Observer | None) -> None:
        self.runner.observer = observer
        try:
            self.runner.submit(step)
            self.runner.collect()
        finally:
            self.runner.observer = None
            self.runner.reset()


def with_scratch(worker: Worker, count: int, length: int, work: Callable[[Scratch], T]) -> T:
    """Waits for the earlier requests, then does `work` with room for `count` sequences of `length` tokens."""

    def run(engine: Engine) -> T:
        if engine.suspension:
            raise_copy(engine.suspension)
        pool = engine.scheduler.pool
        pages = pool.take(count * (engine.runner.state_pages + pages_for(length)))
        if pages is None:
            pool.release([])  # lets the pool try for more memory next time
            raise RequestError(f"the KV cache has no room for {count:,} x {length:,} tokens; ask for fewer")
        try:
            return work(Scratch(engine, count, pages))
        finally:
            pool.release(pages)

    return worker.call(run)
