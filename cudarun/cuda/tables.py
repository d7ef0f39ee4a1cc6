"""A step's numbers as the kernels read them: one block of bytes, sent in one copy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudarun.cuda.attention import AttentionPlan, AttentionWork
from cudarun.cuda.device import Buffer, Device
from cudarun.cuda.kernels import round_up
from cudarun.cuda.matmul import Rows
from cudarun.cuda.sampler import REQUEST_BYTES, Requests
from cudarun.engine.protocol import Step


@dataclass(frozen=True)
class Capacity:
    """The sizes that shape the launches of a step without prefill."""

    rows: int
    outputs: int
    decode_blocks: int


@dataclass(frozen=True)
class Tables:
    tokens: Buffer
    attention: AttentionWork
    outputs: Rows
    output_rows: Buffer
    requests: Buffer

    @property
    def rows(self) -> Rows:
        return self.attention.rows


def table_bytes(rows: int, outputs: int, parts: int) -> int:
    """Enough for any step of at most this size."""
    return 256 + 44 * rows + (4 + REQUEST_BYTES) * outputs + 16 * parts


def upload_tables(
    device: Device, buffer: Buffer, step: Step, plan: AttentionPlan, requests: Requests, capacity: Capacity
) -> Tables:
    counts = np.array([len(step.row_slots), len(requests), len(plan.decode_items)], np.int32)
    # Each array with the length of its place. The list whose length varies within a graph comes last.
    sections: list[tuple[NDArray[Any], int]] = [
        (counts, 3),
        (step.row_tokens.astype(np.int32, copy=False), capacity.rows),
        (step.output_rows.astype(np.int32, copy=False), capacity.outputs),
        (requests, capacity.outputs),
        (step.row_slots.astype(np.int32, copy=False), capacity.rows),
        (step.row_positions.astype(np.int32, copy=False), capacity.rows),
        (plan.spans, 2 * capacity.rows),
        *((array, array.size) for array in (plan.prefill_rows, plan.prefill_items, plan.decode_items)),
    ]
    block = bytearray()
    places = []
    for array, length in sections:
        places.append(buffer.part(len(block), length * array.itemsize))
        block += array.tobytes().ljust(round_up(length * array.itemsize, 16), b"\0")
    device.upload(buffer, np.frombuffer(block, np.uint8))

    count, tokens, output_rows, request_table, slots, positions, spans, *lists = places
    prefill_rows, prefill_items, decode_items = lists
    rows, decode_count = Rows(count, capacity.rows), Rows(count.part(8), capacity.decode_blocks)
    work = AttentionWork(
        rows,
        slots,
        positions,
        spans,
        prefill_rows,
        prefill_items,
        decode_items,
        decode_count,
        plan.needs_merge,
    )
    return Tables(tokens, work, Rows(count.part(4), capacity.outputs), output_rows, request_table)
