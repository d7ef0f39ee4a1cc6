"""Gated DeltaNet on a GPU."""

from cudarun.cuda.blocks.base import Builder, Cost, Workload, matmul_cost
from cudarun.cuda.launchers.delta_net import (
    LOG_ROWS,
    PROJECTIONS,
    DeltaLauncher,
    DeltaState,
    join_parameters,
    log_bytes,
    parameter_count,
    projected_columns,
)
from cudarun.cuda.launchers.delta_plan import DeltaCapacity, DeltaPlan, DeltaWork, plan_delta
from cudarun.cuda.launchers.heads import heads_round_alone
from cudarun.cuda.launchers.matmul import Epilogue, matmul, matmul_stack
from cudarun.cuda.launchers.tables import TableWriter
from cudarun.cuda.tables import StepSize, Tables
from cudarun.model.blocks.delta_net import DeltaNetSpec
from cudarun.protocol import Step

_USUAL_RUNS = (0, 4, 32)  # a graph has room for one of these counts, or else for the most there can be
_OPERATIONS = 7  # for each row and element of a memory: two dot products, the decay and the correction


class DeltaNet:
    def __init__(self, spec: DeltaNetSpec, builder: Builder) -> None:
        self._kernels, self._residual = builder.kernels, builder.residual
        self._residual_scale = builder.config.residual_scale
        self._in = builder.stack("delta in", *PROJECTIONS)
        self._out = builder.matrix("delta out", "delta_out")
        self.norm = builder.norm("delta_norm", self._in[0])
        self._projected = builder.rows("delta projected", projected_columns(spec))
        self._recalled = builder.inputs("delta recalled", self._out)
        rounds_alone = heads_round_alone(spec.value_heads, spec.value_size, self._recalled.format)
        self._planner = builder.planner(("delta", rounds_alone), lambda: _Planner(builder, rounds_alone))
        self._recall = DeltaLauncher(
            kernels=builder.kernels,
            spec=spec,
            epsilon=builder.config.norm_epsilon,
            parameters=builder.floats(parameter_count(spec), join_parameters),
            state=DeltaState.reserve(spec, builder.pages.reserve_state),
            convolved=builder.rows("delta convolved", spec.channels),
            rates=builder.rows("delta rates", 2 * spec.value_heads),
        )

    def __call__(self, tables: Tables) -> None:
        kernels, rows, residual = self._kernels, tables.rows, self._residual.buffer
        matmul_stack(kernels, self._projected, self._in, self.norm.output, rows)
        self._recall(self._recalled, self._projected, tables.work[self._planner])
        matmul(
            kernels,
            residual,
            self._out,
            self._recalled,
            rows,
            Epilogue.ACCUMULATE,
            scale=self._residual_scale,
        )

    def costs(self, workload: Workload) -> list[Cost]:
        spec = self._recall.spec
        elements = spec.key_size * spec.value_columns
        # A step reads each memory, and sometimes writes it. Of the tail it writes one row.
        passes = 1 + 1 / (LOG_ROWS + 1)
        state_bytes = 4 * (passes * elements + spec.taps * spec.channels) + spec.value_heads * log_bytes(spec)
        return [
            *(matmul_cost(matrix, workload) for matrix in self._in),
            Cost("delta_prefill", 0, _OPERATIONS * workload.rows * elements),
            Cost("delta_decode", workload.sequences * state_bytes, 0),
            matmul_cost(self._out, workload),
        ]


class _Planner:
    """Implements Planner. It has no buffers of its own."""

    starting_bytes = 0
    bytes_per_page = 0

    def __init__(self, builder: Builder, rounds_alone: bool) -> None:
        self._rounds_alone, self._batch = rounds_alone, builder.options.max_batch
        self.table_bytes = DeltaCapacity.covering(self._batch, self._batch, builder.max_rows).table_bytes

    def plan(self, step: Step) -> DeltaPlan:
        return plan_delta(self._rounds_alone, step.row_slots, step.row_positions)

    def has_room(self, plan: DeltaPlan) -> bool:
        return True

    def make_room(self, plan: DeltaPlan, longest_context: int) -> None:
        """Any plan fits already."""

    def capacity(self, plan: DeltaPlan, rounded: StepSize | None) -> DeltaCapacity:
        exact = plan.exact_capacity
        if rounded is None:
            return exact
        sequences = min(rounded.rows, self._batch)
        runs = next(count for count in (*_USUAL_RUNS, sequences) if count >= exact.runs)
        single_rows = sequences if exact.single_rows else 0
        return DeltaCapacity.covering(single_rows, min(runs, sequences), rounded.rows)

    def write(self, writer: TableWriter, plan: DeltaPlan, capacity: DeltaCapacity) -> DeltaWork:
        return plan.write(writer, capacity)
