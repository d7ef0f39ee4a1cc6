"""The launchers of RoPE and attention."""

from dataclasses import dataclass
from functools import cached_property

from cudarun.cuda.driver.device import Allocate, Buffer
from cudarun.cuda.driver.launch import Constants, Kernels, ceil_div
from cudarun.cuda.launchers.attention_plan import AttentionWork
from cudarun.cuda.launchers.attention_tilings import choose_decode_tiling, choose_prefill_tiling
from cudarun.cuda.launchers.heads import Heads
from cudarun.cuda.launchers.layout import WARP_LANES, Inputs, padded, struct_of
from cudarun.cuda.launchers.work_lists import WorkList

_ROPE_WARPS = 8
_FEW_ROWS = 8  # up to here, the merge spreads each row over the GPU


@dataclass(frozen=True)
class Partials:
    """Results over some of a row's positions, which attention_merge.cu folds."""

    count: int
    outputs: Buffer  # float32 [count, heads, size]
    softmaxes: Buffer  # float32 [count, heads, (maximum, sum)]

    @classmethod
    def allocate(cls, allocate: Allocate, heads: Heads, count: int) -> "Partials":
        buffer, output_bytes = allocate(count * heads.partial_bytes), count * heads.columns * 4
        return cls(count, buffer.region(0, output_bytes), buffer.region(output_bytes))


@dataclass
class CachePlace:
    """Where one layer's keys and values lie, as kv_cache.cuh's Cache."""

    page_table: Buffer
    pages_per_slot: int
    offset: int
    stripe_pages: int = 1  # these two are for a windowed layer
    page_tiles: int = 1

    @property
    def arguments(self) -> tuple[Buffer, int, int]:
        return self.page_table, self.pages_per_slot, self.offset

    @property
    def constants(self) -> Constants:
        return {"kStripePages": self.stripe_pages, "kPageTiles": self.page_tiles}


@dataclass(frozen=True)
class AttentionLauncher:
    """One layer's attention, from the rows of its QKV matmul to the inputs of its output matmul."""

    kernels: Kernels
    heads: Heads
    epsilon: float
    scale: float
    parameters: Buffer  # as in qkv_row.cuh
    angles: Buffer  # float32 [positions, heads.angles, (cos, sin)]
    cache: CachePlace
    queries: Buffer  # f16 [rows, heads, padded size]

    @cached_property
    def _constants(self) -> Constants:
        uses_wgmma = self.heads.uses_wgmma(self.kernels.device.architecture)
        return {**self.heads.constants, **self.cache.constants, "WGMMA_ORDER": uses_wgmma}

    @cached_property
    def _rope_constants(self) -> Constants:
        return {**self.heads.rope_constants, **self._constants}

    def __call__(self, output: Inputs, qkv: Buffer, work: AttentionWork, partials: Partials) -> None:
        if work.rope_rows.length.capacity:
            self.rope(qkv, work.rope_rows)
        if work.prefill_items.length.capacity:
            self._prefill(output, qkv, work.prefill_items, partials)
        if work.decode_items.length.capacity:
            self._decode(output, qkv, work, partials)
        if work.needs_merge:
            self._merge(output, qkv, work, partials)

    def rope(self, qkv: Buffer, rows: WorkList) -> None:
        self.kernels.launch(
            "rope",
            {**self._rope_constants, "kWarps": _ROPE_WARPS},
            (ceil_div(rows.length.capacity, _ROPE_WARPS), self.heads.kv_heads),
            _ROPE_WARPS * WARP_LANES,
            *(self.queries, *self.cache.arguments, qkv, self.parameters, self.angles),
            *(rows.entries, rows.length.count, float(self.epsilon)),
        )

    def _prefill(self, output: Inputs, qkv: Buffer, items: WorkList, partials: Partials) -> None:
        heads, tiling = self.heads, choose_prefill_tiling(self.heads, self.kernels.device.architecture)
        finished = output.buffer if heads.rounds_alone(output.format) else None
        self.kernels.launch(
            "attention_prefill",
            {
                **self._constants,
                "Inputs": struct_of(output.format),
                "kWarps": tiling.warps,
                "kStages": tiling.stages,
                "PAIRED": tiling.item_blocks == 2,
            },
            (items.length.capacity * heads.kv_heads * tiling.item_blocks, heads.bands),
            tiling.warps * WARP_LANES,
            *(partials.outputs, partials.softmaxes, finished, *self.cache.arguments, self.queries),
            *(items.entries, items.length.count, float(self.scale), qkv, self.parameters),
            shared_bytes=tiling.shared_bytes,
        )

    def _decode(self, output: Inputs, qkv: Buffer, work: AttentionWork, partials: Partials) -> None:
        items, finished = work.decode_items, None if work.needs_merge else output.buffer
        tiling = choose_decode_tiling(self.heads, self.kernels.device.architecture)
        self.kernels.launch(
            "attention_decode",
            {
                **self._rope_constants,
                "Inputs": struct_of(output.format),
                "kCacheIsUsedOnce": work.rows.capacity == 1,  # more rows may share pages
                "kStages": tiling.stages,
                "kResidentBlocks": tiling.resident_blocks,
                "kSharedBytes": tiling.shared_bytes,
            },
            (items.length.capacity, self.heads.kv_heads),
            tiling.warps * WARP_LANES,
            *(partials.outputs, partials.softmaxes, finished, *self.cache.arguments, qkv, self.parameters),
            *(self.angles, items.entries, items.length.count, float(self.epsilon), float(self.scale)),
            shared_bytes=tiling.shared_bytes,
            # It loads the cache before it waits, and a run's keys and values have only just been written.
            overlap=not work.has_decode_runs,
        )

    def _merge(self, output: Inputs, qkv: Buffer, work: AttentionWork, partials: Partials) -> None:
        spreads = work.rows.capacity <= _FEW_ROWS and self.heads.size % WARP_LANES == 0
        threads, thread_columns = (128, 1) if spreads else (256, 8)
        self.kernels.launch(
            "attention_merge",
            {
                **self._constants,
                "Inputs": struct_of(output.format),
                "kThreads": threads,
                "kThreadColumns": thread_columns,
            },
            (ceil_div(padded(self.heads.columns), threads * thread_columns), work.rows.capacity),
            threads,
            *(output.buffer, partials.outputs, partials.softmaxes, work.ranges, work.rows.count),
            *(qkv, self.parameters),
        )
