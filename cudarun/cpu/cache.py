"""The pages of the CPU runner, and which of them each slot uses for its positions, stripes and state."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np

from cudarun.cpu.blocks.base import PageRun, Pass, Run
from cudarun.protocol import PAGE_TOKENS, Floats, Ints, Step, Window


class Cache:
    """A stripe or a state lies in several pages. Blocks get it as one array, which `write_back` splits."""

    def __init__(self, page_floats: int, window: Window | None, has_states: bool) -> None:
        self._page_floats, self._window, self._has_states = page_floats, window, has_states
        self._pages: list[Floats] = []
        self._page_tables: defaultdict[int, dict[int, int]] = defaultdict(dict)
        self._stripes: defaultdict[int, dict[int, Sequence[int]]] = defaultdict(dict)
        self._states: dict[int, Sequence[int]] = {}

    def grow(self, pages: int) -> int:
        with suppress(MemoryError):
            while len(self._pages) < pages:
                self._pages.append(np.zeros(self._page_floats, np.float32))
        return len(self._pages)

    def free_pages(self) -> None:
        self._pages.clear()

    def update_tables(self, step: Step) -> None:
        """Also makes the step's copies of pages."""
        for source, destination in step.page_copies:
            self._pages[destination][:] = self._pages[source]
        for slot, index, page in step.page_table:
            self._page_tables[slot][index] = page
        for slot, index, pages in step.stripes:
            self._stripes[slot][index] = pages
        self._states.update(step.states)

    def read(self, step: Step) -> Pass:
        """The step's rows, with all that they see of earlier ones."""
        return Pass(step.row_positions, self._page_runs(step), self._runs(step) if self._has_states else [])

    def write_back(self, step: Step, rows: Pass) -> None:
        for run in rows.runs:
            self._split(run.state, self._states[step.row_slots[run.rows.start]])
        if self._window:
            for page_run in rows.page_runs:
                slot, index = step.row_slots[page_run.rows.start], page_run.position // PAGE_TOKENS
                self._split(page_run.stripes[-1], self._stripes[slot][index])

    def _page_runs(self, step: Step) -> list[PageRun]:
        join = functools.cache(self._join)  # rows that see the same stripe must get the same array
        page_runs = []
        for rows in _equal_rows(step.row_slots, step.row_positions // PAGE_TOKENS):
            slot, position = step.row_slots[rows.start], int(step.row_positions[rows.start])
            table, end = self._page_tables[slot], position // PAGE_TOKENS + 1
            pages = [self._pages[table[index]] for index in range(end)] if table else []
            in_window = range(self._window.first_page(position), end) if self._window else ()
            stripes = [join(tuple(self._stripes[slot][index])) for index in in_window]
            page_runs.append(PageRun(rows, position, pages, stripes))
        return page_runs

    def _runs(self, step: Step) -> list[Run]:
        runs = []
        for rows in _equal_rows(step.row_slots):
            state = self._join(self._states[step.row_slots[rows.start]])
            if step.row_positions[rows.start] == 0:
                state[:] = 0
            runs.append(Run(rows, state))
        return runs

    def _join(self, pages: Sequence[int]) -> Floats:
        return self._pages[pages[0]] if len(pages) == 1 else np.concatenate([self._pages[p] for p in pages])

    def _split(self, joined: Floats, pages: Sequence[int]) -> None:
        for page, values in zip(pages, joined.reshape(len(pages), -1), strict=True):
            self._pages[page][:] = values


def _equal_rows(*columns: Ints) -> list[slice]:
    """Divides the rows wherever one of the columns changes."""
    edges = np.flatnonzero(np.diff(columns).any(axis=0)) + 1
    return [slice(*ends) for ends in pairwise([0, *edges.tolist(), len(columns[0])])]
