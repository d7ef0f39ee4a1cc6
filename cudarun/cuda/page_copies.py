"""Copies many pages at once, and clears those that change their use."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from cudarun.cuda.driver.device import Allocate, Buffer
from cudarun.cuda.driver.launch import Kernels, ceil_div
from cudarun.cuda.launchers.layout import ADDRESS_BYTES, WORD_BYTES

_THREADS = 256
_THREAD_WORDS = 4
_MOST_COPIES = 16384  # in one launch

Copy = tuple[int | None, int]  # a source page, or None for zeros, and a destination page


class PageCopier:
    """For a model whose pages have several layouts, each of which has a number.

    Attention gives a weight of zero to the unwritten positions of a page, and so needs their values to be
    finite. Bytes that were written in another layout may be anything, so such a page is cleared first.
    """

    def __init__(self, kernels: Kernels, allocate: Allocate) -> None:
        self._kernels = kernels
        self._copies = allocate(_MOST_COPIES * 2 * ADDRESS_BYTES)
        self.layouts: dict[int, int | None] = {}  # by page; a page of zeros has none

    def prepare(
        self, copies: Sequence[tuple[int, int]], uses: Mapping[int, int], pages: Sequence[Buffer]
    ) -> None:
        """Makes the copies in order, and then readies each page of `uses` for the layout that it names."""
        layouts = self.layouts
        for source, destination in copies:
            layouts[destination] = layouts.get(source)
        cleared = [(None, page) for page, layout in uses.items() if layouts.get(page) not in (None, layout)]
        layouts.update(uses)
        for batch in _independent_batches([*copies, *cleared]):
            self._copy(batch, pages)

    def _copy(self, copies: list[Copy], pages: Sequence[Buffer]) -> None:
        addresses = [
            (0 if source is None else pages[source].address, pages[destination].address)
            for source, destination in copies
        ]
        self._kernels.device.upload(self._copies, np.array(addresses, np.uint64))
        words = pages[0].nbytes // WORD_BYTES
        constants = {"kThreads": _THREADS, "kThreadWords": _THREAD_WORDS}
        grid = (ceil_div(words, _THREADS * _THREAD_WORDS), len(copies))
        self._kernels.launch("copy_pages", constants, grid, _THREADS, self._copies, words, overlap=False)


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
