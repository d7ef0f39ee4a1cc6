"""Attention on a GPU."""

from dataclasses import replace

import numpy as np

from cudarun.cuda.blocks.base import Builder, Cost, Workload, matmul_cost
from cudarun.cuda.blocks.post_norms import destination
from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.driver.launch import ceil_div
from cudarun.cuda.launchers.attention import AttentionLauncher, Partials
from cudarun.cuda.launchers.attention_plan import (
    AttentionCapacity,
    AttentionPlan,
    AttentionWork,
    plan_attention,
)
from cudarun.cuda.launchers.attention_tilings import choose_decode_tiling
from cudarun.cuda.launchers.heads import CHUNK_PAGES, CHUNK_TOKENS, Heads
from cudarun.cuda.launchers.layout import Rows
from cudarun.cuda.launchers.matmul import matmul, matmul_stack
from cudarun.cuda.launchers.tables import TableWriter
from cudarun.cuda.tables import StepSize, Tables
from cudarun.cuda.weights import ReadFloats
from cudarun.model.blocks.attention import AttentionSpec
from cudarun.protocol import PAGE_TOKENS, Floats, RunnerOptions, Step, max_decode_rows

_USUAL_CHUNKS = 4  # of a decode row. Longer contexts get larger grids and buffers when they come.
_USUAL_ITEM_ROWS = 8  # a prefill item has at least this many rows, unless its prompt is very short
_NO_PARTIALS = Partials(0, Buffer(0, 0), Buffer(0, 0))


class Attention:
    def __init__(self, spec: AttentionSpec, builder: Builder) -> None:
        self._kernels = builder.kernels
        self._residual_scale = builder.config.residual_scale
        self._qkv = builder.stack("qkv", *spec.projections)
        self._out = builder.matrix("out", "out")
        f16 = self._qkv[0].shape.format.f16_qkv
        heads, context = _heads(spec, builder.options, f16), builder.options.max_context
        rope = replace(spec.rope, frequencies=spec.rope.frequencies[: heads.angles])
        self._result, self._epilogue = destination(builder, spec.post_norm)
        self.norm = builder.norm("attention_norm", self._qkv[0])
        self._projected = builder.rows("qkv", heads.qkv_columns, value_bytes=2 if f16 else 4)
        self._attended = builder.inputs("attended", self._out)
        rounds_alone = heads.rounds_alone(self._attended.format)
        self.planner = builder.planner((heads, rounds_alone), lambda: _Planner(builder, heads, rounds_alone))
        self._attend = AttentionLauncher(
            kernels=builder.kernels,
            heads=heads,
            epsilon=builder.config.norm_epsilon,
            scale=spec.scale,
            parameters=builder.floats(heads.parameters, lambda read: _parameters(spec, read)),
            angles=builder.constant(
                rope, 2 * context * heads.angles, lambda: rope.angles(np.arange(context))
            ),
            cache=builder.pages.reserve_in_stripes(heads.kv_heads, heads.tile_bytes, heads.window)
            if heads.window
            else builder.pages.reserve(heads.kv_heads * heads.tile_bytes),
            queries=builder.shared(
                ("queries", heads.query_bytes), lambda: builder.allocate(builder.max_rows * heads.query_bytes)
            ),
        )

    def __call__(self, tables: Tables) -> None:
        kernels, rows = self._kernels, tables.rows
        self._project(rows)
        self._attend(self._attended, self._projected, tables.work[self.planner], self.planner.partials)
        matmul(
            kernels,
            self._result,
            self._out,
            self._attended,
            rows,
            self._epilogue,
            scale=self._residual_scale,
        )

    def write_cache(self, tables: Tables) -> None:
        """Stops before attending, with the cache written for all rows but those alone in their slots."""
        self._project(tables.rows)
        self._attend.rope(self._projected, tables.work[self.planner].rope_rows)

    def _project(self, rows: Rows) -> None:
        f16 = self._attend.heads.f16_qkv
        matmul_stack(self._kernels, self._projected, self._qkv, self.norm.output, rows, f16)

    def costs(self, workload: Workload) -> list[Cost]:
        heads, seen, cached = self._attend.heads, workload.prefill_context, workload.cached_tokens
        if heads.window:
            seen, cached = min(seen, heads.window), min(cached, workload.sequences * heads.window)
        return [
            *(matmul_cost(matrix, workload) for matrix in self._qkv),
            Cost("attention_prefill", 0, 4 * workload.rows * seen * heads.columns),
            Cost("attention_decode", cached / PAGE_TOKENS * heads.kv_heads * heads.tile_bytes, 0),
            matmul_cost(self._out, workload),
        ]


