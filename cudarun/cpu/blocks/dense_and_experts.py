"""A dense network beside a mixture of experts, in NumPy."""

from cudarun.cpu.blocks.base import Builder, Pass
from cudarun.cpu.blocks.dense import Network
from cudarun.cpu.blocks.experts import mix, route
from cudarun.model.blocks.dense_and_experts import DenseAndExpertsSpec
from cudarun.protocol import Floats


class DenseAndExperts:
    def __init__(self, spec: DenseAndExpertsSpec, builder: Builder) -> None:
        self._spec = spec
        self._dense_norm = builder.norm("mlp_norm")
        self._dense = Network.build(builder, spec.activation, prefix="dense_")
        self._dense_post_norm = builder.norm("dense_post_norm")
        self._router_norm = builder.norm("router_norm")
        self._router = builder.tensor("router")
        self._expert_scales = builder.tensor("expert_scales")
        self._experts_norm = builder.norm("experts_norm")
        self._experts = [Network.build(builder, spec.activation, expert) for expert in range(spec.experts)]
        self._experts_post_norm = builder.norm("experts_post_norm")
        self._post_norm = builder.norm("mlp_post_norm")

    def __call__(self, residual: Floats, rows: Pass) -> Floats:
        scores = self._router_norm(residual) @ self._router.T * residual.shape[1] ** -0.5
        choices, gates = route(scores, self._spec)
        rows.routing = choices, gates * self._expert_scales[choices]
        sparse = mix(self._experts, self._experts_norm(residual), *rows.routing)
        dense = self._dense(self._dense_norm(residual))
        return self._post_norm(self._dense_post_norm(dense) + self._experts_post_norm(sparse))
