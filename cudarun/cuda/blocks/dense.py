"""The dense feed-forward network on a GPU."""

from cudarun.cuda.blocks.base import Builder, Cost, Load, matmul_cost
from cudarun.cuda.launchers.matmul import Epilogue, matmul
from cudarun.cuda.launchers.residual import Norm
from cudarun.cuda.tables import Tables
from cudarun.model.blocks.dense import DenseSpec


class Dense:
    routing = None

    def __init__(self, spec: DenseSpec, builder: Builder) -> None:
        self._kernels, self._residual = builder.kernels, builder.residual
        self._scale = builder.config.residual_scale
        self._gate_up = builder.matrix("gate_up", "gate", "up", interleaved=True)
        self._down = builder.matrix("down", "down")
        self._norm = builder.norm("mlp_norm", self._gate_up)
        self._hidden = builder.inputs("mlp hidden", self._down)

    def __call__(self, tables: Tables, next_norm: Norm) -> None:
        kernels, residual, rows = self._kernels, self._residual, tables.rows
        residual.normalize(self._norm, rows)
        matmul(kernels, self._hidden, self._gate_up, self._norm.output, rows, Epilogue.SWIGLU)
        matmul(
            kernels, residual.buffer, self._down, self._hidden, rows, Epilogue.ACCUMULATE, scale=self._scale
        )
        residual.normalize(next_norm, rows)

    def costs(self, load: Load) -> list[Cost]:
        return [matmul_cost(self._gate_up, load), matmul_cost(self._down, load)]
