"""The pages that hold the KV cache and recurrent states."""

import contextlib

from cudarun.cuda.driver.device import Allocate, Buffer
from cudarun.cuda.driver.launch import Kernels, round_up
from cudarun.cuda.launchers.attention import CachePlace
from cudarun.cuda.launchers.layout import ADDRESS_BYTES
from cudarun.cuda.page_copies import PageCopier
from cudarun.cuda.page_table import PageTable
from cudarun.cuda.states import States, StateTable
from cudarun.cuda.stripes import Stripes, StripeShare
from cudarun.protocol import Step

SPARE_BYTES = 512 << 20  # left free for staging, kernel code and graphs
_SMALLEST_SLAB = 32 << 20
_PIECE_ALIGNMENT = 128
_OF_FULL_LAYERS, _OF_STATE = 0, -1  # layouts of pages


class Pages:
    """Pages come in slabs and never move, so the cache grows without a copy or a new graph."""

    def __init__(self, kernels: Kernels, allocate: Allocate, slots: int, pages_per_slot: int) -> None:
        self._kernels, self._allocate, self._slots = kernels, allocate, slots
        self.page_bytes = 0
        self.pages: list[Buffer] = []
        self.pages_per_slot = pages_per_slot
        self.table = PageTable(kernels, allocate, slots * pages_per_slot)
        self._stripe_shares: list[StripeShare] = []
        self._state_tables: list[StateTable] = []
        self.stripes: Stripes | None = None
        self.states: States | None = None
        self._copier: PageCopier | None = None  # with either of those

    def reserve(self, nbytes: int) -> CachePlace:
        """A range of every page, for a block's keys and values. All blocks ask before a page is made."""
        self.page_bytes += nbytes
        return CachePlace(self.table.buffer, self.pages_per_slot, self.page_bytes - nbytes)

    def reserve_in_stripes(self, tiles: int, tile_bytes: int, window: int) -> CachePlace:
        """As `reserve`, for a block whose rows see only `window` positions. `lay_out` completes the place."""
        self._stripe_shares.append(StripeShare(CachePlace(Buffer(0, 0), 0, 0), tiles, tile_bytes, window))
        return self._stripe_shares[-1].place

    def reserve_state(self, pieces: int, piece_bytes: int) -> Buffer:
        """Room in every sequence's state. Returns a table of the pieces' addresses: uint64 [slots, pieces].

        Each piece is aligned to 128 bytes and lies within one page, so small pieces waste the least. A
        state starts with any bytes: a run of rows at position 0 must take it as zeros, without reading it.
        """
        addresses = self._allocate(ADDRESS_BYTES * self._slots * pieces)
        self._state_tables.append(StateTable(addresses, pieces, round_up(piece_bytes, _PIECE_ALIGNMENT)))
        return addresses

    def lay_out(self, max_rows: int) -> None:
        """Follows the last reservation. A step has at most `max_rows` rows."""
        assert not (self._stripe_shares and self._state_tables), "the engine takes windows or states"
        if shares := self._stripe_shares:
            in_every_layer = not self.page_bytes
            page_bytes = self.page_bytes or sum(share.tiles * share.tile_bytes for share in shares)
            self.page_bytes = max(page_bytes, *(share.tile_bytes for share in shares))
            self.stripes = Stripes(
                self._kernels, self._allocate, self._slots, max_rows, shares, self.page_bytes, in_every_layer
            )
        if tables := self._state_tables:
            largest = max(self.page_bytes, *(table.piece_bytes for table in tables))
            self.page_bytes = round_up(largest, _PIECE_ALIGNMENT)
            self.states = States(self._kernels, self._allocate, self._slots, tables, self.page_bytes)
        if self.stripes or self.states:
            self._copier = PageCopier(self._kernels, self._allocate)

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
        if self._copier:
            self._copier.layouts.clear()

    def prepare(self, step: Step) -> None:
        """Makes the step's page copies, and gives its slots their new pages."""
        if self._copier:
            self._copier.prepare(step.page_copies, self._layouts_in(step), self.pages)
        else:
            for source, destination in step.page_copies:
                self.copy(source, destination)
        if step.page_table:
            self.assign(step.page_table)
        if self.stripes and step.stripes:
            self.stripes.assign(step.stripes, self.pages)
        if self._copier and self.states and step.states:
            self._copier.layouts.update((page, _OF_STATE) for _, state in step.states for page in state)
            self.states.assign(step.states, self.pages)

    def copy(self, source: int, destination: int) -> None:
        self._kernels.device.copy(self.pages[destination], self.pages[source])

    def assign(self, entries: list[tuple[int, int, int]]) -> None:
        """Each entry is a slot, an index into its row of the table, and a page."""
        per_slot, pages = self.pages_per_slot, self.pages
        self.table.write({slot * per_slot + index: pages[page].address for slot, index, page in entries})

    def _layouts_in(self, step: Step) -> dict[int, int]:
        """Of the pages that the step gives to attention. In a stripe, the tiles' size names a layout."""
        layouts = {page: _OF_FULL_LAYERS for _, _, page in step.page_table}
        if self.stripes:
            for _, _, stripe in step.stripes:
                layouts.update(zip(stripe, self.stripes.tile_bytes, strict=True))
        return layouts
