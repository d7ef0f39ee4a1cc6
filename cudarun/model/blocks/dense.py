"""The gated feed-forward network that every token goes through."""

from dataclasses import dataclass

from cudarun.model.blocks.activation import Activation
from cudarun.model.tensors import FileNames, TensorSpec, norm_tensor


@dataclass(frozen=True)
class DenseSpec:
    width: int
    activation: Activation = Activation.SWIGLU
    post_norm: bool = False  # an RMSNorm of the block's result, before it joins the residual stream

    def tensors(self, hidden: int) -> list[TensorSpec]:
        return [*self.norms(hidden), *self.matrices(hidden)]

    def norms(self, hidden: int) -> list[TensorSpec]:
        if not self.post_norm:
            return [mlp_norm(hidden)]
        return [
            norm_tensor("mlp_norm", hidden, "pre_feedforward_layernorm.weight", "ffn_norm.weight"),
            norm_tensor("mlp_post_norm", hidden, "post_feedforward_layernorm.weight", "post_ffw_norm.weight"),
        ]

    def matrices(self, hidden: int) -> list[TensorSpec]:
        return [
            TensorSpec(name, shape, FileNames((f"mlp.{name}_proj.weight",), (f"ffn_{name}.weight",)))
            for name, shape in swiglu_shapes(self.width, hidden).items()
        ]

    def describe(self) -> tuple[str, str]:
        return "Feed-forward", f"width {self.width:,}"


def swiglu_shapes(width: int, hidden: int) -> dict[str, tuple[int, int]]:
    return {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}


def mlp_norm(hidden: int) -> TensorSpec:
    names = FileNames(("post_attention_layernorm.weight",), ("ffn_norm.weight", "post_attention_norm.weight"))
    return TensorSpec("mlp_norm", (hidden,), names, quantized=False, random_spread=None)
