"""Gated DeltaNet: a mixer that keeps a fixed-size memory of the sequence, in place of a KV cache."""

from dataclasses import dataclass

from cudarun.model.tensors import QUIET_SPREAD, FileNames, TensorSpec, norm_tensor

UNIT_EPSILON = 1e-6  # keeps a query or key of zero length finite; it is not the model's norm_epsilon
_CONVOLUTION_SPREAD = 0.5


@dataclass(frozen=True)
class DeltaNetSpec:
    """Its state belongs to a sequence, and starts at zero: each value head's memory, and the last
    `taps - 1` rows that entered the convolution.

    For a token whose normalised row is x:

        q, k, v = silu(convolve(delta_qkv @ x))        each channel alone; the last tap takes this token
        q, k = unit(q) / sqrt(key_size), unit(k)       unit(a) = a / sqrt(a . a + UNIT_EPSILON), by head
        strength = sigmoid(beta @ x)                   one number for each value head, as is the decay
        decay = exp(-decay_rate * softplus(alpha @ x + alpha_bias))

    Then, in each value head, with its memory [key_size, value_size]:

        memory *= decay
        memory += outer(k, strength * (v - k @ memory))
        result = head_norm(q @ memory) * silu(delta_gate @ x)

    `delta_out` multiplies the results. The value heads stay in the file's order, since the columns of a
    quantised `delta_out` cannot be moved; `key_head` gives the query and key that each of them uses.
    """

    key_heads: int
    value_heads: int  # a multiple of key_heads
    key_size: int
    value_size: int
    taps: int  # how many positions the convolution spans
    tiled_heads: bool = False  # GGUF's order of value heads, and not transformers'

    def key_head(self, value_head: int) -> int:
        if self.tiled_heads:
            return value_head % self.key_heads
        return value_head // (self.value_heads // self.key_heads)

    @property
    def key_columns(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_columns(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """Of the convolution: the query heads, the key heads, then the value heads."""
        return 2 * self.key_columns + self.value_columns

    def tensors(self, hidden: int) -> list[TensorSpec]:
        heads, values = self.value_heads, self.value_columns
        qkv = _names("in_proj_qkv.weight", "attn_qkv.weight", "attn_qkv_gate.weight")
        gate = _names("in_proj_z.weight", "attn_gate.weight", "attn_qkv_gate.weight")
        beta = _names("in_proj_b.weight", "ssm_beta.weight", "ssm_beta_alpha.weight")
        alpha = _names("in_proj_a.weight", "ssm_alpha.weight", "ssm_beta_alpha.weight")
        out = _names("out_proj.weight", "ssm_out.weight")
        convolution = _names("conv1d.weight", "ssm_conv1d.weight")
        return [
            norm_tensor("delta_norm", hidden, "input_layernorm.weight", "attn_norm.weight"),
            TensorSpec("delta_qkv", (self.channels, hidden), qkv),
            TensorSpec("delta_gate", (values, hidden), gate),
            TensorSpec("delta_out", (hidden, values), out, random_spread=QUIET_SPREAD),
            TensorSpec("beta", (heads, hidden), beta),
            TensorSpec("alpha", (heads, hidden), alpha),
            TensorSpec("alpha_bias", (heads,), _names("dt_bias", "ssm_dt.bias"), quantized=False),
            TensorSpec("decay_rate", (heads,), _names("A_log", "ssm_a"), quantized=False, random_spread=None),
            TensorSpec(
                "convolution",
                (self.channels, self.taps),
                convolution,
                quantized=False,
                random_spread=_CONVOLUTION_SPREAD,
            ),
            norm_tensor("head_norm", self.value_size, "linear_attn.norm.weight", "ssm_norm.weight"),
        ]

    def describe(self) -> tuple[str, str]:
        return "DeltaNet", f"{self.value_heads} heads of {self.value_size}, {self.key_heads} key heads"


def _names(transformers: str, *gguf: str) -> FileNames:
    return FileNames((f"linear_attn.{transformers}",), gguf)
