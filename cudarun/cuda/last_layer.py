"""Spares a prefill most of its last layer.

Nothing reads that layer's result for a row without an output. So all rows write its keys and values, and
the rest is a decode step of each sequence's last row, which gives the same bits.
"""

from dataclasses import replace

import numpy as np

from cudarun.cuda.blocks.attention import Attention
from cudarun.cuda.driver.device import Allocate
from cudarun.cuda.launchers.residual import Residual
from cudarun.cuda.launchers.tables import TableWriter, table_bytes
from cudarun.cuda.launchers.work_lists import find_runs
from cudarun.cuda.tables import LastRows, Tables
from cudarun.protocol import Step

_FEWEST_ROWS = 8  # of a sequence, on average. With fewer, the added launches would cost more than they save.


class LastLayer:
    def __init__(self, attention: Attention, residual: Residual, allocate: Allocate, outputs: int) -> None:
        """`outputs` is the most that a step has, which is no fewer than its sequences."""
        self._attention, self._residual = attention, residual
        self._buffer = allocate(table_bytes(4, 4 * outputs, 4 * outputs) + attention.planner.table_bytes)

    def upload_rows(self, step: Step) -> LastRows | None:
        """None if the step needs the whole layer, or if attention's buffers would have to grow."""
        starts, lengths = find_runs(step.row_slots)
        kept = starts + lengths - 1
        if step.keep_experts or step.decode_rows or len(step.row_slots) < _FEWEST_ROWS * len(kept):
            return None
        output_rows = np.searchsorted(kept, step.output_rows).astype(np.int32)
        if (kept[output_rows] != step.output_rows).any():
            return None
        planner = self._attention.planner
        narrowed = replace(step, row_slots=step.row_slots[kept], row_positions=step.row_positions[kept])
        plan = planner.plan(narrowed)
        if not planner.has_room(plan):
            return None
        writer, count = TableWriter(self._buffer), len(kept)
        last_rows = LastRows(
            rows=writer.count(count, count),
            kept=writer.put(kept, count),
            output_rows=writer.put(output_rows, len(output_rows)),
            work={planner: planner.write(writer, plan, planner.capacity(plan, None))},
        )
        writer.upload(self._residual.kernels.device)
        return last_rows

    def narrow(self, tables: Tables, last: LastRows) -> Tables:
        """Comes before the layer, and returns the tables for it and for the head."""
        self._attention.write_cache(tables)
        self._residual.keep(last.kept, last.rows)
        self._residual.normalize(self._attention.norm, last.rows)
        return replace(tables, rows=last.rows, output_rows=last.output_rows, work=last.work)
