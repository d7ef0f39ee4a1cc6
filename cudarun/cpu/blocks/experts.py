"""A mixture of experts in NumPy."""

import numpy as np

from cudarun.cpu.blocks.activations import sigmoid
from cudarun.cpu.blocks.base import Builder, Pass, softmax
from cudarun.cpu.blocks.dense import MATRICES, swiglu
from cudarun.model.blocks.experts import ExpertsSpec
from cudarun.protocol import Floats, Ints


class Experts:
    def __init__(self, spec: ExpertsSpec, builder: Builder) -> None:
        self._spec = spec
        self._norm = builder.norm("mlp_norm")
        self._router = builder.tensor("router")
        self._experts = [
            [builder.tensor(name, expert) for name in MATRICES] for expert in range(spec.experts)
        ]
        if spec.shared_width:
            self._shared_router = builder.tensor("shared_router")
            self._shared_expert = [builder.tensor(f"shared_{name}") for name in MATRICES]

    def __call__(self, residual: Floats, rows: Pass) -> Floats:
        x = self._norm(residual)
        choices, gates = rows.routing = route(x @ self._router.T, self._spec)
        total = np.zeros_like(x)
        for expert in np.unique(choices):  # each runs once, on all the rows that chose it
            members, ranks = np.nonzero(choices == expert)
            total[members] += gates[members, ranks, None] * swiglu(x[members], *self._experts[expert])
        if self._spec.shared_width:
            total += sigmoid(x @ self._shared_router)[:, None] * swiglu(x, *self._shared_expert)
        return total


def route(scores: Floats, spec: ExpertsSpec) -> tuple[Ints, Floats]:
    """Each row's best experts, with ties to the lower index, and their gates."""
    experts = np.argsort(-scores, axis=-1, kind="stable")[:, : spec.top_k]
    gates = np.take_along_axis(softmax(scores), experts, axis=-1)
    if spec.renormalize:
        gates /= gates.sum(axis=-1, keepdims=True)
    return experts.astype(np.int32), gates
