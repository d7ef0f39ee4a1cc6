"""What the mixers' plans share: a step's runs of rows, and the lists that give thread blocks their work."""

from dataclasses import dataclass

import numpy as np

from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.launchers.layout import Rows
from cudarun.cuda.launchers.tables import TableWriter
from cudarun.protocol import Ints


@dataclass(frozen=True)
class WorkList:
    """A list on the device. If it has any capacity it must not be empty, or its kernel would not wait."""

    entries: Buffer
    length: Rows

    @classmethod
    def write(cls, writer: TableWriter, entries: Ints, room: int, blocks: int | None = None) -> "WorkList":
        """Its launch has a thread block for each entry that there is room for, unless `blocks` is given."""
        length = writer.count(len(entries), room if blocks is None else blocks)
        return cls(writer.put(entries, room), length)


def find_runs(slots: Ints) -> tuple[Ints, Ints]:
    """The first row, and the length, of each run of rows that have the same slot."""
    edges = np.flatnonzero(np.concatenate(([True], slots[1:] != slots[:-1], [True]))).astype(np.int32)
    return edges[:-1], np.diff(edges)


def enumerate_runs(lengths: Ints) -> tuple[Ints, Ints]:
    """For runs of these lengths, end to end: each element's run, and its index in that run."""
    run = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    return run, (np.arange(len(run)) - (np.cumsum(lengths) - lengths)[run]).astype(np.int32)
