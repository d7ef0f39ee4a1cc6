"""The pages that hold the KV cache and recurrent states, and the table through which attention finds them."""

import contextlib

import numpy as np

from cudarun.cuda.driver.device import Allocate, Buffer
from cudarun.cuda.driver.launch import Kernels, ceil_div, round_up
from cudarun.cuda.launchers.attention import CachePlace
from cudarun.cuda.states import States, StateTable
from cudarun.protocol import Step

SPARE_BYTES = 512 << 20  # left free for staging, kernel code and graphs
_SMALLEST_SLAB = 32 << 20
_SCATTER_THREADS = 128
_PIECE_ALIGNMENT = 128


class Pages:
    """Pages come in slabs and never move, so the cache grows without a copy or a new graph."""

    def __init__(self, kernels: Kernels, allocate: Allocate, slots: int, pages_per_slot: int) -> None:
        self._kernels, self._allocate, self._slots = kernels, allocate, slots
        self.page_bytes = 0
        self.pages: list[Buffer] = []
        self.pages_per_slot = pages_per_slot
        self.table = allocate(8 * slots * pages_per_slot)
        self._entries = allocate(2 * self.table.nbytes)
        self._state_tables: list[StateTable] = []
        self.states: States | None = None

    def reserve(self, nbytes: int) -> CachePlace:
        """A range of every page, for a block's keys and values. All blocks ask before a page is made."""
        self.page_bytes += nbytes
        return CachePlace(self.table, self.pages_per_slot, self.page_bytes - nbytes)

    def reserve_state(self, pieces: int, piece_bytes: int) -> Buffer:
        """Room in every sequence's state. Returns a table of the pieces' addresses: uint64 [slots, pieces].

        Each piece is aligned to 128 bytes and lies within one page, so small pieces waste the least. A
        state starts with any bytes: a run of rows at position 0 must take it as zeros, without reading it.
        """
        addresses = self._allocate(8 * self._slots * pieces)
        self._state_tables.append(StateTable(addresses, pieces, round_up(piece_bytes, _PIECE_ALIGNMENT)))
        return addresses

    def lay_out_states(self) -> None:
        """Follows the last reservation."""
        if tables := self._state_tables:
            largest = max(self.page_bytes, *(table.piece_bytes for table in tables))
            self.page_bytes = round_up(largest, _PIECE_ALIGNMENT)
            self.states = States(self._kernels, self._allocate, self._slots, tables, self.page_bytes)

    def grow(self, wanted: int, limit: int) -> int:
        missing = wanted - len(self.pages)
        if missing > 0:
            device = self._kernels.device
            ample = max(missing, len(self.pages) // 8, _SMALLEST_SLAB // self.page_bytes)
            room = (device.memory()[0] - SPARE_BYTES) // self.page_bytes  # others may have taken some
            count = min(ample, room, limit - len(self.pages))
            with contextlib.suppress(MemoryError):
                slab = device.allocate(max(count, 0) * self.page_bytes)
                self.pages += [slab.region(i * self.page_bytes, self.page_bytes) for i in range(count)]
        return len(self.pages)

    def free(self) -> None:
        """No queued work may still use the pages. The tables keep stale addresses, which no row reads."""
        self.pages.clear()  # a slab is freed with its last page

    def prepare(self, step: Step) -> None:
        """Makes the step's page copies, and gives its slots their new pages."""
        if self.states:
            self.states.prepare(step, self.pages)
        else:
            for source, destination in step.page_copies:
                self.copy(source, destination)
        if step.page_table:
            self.assign(step.page_table)

    def copy(self, source: int, destination: int) -> None:
        self._kernels.device.copy(self.pages[destination], self.pages[source])

    def assign(self, entries: list[tuple[int, int, int]]) -> None:
        """Each entry is a slot, an index into its row of the table, and a page."""
        latest = {
            slot * self.pages_per_slot + index: self.pages[page].address for slot, index, page in entries
        }
        self._kernels.device.upload(self._entries, np.array(list(latest.items()), np.uint64))
        grid = (ceil_div(len(latest), _SCATTER_THREADS), 1)
        arguments = (self.table, self._entries, len(latest))
        self._kernels.launch(
            "scatter", {"kThreads": _SCATTER_THREADS}, grid, _SCATTER_THREADS, *arguments, overlap=False
        )
