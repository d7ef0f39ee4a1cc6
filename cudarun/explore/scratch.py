"""Runs sequences straight on a runner, out of sight of other requests and of the prefix cache."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

import numpy as np

from cudarun.engine.engine import Engine
from cudarun.engine.pages import pages_for
from cudarun.engine.worker import Worker, raise_copy
from cudarun.errors import RequestError
from cudarun.protocol import PAGE_TOKENS, SAMPLE, Ints, Observer, Runner, SlotStart, Step
from cudarun.sampling import Sampling

if TYPE_CHECKING:
    from cudarun.cpu.runner import CpuRunner
    from cudarun.cuda.runner import CudaRunner

T = TypeVar("T")

_WINDOWED_ROWS = 1024  # in a step, as each sequence holds stripes for a window and a step
_NONE: Ints = np.empty(0, np.int32)


class _Room(NamedTuple):
    """What each sequence takes."""

    pages: int
    state_pages: int
    stripes: int = 0
    stripe_pages: int = 0

    @classmethod
    def measure(cls, runner: Runner, length: int) -> "_Room":
        pages, window = pages_for(length), runner.window
        if not window:
            return cls(pages, runner.state_pages)
        stripes = min(pages, window.most_stripes + pages_for(_most_rows(runner)))
        return cls(0 if window.in_every_layer else pages, runner.state_pages, stripes, window.stripe_pages)

    @property
    def total(self) -> int:
        return self.pages + self.state_pages + self.stripes * self.stripe_pages


def _most_rows(runner: Runner) -> int:
    return min(runner.max_rows, _WINDOWED_ROWS) if runner.window else runner.max_rows


class Scratch:
    """Slots 0 to `count` - 1 of an idle runner, on pages that the prefix cache never learns of."""

    def __init__(self, engine: Engine, count: int, length: int, pages: list[int]) -> None:
        self.runner = cast("CpuRunner | CudaRunner", engine.runner)
        self._page_table: list[tuple[int, int, int]] = []
        self._states: list[tuple[int, list[int]]] = []
        self._stripes: list[list[list[int]]] = []  # by slot; they are used in turn
        room, unused = _Room.measure(self.runner, length), iter(pages)
        for slot in range(count):
            self._page_table += [(slot, index, next(unused)) for index in range(room.pages)]
            self._stripes.append([list(islice(unused, room.stripe_pages)) for _ in range(room.stripes)])
            if room.state_pages:
                self._states.append((slot, list(islice(unused, room.state_pages))))

    def prefill(self, tokens: Ints, observer: Observer | None = None) -> None:
        """Reads [count, length] tokens, in as many steps as they need."""
        slots, positions = np.indices(tokens.shape, np.int32).reshape(2, -1)
        most = _most_rows(self.runner)
        for first in range(0, tokens.size, most):
            rows = slice(first, first + most)
            self._run(self._step(slots[rows], positions[rows], tokens.ravel()[rows]), observer)

    def decode(self, tokens: Ints, position: int, observer: Observer | None = None) -> None:
        """One greedy step, from a given token in each slot."""
        slots = np.arange(len(tokens), dtype=np.int32)
        step = replace(
            self._step(slots, np.full_like(slots, position), tokens),
            starts=[
                SlotStart(slot, Sampling(), seed=0, prompt=_NONE, generated=_NONE) for slot in slots.tolist()
            ],
            output_rows=slots,
            output_slots=slots,
            output_targets=np.full_like(slots, SAMPLE),
        )
        self._run(step, observer)

    def _step(self, slots: Ints, positions: Ints, tokens: Ints) -> Step:
        """The first step brings all pages and states. A stripe comes with the row that begins it."""
        page_table, self._page_table = self._page_table, []
        states, self._states = self._states, []
        stripes = []
        for row in np.flatnonzero(positions % PAGE_TOKENS == 0) if self.runner.window else ():
            slot, index = int(slots[row]), int(positions[row]) // PAGE_TOKENS
            stripes.append((slot, index, self._stripes[slot][index % len(self._stripes[slot])]))
        return Step(
            starts=[],
            page_copies=[],
            page_table=page_table,
            row_slots=slots,
            row_positions=positions,
            row_tokens=tokens,
            output_rows=_NONE,
            output_slots=_NONE,
            output_targets=_NONE,
            states=states,
            stripes=stripes,
        )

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
        pages = pool.take(count * _Room.measure(engine.runner, length).total)
        if pages is None:
            pool.restore_limit()
            raise RequestError(f"the KV cache has no room for {count:,} x {length:,} tokens; ask for fewer")
        try:
            return work(Scratch(engine, count, length, pages))
        finally:
            pool.release(pages)

    return worker.call(run)
