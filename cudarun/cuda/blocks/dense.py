"""The dense feed-forward network on a GPU."""

from cudarun.cuda.blocks.base import Builder, Cost, Workload, matmul_cost
from cudarun.cuda.launchers.feed_forward import FeedForward
from cudarun.cuda.launchers.matmul import Epilogue
from cudarun.cuda.launchers.residual import Norm
from cudarun.cuda.tables import Tables
from cudarun.model.blocks.dense import DenseSpec


class Dense:
    routing = None

    def __init__(self, spec: DenseSpec, builder: Builder) -> None:
        gate_up = builder.matrix("gate_up", "gate", alternating_with="up")
        down = builder.matrix("down", "down")
        self._residual = builder.residual
        self._norm = builder.norm("mlp_norm", gate_up)
        self._network = FeedForward(
            builder.kernels,
            gate_up,
            down,
            builder.hidden(down),
            Epilogue.ACCUMULATE,
            builder.config.residual_scale,
        )

    def __call__(self, tables: Tables, next_norm: Norm) -> None:
        self._residual.normalize(self._norm, tables.rows)
        self._network(self._residual.buffer, self._norm.output, tables.rows)
        self._residual.normalize(next_norm, tables.rows)

    def costs(self, workload: Workload) -> list[Cost]:
        return [matmul_cost(self._network.gate_up, workload), matmul_cost(self._network.down, workload)]
