"""Gemma 4's mixture of experts, with a dense network beside it."""

from dataclasses import dataclass, replace

from cudarun.model.blocks.dense import DenseSpec
from cudarun.model.blocks.experts import ExpertsSpec
from cudarun.model.tensors import TensorSpec, norm_tensor


@dataclass(frozen=True, kw_only=True)
class DenseAndExpertsSpec(ExpertsSpec):
    """For a row x of the residual stream, where each norm has weights of its own:

        gates = top_k(softmax(router @ router_norm(x) / sqrt(hidden))), renormalised, * expert_scales
        sparse = sum(gates * experts(experts_norm(x)))
        result = mlp_post_norm(dense_post_norm(dense(mlp_norm(x))) + experts_post_norm(sparse))

    The dense network's matrices are dense_gate, dense_up and dense_down.
    """

    dense_width: int

    def tensors(self, hidden: int) -> list[TensorSpec]:
        dense = DenseSpec(self.dense_width, self.activation, post_norm=True)
        return [
            *dense.norms(hidden),
            *(replace(matrix, name=f"dense_{matrix.name}") for matrix in dense.matrices(hidden)),
            norm_tensor(
                "dense_post_norm", hidden, "post_feedforward_layernorm_1.weight", "post_ffw_norm_1.weight"
            ),
            norm_tensor("router_norm", hidden, "router.scale", "ffn_gate_inp.scale"),
            norm_tensor("expert_scales", self.experts, "router.per_expert_scale", "ffn_down_exps.scale"),
            norm_tensor(
                "experts_norm", hidden, "pre_feedforward_layernorm_2.weight", "pre_ffw_norm_2.weight"
            ),
            *self.routed_tensors(hidden),
            norm_tensor(
                "experts_post_norm", hidden, "post_feedforward_layernorm_2.weight", "post_ffw_norm_2.weight"
            ),
        ]

    def describe(self) -> tuple[str, str]:
        label, summary = super().describe()
        return label, f"{summary}, beside a dense network of {self.dense_width:,}"
