"""Causal attention with grouped queries and RoPE."""

from dataclasses import dataclass, replace

from cudarun.model.rope import Rope
from cudarun.model.tensors import QUIET_SPREAD, FileNames, TensorSpec, norm_tensor


@dataclass(frozen=True)
class AttentionSpec:
    """Its state is paged: a key and a value for every position.

    Runners see the rows of q and k paired as (i, i + head_size / 2), whatever the file's order. RoPE
    turns the first `len(rope.frequencies)` pairs of a head, and leaves the others as they are.
    """

    heads: int
    kv_heads: int
    head_size: int
    scale: float  # multiplies q . k
    rope: Rope
    qk_norm: bool = False
    qkv_bias: bool = False
    output_gate: bool = False  # sigmoid(attention_gate @ x) multiplies the heads' results, before `out`

    def tensors(self, hidden: int) -> list[TensorSpec]:
        size = self.head_size
        rows = {"q": self.heads * size, "k": self.kv_heads * size, "v": self.kv_heads * size}
        out_names = FileNames(("self_attn.o_proj.weight",), ("attn_output.weight",))
        tensors = [
            *(TensorSpec(name, (rows[name], hidden), _projection(name, "weight")) for name in "qkv"),
            TensorSpec("out", (hidden, rows["q"]), out_names, random_spread=QUIET_SPREAD),
            norm_tensor("attention_norm", hidden, "input_layernorm.weight", "attn_norm.weight"),
        ]
        if self.output_gate:  # files keep it in q's tensor
            tensors.insert(1, replace(tensors[0], name="attention_gate"))
        if self.qkv_bias:
            tensors += [
                TensorSpec(f"{name}_bias", (rows[name],), _projection(name, "bias"), quantized=False)
                for name in "qkv"
            ]
        if self.qk_norm:
            tensors += [
                norm_tensor(f"{name}_norm", size, f"self_attn.{name}_norm.weight", f"attn_{name}_norm.weight")
                for name in "qk"
            ]
        return tensors

    def describe(self) -> tuple[str, str]:
        return "Attention", f"{self.heads} heads of {self.head_size}, {self.kv_heads} KV heads"


def _projection(name: str, suffix: str) -> FileNames:
    return FileNames((f"self_attn.{name}_proj.{suffix}",), (f"attn_{name}.{suffix}", f"attn_qkv.{suffix}"))
