"""The dense feed-forward network on a GPU."""

from cudarun.cuda.blocks.base import Builder, Cost, Workload, matmul_cost
from cudarun.cuda.blocks.post_norms import PostNorms, destination
from cudarun.cuda.launchers.feed_forward import FeedForward
from cudarun.cuda.launchers.layout import Rows
from cudarun.cuda.launchers.residual import Norm
from cudarun.cuda.tables import Tables
from cudarun.model.blocks.activation import Activation
from cudarun.model.blocks.dense import DenseSpec


class DenseNetwork:
    """The two matmuls, from the output of `norm` to the block's destination."""

    def __init__(self, builder: Builder, activation: Activation, post_norm: bool, prefix: str = "") -> None:
        gate_up = builder.matrix("gate_up", f"{prefix}gate", alternating_with=f"{prefix}up")
        down = builder.matrix("down", f"{prefix}down")
        self.norm = builder.norm("mlp_norm", gate_up)
        self._output, epilogue = destination(builder, post_norm)
        self._network = FeedForward(
            builder.kernels,
            gate_up,
            down,
            builder.hidden(gate_up, down),
            epilogue,
            builder.config.residual_scale,
            activation=activation,
        )

    def __call__(self, rows: Rows) -> None:
        self._network(self._output, self.norm.output, rows)

    def costs(self, workload: Workload) -> list[Cost]:
        return [matmul_cost(self._network.gate_up, workload), matmul_cost(self._network.down, workload)]


class Dense:
    routing = None

    def __init__(self, spec: DenseSpec, builder: Builder) -> None:
        self._network = DenseNetwork(builder, spec.activation, spec.post_norm)
        post_norms = PostNorms(builder) if spec.post_norm else None
        self._begin = post_norms.end_mixer if post_norms else builder.residual.normalize
        self._end = post_norms.end_mlp if post_norms else builder.residual.normalize

    def __call__(self, tables: Tables, next_norm: Norm) -> None:
        self._begin(self._network.norm, tables.rows)
        self._network(tables.rows)
        self._end(next_norm, tables.rows)

    def costs(self, workload: Workload) -> list[Cost]:
        return self._network.costs(workload)
