"""One description for every model family."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class ModelConfig:
    """The numbers that define a forward pass. A family is a way to fill these in."""

    family: str
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_size: int  # width of a dense layer's feed-forward network
    max_context: int
    norm_epsilon: float
    attention_scale: float  # multiplies q . k
    # Radians per position for each pair (i, i + head_size / 2), with any RoPE scaling applied.
    rope_frequencies: tuple[float, ...]
    rope_magnitude: float = 1.0  # multiplies cos and sin (YaRN)
    qk_norm: bool = False
    qkv_bias: bool = False
    tied_head: bool = False
    experts: int = 0
    experts_per_token: int = 0
    expert_size: int = 0
    sparse_layers: frozenset[int] = frozenset()
    renormalize_gates: bool = True  # otherwise gates are the softmax over all experts
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies both branches before they join the residual stream
    logit_scale: float = 1.0  # multiplies the head's output
    eos_token_ids: frozenset[int] = frozenset()


def rope_angles(frequencies: ArrayLike, positions: ArrayLike, magnitude: float = 1.0) -> NDArray[np.float32]:
    """[positions, pairs, (cos, sin)]. The angle is rounded to float32, as in transformers."""
    angles = np.outer(np.asarray(positions, np.float32), np.asarray(frequencies, np.float32))
    waves: NDArray[np.float32] = np.stack([np.cos(angles), np.sin(angles)], -1) * np.float32(magnitude)
    return waves
