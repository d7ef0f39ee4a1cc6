"""Sends a step's numbers to the device: one block of bytes, in one copy."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudarun.cuda.driver.device import Buffer, Device
from cudarun.cuda.driver.launch import round_up
from cudarun.cuda.launchers.layout import WORD_BYTES, Rows


def table_bytes(*sizes: int) -> int:
    """The room that a TableWriter needs for tables of these sizes."""
    return sum(round_up(size, WORD_BYTES) for size in sizes)


class TableWriter:
    """A table's place depends only on the capacities, so a graph finds it again in the next step."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self._data = bytearray()
        self._end = 0

    def put(self, table: NDArray[Any], capacity: int) -> Buffer:
        """Gives a table room for `capacity` entries. Integers become int32."""
        table = table.astype(np.int32, copy=False) if table.dtype.kind == "i" else table
        entry_bytes = table.itemsize * (table.shape[1] if table.ndim == 2 else 1)
        assert len(table) <= capacity
        return self._add(table.tobytes(), capacity * entry_bytes)

    def count(self, count: int, capacity: int) -> Rows:
        return Rows(self._add(struct.pack("i", count), 4), capacity)

    def upload(self, device: Device) -> None:
        """The spare room of the last table is not sent, so the roomiest should come last."""
        device.upload(self._buffer, np.frombuffer(self._data, np.uint8))

    def _add(self, data: bytes, room: int) -> Buffer:
        place = self._buffer.region(self._end, room)
        self._data += bytes(self._end - len(self._data)) + data
        self._end += round_up(room, WORD_BYTES)
        return place
