"""A step's numbers as the kernels read them: one block of bytes, sent in one copy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudarun.cuda.driver.device import Buffer, Device
from cudarun.cuda.driver.launch import round_up
from cudarun.cuda.launchers.attention import AttentionPlan, AttentionWork, WorkList
from cudarun.cuda.launchers.matmul import Rows
from cudarun.cuda.launchers.sampler import REQUEST_BYTES, Requests
from cudarun.protocol import Step


@dataclass(frozen=True)
class Capacity:
    """The sizes that shape the launches of a step."""

    rows: int
    outputs: int
    decode_blocks: int
    prefill_items: int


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
    lists = plan.prefill_rows, plan.prefill_items, plan.decode_items
    counts = np.array([len(array) for array in (step.row_slots, requests, *lists)], np.int32)
    prefill_rows = capacity.rows if capacity.prefill_items else 0
    # Each array with the length of its place. The list whose length varies within a graph comes last.
    sections: list[tuple[NDArray[Any], int]] = [
        (counts, len(counts)),
        (step.row_tokens.astype(np.int32, copy=False), capacity.rows),
        (step.output_rows.astype(np.int32, copy=False), capacity.outputs),
        (requests, capacity.outputs),
        (step.row_slots.astype(np.int32, copy=False), capacity.rows),
        (step.row_positions.astype(np.int32, copy=False), capacity.rows),
        (plan.spans, 2 * capacity.rows),
        (plan.prefill_rows, prefill_rows),
        (plan.prefill_items, plan.prefill_items.shape[1] * capacity.prefill_items),
        (plan.decode_items, plan.decode_items.size),
    ]
    block = bytearray()
    places = []
    for array, length in sections:
        places.append(buffer.part(len(block), length * array.itemsize))
        block += array.tobytes().ljust(round_up(length * array.itemsize, 16), b"\0")
    device.upload(buffer, np.frombuffer(block, np.uint8))

    count, tokens, output_rows, request_table, slots, positions, spans, *entries = places
    capacities = capacity.rows, capacity.outputs, prefill_rows, capacity.prefill_items, capacity.decode_blocks
    rows, outputs, *lengths = (Rows(count.part(4 * index), most) for index, most in enumerate(capacities))
    rope, prefill, decode = map(WorkList, entries, lengths)
    work = AttentionWork(rows, slots, positions, spans, rope, prefill, decode, plan.needs_merge)
    return Tables(tokens, work, outputs, output_rows, request_table)
