"""The dense feed-forward network in NumPy."""

from dataclasses import dataclass

from cudarun.cpu.blocks.activations import activate
from cudarun.cpu.blocks.base import Builder, Pass
from cudarun.model.blocks.activation import Activation
from cudarun.model.blocks.dense import DenseSpec
from cudarun.protocol import Floats


@dataclass(frozen=True)
class Network:
    """The feed-forward network of a dense layer or of one expert."""

    activation: Activation
    gate: Floats
    up: Floats
    down: Floats
    gate_bias: Floats | float = 0.0
    up_bias: Floats | float = 0.0
    down_bias: Floats | float = 0.0

    @classmethod
    def build(
        cls, builder: Builder, activation: Activation, expert: int | None = None, prefix: str = ""
    ) -> "Network":
        return cls(activation, *(builder.tensor(prefix + name, expert) for name in ("gate", "up", "down")))

    def __call__(self, x: Floats) -> Floats:
        hidden = activate(self.activation, x @ self.gate.T + self.gate_bias, x @ self.up.T + self.up_bias)
        return hidden @ self.down.T + self.down_bias


class Dense:
    def __init__(self, spec: DenseSpec, builder: Builder) -> None:
        self._norm = builder.norm("mlp_norm")
        self._network = Network.build(builder, spec.activation)
        self._post_norm = builder.norm("mlp_post_norm") if spec.post_norm else None

    def __call__(self, residual: Floats, rows: Pass) -> Floats:
        result = self._network(self._norm(residual))
        return self._post_norm(result) if self._post_norm else result
