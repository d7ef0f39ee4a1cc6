"""The keys and values of windowed layers: how they lie in a stripe's pages, and how kernels find them."""

from collections.abc import Sequence
from typing import NamedTuple

from cudarun.cuda.driver.device import Allocate, Buffer
from cudarun.cuda.driver.launch import Kernels, ceil_div
from cudarun.cuda.launchers.attention import CachePlace
from cudarun.cuda.page_table import PageTable
from cudarun.protocol import PAGE_TOKENS, Window


class StripeShare(NamedTuple):
    """What one block has reserved."""

    place: CachePlace  # which `Stripes` fills in
    tiles: int
    tile_bytes: int
    window: int


class Stripes:
    """Fills pages with cache tiles of one size, layer after layer, so a layer may go on in the next page.

    A slot has only a few stripes at a time, so its row of the table is a ring.
    """

    def __init__(
        self,
        kernels: Kernels,
        allocate: Allocate,
        slots: int,
        max_rows: int,
        shares: Sequence[StripeShare],
        page_bytes: int,
        in_every_layer: bool,
    ) -> None:
        self.tile_bytes: list[int] = []  # in each page of a stripe
        for size in sorted({share.tile_bytes for share in shares}):
            page_tiles = page_bytes // size
            tile = len(self.tile_bytes) * page_tiles
            for share in (share for share in shares if share.tile_bytes == size):
                share.place.offset, share.place.page_tiles = tile, page_tiles
                tile += share.tiles
            self.tile_bytes += [size] * (ceil_div(tile, page_tiles) - len(self.tile_bytes))
        self.window = Window(max(share.window for share in shares), len(self.tile_bytes), in_every_layer)
        self._ring = 1 << (self.window.most_stripes + ceil_div(max_rows, PAGE_TOKENS) - 1).bit_length()
        self._table = PageTable(kernels, allocate, slots * self._ring * self.window.stripe_pages)
        for place, *_ in shares:
            place.page_table, place.pages_per_slot = self._table.buffer, self._ring
            place.stripe_pages = self.window.stripe_pages

    def assign(self, stripes: Sequence[tuple[int, int, Sequence[int]]], pages: Sequence[Buffer]) -> None:
        """Each is a slot, an index among its stripes, and their pages."""
        addresses = {}
        for slot, index, own in stripes:
            first = (slot * self._ring + index % self._ring) * len(own)
            for entry, page in enumerate(own, first):
                addresses[entry] = pages[page].address
        self._table.write(addresses)