def _heads(spec: AttentionSpec, options: RunnerOptions, f16_qkv: bool) -> Heads:
    frequencies = spec.rope.frequencies
    still_pairs = len(frequencies) - len(np.trim_zeros(np.array(frequencies), "b"))
    return Heads(
        heads=spec.heads,
        kv_heads=spec.kv_heads,
        size=spec.head_size,
        int8_cache=options.kv_cache == "int8",
        qk_norm=spec.qk_norm,
        qkv_bias=spec.qkv_bias,
        output_gate=spec.output_gate,
        unturned=spec.head_size - 2 * len(frequencies),
        still_pairs=still_pairs if spec.rope.magnitude == 1 else 0,
        window=options.window_of(spec.window),
        sinks=spec.sinks,
        values_from_keys=spec.values_from_keys,
        value_norm=spec.value_norm,
        f16_qkv=f16_qkv,
    )


def _parameters(spec: AttentionSpec, read: ReadFloats) -> Floats:
    """As qkv_row.cuh describes them."""
    norms = [read(f"{name}_norm") if spec.qk_norm else np.ones(spec.head_size, np.float32) for name in "qk"]
    sinks = [read("sinks")] if spec.sinks else []
    biases = [read(f"{name}_bias") for name in spec.projections if spec.qkv_bias]
    return np.concatenate([*norms, *sinks, *biases])


class _Planner:
    """Implements Planner. A decode row has a partial result for each chunk, so their buffer can grow."""

    def __init__(self, builder: Builder, heads: Heads, rounds_alone: bool) -> None:
        self._device, self._heads, self._rounds_alone = builder.kernels.device, heads, rounds_alone
        batch, architecture = max_decode_rows(builder.options.max_batch), self._device.architecture
        resident = architecture.multiprocessors * choose_decode_tiling(heads, architecture).resident_blocks
        self._most_blocks = max(resident // heads.kv_heads, 1)
        self._batch, self._for_prefill = batch, 0 if rounds_alone else builder.max_rows
        self._most_partials = self._count_partials(builder.options.max_context)
        usual = self._count_partials(_USUAL_CHUNKS * CHUNK_TOKENS)
        self._fewest_partials = self._most_partials if heads.window else usual  # a window bounds them
        self.table_bytes = AttentionPlan.table_bytes(builder.max_rows, self._most_partials)
        self.starting_bytes = self._fewest_partials * heads.partial_bytes
        self.bytes_per_page = 0 if heads.window else ceil_div(batch * heads.partial_bytes, CHUNK_PAGES)
        self.partials = _NO_PARTIALS

    def _count_partials(self, context: int) -> int:
        """The most that a step can need, if the whole batch has this context."""
        return self._for_prefill + self._batch * self._heads.most_chunks(context)

    def plan(self, step: Step) -> AttentionPlan:
        rows = step.row_slots, step.row_positions, step.decode_rows
        return plan_attention(self._heads, self._device.architecture, self._rounds_alone, *rows)

    def has_room(self, plan: AttentionPlan) -> bool:
        return max(plan.partials, 1) <= self.partials.count

    def make_room(self, plan: AttentionPlan, longest_context: int) -> None:
        count = max(self._fewest_partials, min(2 * plan.partials, self._count_partials(longest_context)))
        assert plan.partials <= count, "the step has more decode rows than the protocol allows"
        self.partials = _NO_PARTIALS  # the old buffer goes first
        self.partials = Partials.allocate(self._device.allocate, self._heads, count)

    def capacity(self, plan: AttentionPlan, rounded: StepSize | None) -> AttentionCapacity:
        exact = plan.exact_capacity(self._most_blocks)
        if rounded is None:
            return exact
        block_counts = 0, min(_USUAL_CHUNKS * rounded.outputs, self._most_blocks), self._most_blocks
        item_counts = 0, rounded.rows // _USUAL_ITEM_ROWS, rounded.rows
        return AttentionCapacity(
            rows=rounded.rows,
            prefill_items=next(count for count in item_counts if count >= exact.prefill_items),
            decode_items=min(self.partials.count, self._most_partials),
            decode_blocks=next(count for count in block_counts if count >= exact.decode_blocks),
            needs_merge=exact.needs_merge,
            has_decode_runs=exact.has_decode_runs,
        )

    def write(self, writer: TableWriter, plan: AttentionPlan, capacity: AttentionCapacity) -> AttentionWork:
        return plan.write(writer, capacity)
