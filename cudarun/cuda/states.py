"""The states of recurrent layers: how they lie in pages, how kernels find them, and how they are copied."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cudarun.cuda.driver.device import Allocate, Buffer
from cudarun.cuda.driver.launch import Kernels, ceil_div
from cudarun.cuda.launchers.layout import WORD_BYTES
from cudarun.protocol import Step

_ADDRESS_BYTES = 8
_THREADS = 256
_THREAD_WORDS = 4
_MOST_COPIES = 16384  # in one launch

Copy = tuple[int | None, int]  # a source page, or None for zeros, and a destination page


class StateTable(NamedTuple):
    """What one block has reserved."""

    addresses: Buffer  # uint64 [slots, pieces]
    pieces: int
    piece_bytes: int


class States:
    """Packs the pieces of a state into pages, the largest first, so that little is left between them."""

    def __init__(
        self, kernels: Kernels, allocate: Allocate, slots: int, tables: Sequence[StateTable], page_bytes: int
    ) -> None:
        self._kernels, self._page_bytes = kernels, page_bytes
        pieces = []  # as place_states.cu's Piece
        page, offset = 0, 0
        for table in sorted(tables, key=lambda table: -table.piece_bytes):
            for piece in range(table.pieces):
                if offset + table.piece_bytes > page_bytes:
                    page, offset = page + 1, 0
                pieces.append((table.addresses.address + piece * _ADDRESS_BYTES, table.pieces, page, offset))
                offset += table.piece_bytes
        self.pages_per_state = page + 1
        self._layout = np.array(pieces, np.uint64)
        self._pieces = allocate(self._layout.nbytes)
        self._new_states = allocate(slots * (1 + self.pages_per_state) * _ADDRESS_BYTES)
        self._copies = allocate(_MOST_COPIES * 2 * _ADDRESS_BYTES)
        # Attention gives a weight of zero to the unwritten positions of a page, and so needs them to be
        # finite. The bytes of a state may be anything, so these pages are cleared before they hold keys.
        self._unclean: set[int] = set()

    def load(self) -> None:
        self._kernels.device.upload(self._pieces, self._layout)

    def prepare(self, step: Step, pages: Sequence[Buffer]) -> None:
        """Makes the step's page copies, clears what has to be, and gives the new states to their slots."""
        for source, destination in step.page_copies:
            if source in self._unclean:
                self._unclean.add(destination)
        cleared = self._unclean.intersection(page for _, _, page in step.page_table)
        for copies in _independent_batches([*step.page_copies, *((None, page) for page in cleared)]):
            self._copy(copies, pages)
        self._unclean -= cleared
        if step.states:
            self._place(step.states, pages)

    def _copy(self, copies: list[Copy], pages: Sequence[Buffer]) -> None:
        addresses = [
            (0 if source is None else pages[source].address, pages[destination].address)
            for source, destination in copies
        ]
        self._kernels.device.upload(self._copies, np.array(addresses, np.uint64))
        words = self._page_bytes // WORD_BYTES
        constants = {"kThreads": _THREADS, "kThreadWords": _THREAD_WORDS}
        grid = (ceil_div(words, _THREADS * _THREAD_WORDS), len(copies))
        self._kernels.launch("copy_pages", constants, grid, _THREADS, self._copies, words, overlap=False)

    def _place(self, states: Sequence[tuple[int, Sequence[int]]], pages: Sequence[Buffer]) -> None:
        for _, state in states:
            self._unclean.update(state)
        entries = [[slot, *(pages[page].address for page in state)] for slot, state in states]
        self._kernels.device.upload(self._new_states, np.array(entries, np.uint64))
        grid = (ceil_div(len(self._layout), _THREADS), len(entries))
        arguments = (self._pieces, len(self._layout), self._new_states, self.pages_per_state)
        self._kernels.launch(
            "place_states", {"kThreads": _THREADS}, grid, _THREADS, *arguments, overlap=False
        )


def _independent_batches(copies: list[Copy]) -> Iterator[list[Copy]]:
    """Cuts the list wherever a copy has to wait for an earlier one."""
    batch: list[Copy] = []
    read: set[int | None] = set()
    written: set[int] = set()
    for source, destination in copies:
        if source in written or destination in written or destination in read or len(batch) == _MOST_COPIES:
            yield batch
            batch, read, written = [], set(), set()
        batch.append((source, destination))
        read.add(source)
        written.add(destination)
    if batch:
        yield batch
