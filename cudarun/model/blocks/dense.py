"""The SwiGLU feed-forward network that every token goes through."""

from dataclasses import dataclass

from cudarun.model.tensors import FileNames, TensorSpec


@dataclass(frozen=True)
class DenseSpec:
    width: int

    def tensors(self, hidden: int) -> list[TensorSpec]:
        matrices = [
            TensorSpec(name, shape, FileNames((f"mlp.{name}_proj.weight",), (f"ffn_{name}.weight",)))
            for name, shape in swiglu_shapes(self.width, hidden).items()
        ]
        return [mlp_norm(hidden), *matrices]

    def describe(self) -> tuple[str, str]:
        return "Feed-forward", f"width {self.width:,}"


def swiglu_shapes(width: int, hidden: int) -> dict[str, tuple[int, int]]:
    return {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}


def mlp_norm(hidden: int) -> TensorSpec:
    names = FileNames(("post_attention_layernorm.weight",), ("ffn_norm.weight", "post_attention_norm.weight"))
    return TensorSpec("mlp_norm", (hidden,), names, quantized=False, random_spread=None)
