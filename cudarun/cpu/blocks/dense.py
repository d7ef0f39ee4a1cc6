"""The dense feed-forward network in NumPy."""

from cudarun.cpu.blocks.activations import silu
from cudarun.cpu.blocks.base import Builder, Pass
from cudarun.model.blocks.dense import DenseSpec
from cudarun.protocol import Floats

MATRICES = ("gate", "up", "down")


class Dense:
    def __init__(self, spec: DenseSpec, builder: Builder) -> None:
        self._norm = builder.norm("mlp_norm")
        self._matrices = [builder.tensor(name) for name in MATRICES]

    def __call__(self, residual: Floats, rows: Pass) -> Floats:
        return swiglu(self._norm(residual), *self._matrices)


def swiglu(x: Floats, gate: Floats, up: Floats, down: Floats) -> Floats:
    """The feed-forward network of a dense layer or of one expert."""
    return silu(x @ gate.T) * (x @ up.T) @ down.T
