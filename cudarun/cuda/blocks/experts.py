"""A mixture of experts on a GPU."""

from cudarun.cuda.blocks.base import Builder, Cost, Load, matmul_cost
from cudarun.cuda.launchers.layout import padded
from cudarun.cuda.launchers.matmul import Epilogue, matmul
from cudarun.cuda.launchers.residual import Mixture, Norm
from cudarun.cuda.launchers.routing import Routing, norm_and_route
from cudarun.cuda.tables import Tables
from cudarun.cuda.weights import pad_columns
from cudarun.model.blocks.experts import ExpertsSpec


class Experts:
    def __init__(self, spec: ExpertsSpec, builder: Builder) -> None:
        hidden = builder.config.hidden_size
        self._spec, self._kernels, self._residual = spec, builder.kernels, builder.residual
        self._gate_up = builder.matrix("experts gate_up", "gate", "up", interleaved=True)
        self._down = builder.matrix("experts down", "down")
        self._norm = builder.norm("mlp_norm", self._gate_up)
        # The router reads the residual stream itself, so it takes in the norm's weights.
        self._router = builder.floats(
            spec.experts * padded(hidden), lambda read: pad_columns(read("router") * read("mlp_norm"))
        )
        self.routing = builder.shared(
            spec, lambda: Routing.allocate(builder.allocate, spec.experts, spec.top_k, builder.max_rows)
        )
        self._hidden = builder.inputs("expert hidden", self._down, spec.top_k)
        outputs = builder.rows("expert outputs", hidden, spec.top_k)
        self._mixture = Mixture(outputs, self.routing.gates, spec.top_k, builder.config.residual_scale)

    def __call__(self, tables: Tables, next_norm: Norm) -> None:
        kernels, routing, rows = self._kernels, self.routing, tables.rows
        norm_and_route(self._residual, self._norm, self._router, routing, rows, self._spec.renormalize)
        matmul(
            kernels, self._hidden, self._gate_up, self._norm.output, rows, Epilogue.SWIGLU, routing=routing
        )
        matmul(kernels, self._mixture.outputs, self._down, self._hidden, rows, routing=routing)
        self._residual.normalize(next_norm, rows, adding=self._mixture)

    def costs(self, load: Load) -> list[Cost]:
        matmuls = [matmul_cost(matrix, load, self._spec.top_k) for matrix in (self._gate_up, self._down)]
        return [Cost("route", self._router.nbytes, 0), *matmuls]
