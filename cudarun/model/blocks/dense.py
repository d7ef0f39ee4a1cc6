"""The SwiGLU feed-forward network that every token goes through."""

from dataclasses import dataclass

from cudarun.model.tensors import FileNames, TensorSpec, norm_tensor


@dataclass(frozen=True)
class DenseSpec:
    width: int

    def tensors(self, hidden: int) -> list[TensorSpec]:
        shapes = {"gate": (self.width, hidden), "up": (self.width, hidden), "down": (hidden, self.width)}
        matrices = [
            TensorSpec(name, shape, FileNames((f"mlp.{name}_proj.weight",), (f"ffn_{name}.weight",)))
            for name, shape in shapes.items()
        ]
        return [mlp_norm(hidden), *matrices]

    def describe(self) -> tuple[str, str]:
        return "Feed-forward", f"width {self.width:,}"


def mlp_norm(hidden: int) -> TensorSpec:
    return norm_tensor("mlp_norm", hidden, "post_attention_layernorm.weight", "ffn_norm.weight")
