"""Causal attention with grouped queries and RoPE."""

from dataclasses import dataclass

from cudarun.model.rope import Rope
from cudarun.model.tensors import QUIET_SPREAD, FileNames, TensorSpec, norm_tensor


@dataclass(frozen=True)
class AttentionSpec:
    """Its state is paged: a key and a value for every position.

    With n = len(rope.frequencies), RoPE turns the first 2n dimensions of a head, and leaves the others.
    Runners see those rows of q and k paired as (i, i + n), whatever the file's order.

    With an output gate, each head has 2 * head_size rows of q: its query, then its gate. The gate's
    sigmoid multiplies the head's result, before `out`.
    """

    heads: int
    kv_heads: int
    head_size: int
    scale: float  # multiplies q . k
    rope: Rope
    qk_norm: bool = False
    qkv_bias: bool = False
    output_gate: bool = False

    def tensors(self, hidden: int) -> list[TensorSpec]:
        size = self.head_size
        query_rows = self.heads * size * (2 if self.output_gate else 1)
        rows = {"q": query_rows, "k": self.kv_heads * size, "v": self.kv_heads * size}
        out_names = FileNames(("self_attn.o_proj.weight",), ("attn_output.weight",))
        tensors = [
            *(TensorSpec(name, (rows[name], hidden), _projection(name, "weight")) for name in "qkv"),
            TensorSpec("out", (hidden, self.heads * size), out_names, random_spread=QUIET_SPREAD),
            norm_tensor("attention_norm", hidden, "input_layernorm.weight", "attn_norm.weight"),
        ]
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
