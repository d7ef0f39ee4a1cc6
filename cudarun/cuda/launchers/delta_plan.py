"""Shares out a step's rows among the kernels of Gated DeltaNet."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cudarun.cuda.launchers.tables import TableWriter, table_bytes
from cudarun.cuda.launchers.work_lists import WorkList, enumerate_runs, find_runs
from cudarun.protocol import Ints

PASSAGE_ROWS = 16
_RUN_BYTES = 16
_PASSAGE_BYTES = _RUN_BYTES + 4


class DeltaCapacity(NamedTuple):
    """What shapes the launches and the tables."""

    single_rows: int
    runs: int
    passages: int

    @classmethod
    def covering(cls, single_rows: int, runs: int, rows: int) -> "DeltaCapacity":
        """Enough however the rows are shared among the runs."""
        return cls(single_rows, runs, runs + rows // PASSAGE_ROWS if runs else 0)

    @property
    def table_bytes(self) -> int:
        lists = _RUN_BYTES * self.single_rows, _RUN_BYTES * self.runs, _PASSAGE_BYTES * self.passages
        return table_bytes(4, 4, 4, *lists)


@dataclass(frozen=True)
class DeltaWork:
    """A plan on the device."""

    single_rows: WorkList
    runs: WorkList
    passages: WorkList


@dataclass(frozen=True)
class DeltaPlan:
    single_rows: Ints  # [rows, 4]: delta.cuh's Run, for delta_decode.cu
    runs: Ints  # [runs, 4]: the same, for the other kernels
    passages: Ints  # [passages, 5]: delta.cuh's Passage, which cover `runs`

    @property
    def exact_capacity(self) -> DeltaCapacity:
        return DeltaCapacity(len(self.single_rows), len(self.runs), len(self.passages))

    def write(self, writer: TableWriter, capacity: DeltaCapacity) -> DeltaWork:
        return DeltaWork(
            single_rows=WorkList.write(writer, self.single_rows, capacity.single_rows),
            runs=WorkList.write(writer, self.runs, capacity.runs),
            passages=WorkList.write(writer, self.passages, capacity.passages),
        )


def plan_delta(rounds_alone: bool, slots: Ints, positions: Ints) -> DeltaPlan:
    """Unless each head can be rounded alone, even a single row takes the kernels for runs."""
    starts, lengths = find_runs(slots)
    every_run = np.stack([starts, lengths, slots[starts], positions[starts]], 1)
    longest_first = np.argsort(-lengths, kind="stable")
    is_single = (lengths == 1) & rounds_alone
    runs = every_run[longest_first[~is_single[longest_first]]]
    run, index = enumerate_runs((runs[:, 1] + PASSAGE_ROWS - 1) // PASSAGE_ROWS)
    return DeltaPlan(every_run[is_single], runs, np.column_stack([runs[run], index * PASSAGE_ROWS]))
