"""The addresses through which attention finds its pages."""

from collections.abc import Mapping

import numpy as np

from cudarun.cuda.driver.device import Allocate
from cudarun.cuda.driver.launch import Kernels, ceil_div
from cudarun.cuda.launchers.layout import ADDRESS_BYTES

_THREADS = 128


class PageTable:
    def __init__(self, kernels: Kernels, allocate: Allocate, entries: int) -> None:
        self._kernels = kernels
        self.buffer = allocate(ADDRESS_BYTES * entries)
        self._changes = allocate(2 * self.buffer.nbytes)

    def write(self, addresses: Mapping[int, int]) -> None:
        """By their index in the table."""
        self._kernels.device.upload(self._changes, np.array(list(addresses.items()), np.uint64))
        grid = (ceil_div(len(addresses), _THREADS), 1)
        arguments = (self.buffer, self._changes, len(addresses))
        self._kernels.launch("scatter", {"kThreads": _THREADS}, grid, _THREADS, *arguments, overlap=False)
