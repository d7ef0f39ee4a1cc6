"""What a runner sees of a checkpoint: a ModelConfig and tensors under family-neutral names.

    name                       shape                              present
    embedding                  [vocab, hidden]
    head                       [vocab, hidden]                    unless config.tied_head
    final_norm                 [hidden]
  per layer:
    attention_norm, mlp_norm   [hidden]
    q, k, v                    [heads or kv_heads x head_size, hidden]
    q_bias, k_bias, v_bias     [heads or kv_heads x head_size]    config.qkv_bias
    q_norm, k_norm             [head_size]                        config.qk_norm
    out                        [hidden, heads x head_size]
    router                     [experts, hidden]                  sparse layers
    gate, up                   [width, hidden]                    per expert in sparse layers
    down                       [hidden, width]                    per expert in sparse layers

The rows of q and k always pair dimension i with i + head_size / 2 for RoPE.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from cudarun.model.config import ModelConfig

Q8_BLOCK = 32
Q8_0 = np.dtype([("scale", "<f2"), ("values", "i1", (Q8_BLOCK,))])


@dataclass(frozen=True)
class RandomMatrix:
    """Stands for zero-mean random weights, which a runner draws where it keeps them."""

    shape: tuple[int, int]
    std: float
    seed: int


# float32, float16 or bfloat16 [rows, columns], or Q8_0 [rows, columns / 32]. C-contiguous, and a
# read-only view of the mapped file wherever no conversion is needed.
Matrix = NDArray[Any] | RandomMatrix


class Weights(Protocol):
    """Tensors are read on demand, and their shapes are already checked against the config."""

    @property
    def config(self) -> ModelConfig: ...

    def matrix(self, name: str, layer: int | None = None, expert: int | None = None) -> Matrix:
        """A matrix that runners quantise, in its stored precision."""

    def floats(self, name: str, layer: int | None = None) -> NDArray[np.float32]:
        """A tensor that stays in float32: a norm, a bias or a router."""
