"""The work lists and launchers of RoPE and attention."""

from dataclasses import dataclass

import numpy as np

from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.driver.launch import Kernels, ceil_div
from cudarun.cuda.launchers.matmul import Rows
from cudarun.cuda.layout import Format, Heads
from cudarun.protocol import PAGE_TOKENS, Ints

CHUNK_TOKENS = 4 * PAGE_TOKENS
_PREFILL_WARPS = 8
_ROPE_WARPS = 4
_MERGE_THREADS = 256


@dataclass(frozen=True)
class AttentionPlan:
    """Who computes which part. A row that is alone in its slot is a decode row."""

    decode_items: Ints  # [chunks, 4]: attention_decode.cu's Item; item i gives part i
    prefill_items: Ints  # [items, 5]: attention_prefill.cu's Item
    prefill_rows: Ints
    spans: Ints  # [rows, 2]: each row's first part, and how many it has to merge
    needs_merge: bool  # otherwise the other kernels finish every row

    @property
    def parts(self) -> int:
        return len(self.decode_items) + len(self.prefill_rows)


def _runs(counts: Ints) -> tuple[Ints, Ints]:
    """For runs of these lengths, end to end: each element's run, and its index in that run."""
    run = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return run, (np.arange(len(run)) - (np.cumsum(counts) - counts)[run]).astype(np.int32)


def plan_attention(heads: Heads, slots: Ints, positions: Ints) -> AttentionPlan:
    edges = np.flatnonzero(np.concatenate(([True], slots[1:] != slots[:-1], [True]))).astype(np.int32)
    starts, lengths = edges[:-1], np.diff(edges)
    spans = np.full((len(slots), 2), not heads.fills_blocks, np.int32)

    rows = starts[lengths == 1]
    chunks = positions[rows] // CHUNK_TOKENS + 1
    spans[rows, 0], spans[rows, 1] = np.cumsum(chunks) - chunks, chunks
    run, chunk = _runs(chunks)
    decode_items = np.stack([rows[run], slots[rows][run], positions[rows][run], chunk], 1)

    prefill_rows = np.flatnonzero(np.repeat(lengths > 1, lengths)).astype(np.int32)
    spans[prefill_rows, 0] = len(decode_items) + np.arange(len(prefill_rows))
    item_rows = _PREFILL_WARPS * 16 // heads.group
    run, index = _runs((lengths + item_rows - 1) // item_rows * (lengths > 1))
    first = starts[run] + index * item_rows
    count = np.minimum(lengths[run] - index * item_rows, item_rows)
    items = np.stack([first, count, slots[first], positions[first], spans[first, 0]], 1)
    longest_first = np.argsort(-positions[first], kind="stable")
    needs_merge = len(decode_items) > len(rows) or not heads.fills_blocks
    return AttentionPlan(decode_items, items[longest_first], prefill_rows, spans, needs_merge)


def resident_decode_blocks(heads: Heads) -> int:
    """Per multiprocessor. A warp holds half a cache tile in registers."""
    return 2 if heads.tile_bytes > 20_000 else 3


@dataclass(frozen=True)
class WorkList:
    """A list on the device. If it has any capacity it must not be empty, or its kernel would not wait."""

    entries: Buffer
    length: Rows


@dataclass(frozen=True)
class AttentionWork:
    """A plan on the device. Launches depend only on the capacities."""

    rows: Rows
    slots: Buffer
    positions: Buffer
    spans: Buffer
    prefill_rows: WorkList
    prefill_items: WorkList
    decode_items: WorkList
    needs_merge: bool


@dataclass(frozen=True)
class Attention:
    kernels: Kernels
    heads: Heads
    format: Format
    epsilon: float
    scale: float
    angles: Buffer  # float32 [positions, head size / 2, (cos, sin)]
    page_table: Buffer  # uint64 [slots, pages_per_slot]
    pages_per_slot: int
    queries: Buffer  # f16 [rows, heads, padded size]
    part_outputs: Buffer  # float32 [parts, heads, size]
    part_softmaxes: Buffer  # float32 [parts, heads, 2]

    def __call__(
        self, output: Buffer, qkv: Buffer, parameters: Buffer, layer: int, work: AttentionWork
    ) -> None:
        """From the QKV matmul's rows to the output matmul's. `parameters` is as in rope.cuh."""
        if work.prefill_rows.length.capacity:
            self.rope(qkv, parameters, layer, work)
            self.prefill(layer, work, output if self.heads.fills_blocks else None)
        if work.decode_items.length.capacity:
            self.decode(qkv, parameters, layer, work, None if work.needs_merge else output)
        if work.needs_merge:
            self.merge(output, work)

    def rope(self, qkv: Buffer, parameters: Buffer, layer: int, work: AttentionWork) -> None:
        rows, length = work.prefill_rows.entries, work.prefill_rows.length
        self.kernels.launch(
            "rope",
            self.heads.rope_constants,
            (ceil_div(length.capacity, _ROPE_WARPS), self.heads.kv_heads),
            _ROPE_WARPS * 32,
            *(self.queries, self.page_table, qkv, parameters, self.angles, rows, work.slots),
            *(work.positions, length.count, self.pages_per_slot, layer, float(self.epsilon)),
        )

    def prefill(self, layer: int, work: AttentionWork, output: Buffer | None) -> None:
        tile_bytes, query_bytes = self.heads.tile_bytes, _PREFILL_WARPS * 16 * self.heads.padded_size * 2
        stages = 4 if 4 * tile_bytes + query_bytes <= self.kernels.device.shared_limit else 2
        self.kernels.launch(
            "attention_prefill",
            {**self.heads.constants, **self.format.constants, "kStages": stages},
            (work.prefill_items.length.capacity * self.heads.kv_heads, 1),
            _PREFILL_WARPS * 32,
            *(self.part_outputs, self.part_softmaxes, output, self.page_table, self.queries),
            *(work.prefill_items.entries, work.prefill_items.length.count),
            *(self.pages_per_slot, layer, float(self.scale)),
            shared_bytes=stages * tile_bytes + query_bytes,
        )

    def decode(
        self, qkv: Buffer, parameters: Buffer, layer: int, work: AttentionWork, output: Buffer | None
    ) -> None:
        self.kernels.launch(
            "attention_decode",
            {
                **self.heads.rope_constants,
                **self.format.constants,
                "kResidentBlocks": resident_decode_blocks(self.heads),
            },
            (work.decode_items.length.capacity, self.heads.kv_heads),
            128,
            *(self.part_outputs, self.part_softmaxes, output, self.page_table, qkv, parameters, self.angles),
            *(work.decode_items.entries, work.decode_items.length.count, self.pages_per_slot, layer),
            *(float(self.epsilon), float(self.scale)),
        )

    def merge(self, output: Buffer, work: AttentionWork) -> None:
        thread_columns = 1 if work.rows.capacity <= 8 else 8
        self.kernels.launch(
            "attention_merge",
            {**self.heads.constants, **self.format.constants, "kThreadColumns": thread_columns},
            (ceil_div(self.heads.columns, _MERGE_THREADS * thread_columns), work.rows.capacity),
            _MERGE_THREADS,
            *(output, self.part_outputs, self.part_softmaxes, work.spans, work.rows.count),
        )
