"""A mixture of experts in NumPy."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cudarun.cpu.blocks.activations import sigmoid
from cudarun.cpu.blocks.base import Builder, Pass, softmax
from cudarun.cpu.blocks.dense import Network
from cudarun.model.blocks.experts import ExpertsSpec
from cudarun.protocol import Floats, Ints


class Experts:
    def __init__(self, spec: ExpertsSpec, builder: Builder) -> None:
        self._spec = spec
        self._norm = builder.norm("mlp_norm")
        self._router = builder.tensor("router")
        self._router_bias = builder.tensor("router_bias") if spec.biases else 0.0
        self._experts = [Network.build(builder, spec.activation, expert) for expert in range(spec.experts)]
        if spec.biases:
            biases = zip(
                self._experts, builder.tensor("gate_up_bias"), builder.tensor("down_bias"), strict=True
            )
            self._experts = [
                replace(network, gate_bias=gate_up[0::2], up_bias=gate_up[1::2], down_bias=down)
                for network, gate_up, down in biases
            ]
        if spec.shared_width:
            self._shared_router = builder.tensor("shared_router")
            self._shared_expert = Network.build(builder, spec.activation, prefix="shared_")

    def __call__(self, residual: Floats, rows: Pass) -> Floats:
        x = self._norm(residual)
        rows.routing = route(x @ self._router.T + self._router_bias, self._spec)
        total = mix(self._experts, x, *rows.routing)
        if self._spec.shared_width:
            total += sigmoid(x @ self._shared_router)[:, None] * self._shared_expert(x)
        return total


def mix(experts: Sequence[Network], x: Floats, choices: Ints, gates: Floats) -> Floats:
    total = np.zeros_like(x)
    for expert in np.unique(choices):  # each runs once, on all the rows that chose it
        members, ranks = np.nonzero(choices == expert)
        total[members] += gates[members, ranks, None] * experts[expert](x[members])
    return total


def route(scores: Floats, spec: ExpertsSpec) -> tuple[Ints, Floats]:
    """Each row's best experts, with ties to the lower index, and their gates."""
    experts = np.argsort(-scores, axis=-1, kind="stable")[:, : spec.top_k]
    gates = np.take_along_axis(softmax(scores), experts, axis=-1)
    if spec.renormalize:
        gates /= gates.sum(axis=-1, keepdims=True)
    return experts.astype(np.int32), gates
