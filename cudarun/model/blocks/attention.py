"""Causal attention with grouped queries and RoPE."""

from dataclasses import dataclass

from cudarun.model.rope import Rope
from cudarun.model.tensors import QUIET_SPREAD, FileNames, TensorSpec, norm_tensor

_SINKS = FileNames(("self_attn.sinks",), ("attn_sinks.weight",))


@dataclass(frozen=True)
class AttentionSpec:
    """Its state is paged: a key and a value for every position.

    With n = len(rope.frequencies), RoPE turns the first 2n dimensions of a head, and leaves the others.
    Runners see those rows of q and k paired as (i, i + n), whatever the file's order.

    With an output gate, each head has 2 * head_size rows of q: its query, then its gate. The gate's
    sigmoid multiplies the head's result, before `out`.

    A sink is one more score in a head's softmax, which `scale` does not multiply and which has no value.
    It takes a share of the mass, so that the head can attend to nothing.
    """

    heads: int
    kv_heads: int
    head_size: int
    scale: float  # multiplies q . k
    rope: Rope
    qk_norm: bool = False
    qkv_bias: bool = False
    output_gate: bool = False
    window: int | None = None  # how many positions a row sees, its own among them; None for all
    sinks: bool = False
    values_from_keys: bool = False  # there is no matrix v: the values are k's result, before norm and RoPE
    value_norm: bool = False  # an RMSNorm without weights, over each head of values
    out_bias: bool = False
    post_norm: bool = False  # an RMSNorm of the block's result, before it joins the residual stream

    @property
    def projections(self) -> str:
        """The names of the matrices that read the block's normalised rows."""
        return "qk" if self.values_from_keys else "qkv"

    def tensors(self, hidden: int) -> list[TensorSpec]:
        size = self.head_size
        query_rows = self.heads * size * (2 if self.output_gate else 1)
        rows = {name: query_rows if name == "q" else self.kv_heads * size for name in self.projections}
        tensors = [
            *(TensorSpec(name, (rows[name], hidden), _projection(name, "weight")) for name in rows),
            TensorSpec("out", (hidden, self.heads * size), _output("weight"), random_spread=QUIET_SPREAD),
            norm_tensor("attention_norm", hidden, "input_layernorm.weight", "attn_norm.weight"),
        ]
        if self.qkv_bias:
            tensors += [
                TensorSpec(f"{name}_bias", (rows[name],), _projection(name, "bias"), quantized=False)
                for name in rows
            ]
        if self.qk_norm:
            tensors += [
                norm_tensor(f"{name}_norm", size, f"self_attn.{name}_norm.weight", f"attn_{name}_norm.weight")
                for name in "qk"
            ]
        if self.sinks:
            tensors.append(TensorSpec("sinks", (self.heads,), _SINKS, quantized=False))
        if self.out_bias:
            tensors.append(
                TensorSpec(
                    "out_bias", (hidden,), _output("bias"), quantized=False, random_spread=QUIET_SPREAD
                )
            )
        if self.post_norm:
            names = "post_attention_layernorm.weight", "post_attention_norm.weight"
            tensors.append(norm_tensor("attention_post_norm", hidden, *names))
        return tensors

    def describe(self) -> tuple[str, str]:
        summary = f"{self.heads} heads of {self.head_size}, {self.kv_heads} KV heads"
        return (
            ("Windowed attention", f"{summary}, the last {self.window:,} tokens")
            if self.window
            else ("Attention", summary)
        )


def _output(suffix: str) -> FileNames:
    return FileNames((f"self_attn.o_proj.{suffix}",), (f"attn_output.{suffix}",))


def _projection(name: str, suffix: str) -> FileNames:
    return FileNames((f"self_attn.{name}_proj.{suffix}",), (f"attn_{name}.{suffix}", f"attn_qkv.{suffix}"))
