"""The states of recurrent layers: how they lie in pages, and how kernels find them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cudarun.cuda.driver.device import Allocate, Buffer
from cudarun.cuda.driver.launch import Kernels, ceil_div
from cudarun.cuda.launchers.layout import ADDRESS_BYTES

_THREADS = 256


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
        self._kernels = kernels
        pieces = []  # as place_states.cu's Piece
        page, offset = 0, 0
        for table in sorted(tables, key=lambda table: -table.piece_bytes):
            for piece in range(table.pieces):
                if offset + table.piece_bytes > page_bytes:
                    page, offset = page + 1, 0
                pieces.append((table.addresses.address + piece * ADDRESS_BYTES, table.pieces, page, offset))
                offset += table.piece_bytes
        self.pages_per_state = page + 1
        self._layout = np.array(pieces, np.uint64)
        self._pieces = allocate(self._layout.nbytes)
        self._new_states = allocate(slots * (1 + self.pages_per_state) * ADDRESS_BYTES)

    def load(self) -> None:
        self._kernels.device.upload(self._pieces, self._layout)

    def assign(self, states: Sequence[tuple[int, Sequence[int]]], pages: Sequence[Buffer]) -> None:
        """Each is a slot, and the pages of its state."""
        entries = [[slot, *(pages[page].address for page in state)] for slot, state in states]
        self._kernels.device.upload(self._new_states, np.array(entries, np.uint64))
        grid = (ceil_div(len(self._layout), _THREADS), len(entries))
        arguments = (self._pieces, len(self._layout), self._new_states, self.pages_per_state)
        self._kernels.launch(
            "place_states", {"kThreads": _THREADS}, grid, _THREADS, *arguments, overlap=False
        )
