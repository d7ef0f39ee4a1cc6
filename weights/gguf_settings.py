"""A model's settings as llama.cpp reads them from a GGUF."""

from typing import Any

import numpy as np

from cudarun.checkpoint.families import FAMILIES
from cudarun.checkpoint.gguf_model import KEYS
from cudarun.errors import CheckpointError
from cudarun.model.blocks.attention import AttentionSpec
from cudarun.model.blocks.delta_net import DeltaNetSpec
from cudarun.model.blocks.experts import ExpertsSpec
from cudarun.model.config import ModelConfig

WRITTEN_FAMILIES = ("qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe")


def gguf_settings(config: ModelConfig, dense_width: int | None) -> dict[str, Any]:
    """Under GGUF's keys, less the architecture's name."""
    attention = next(layer.mixer for layer in config.layers if isinstance(layer.mixer, AttentionSpec))
    frequencies = attention.rope.frequencies
    turned = 2 * len(frequencies)
    theta = float(f"{frequencies[-1] ** (turned / (2 - turned)):.5g}")
    plain = theta ** -(np.arange(0, turned, 2) / turned)
    if config.family not in WRITTEN_FAMILIES or not np.allclose(frequencies, plain, 1e-4, 0):
        raise CheckpointError(f"this script writes {', '.join(WRITTEN_FAMILIES)} models without RoPE scaling")
    renormalized = [block for block in config.expert_blocks if block.renormalize]
    if config.family == "qwen3_moe" and len(renormalized) < len(config.layers):
        raise CheckpointError("llama.cpp's Qwen3-MoE needs norm_topk_prob, and experts in every layer")
    settings = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "num_hidden_layers": len(config.layers),
        "intermediate_size": dense_width,
        "max_position_embeddings": config.max_context,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_size,
        "rms_norm_eps": config.norm_epsilon,
        "rope_theta": theta,
    }
    if isinstance(mlp := config.layers[0].mlp, ExpertsSpec):
        settings |= {"num_experts": mlp.experts, "num_experts_per_tok": mlp.top_k}
        settings |= {"moe_intermediate_size": mlp.width, "shared_expert_intermediate_size": mlp.shared_width}
    stated = {KEYS[key]: value for key, value in settings.items() if value}
    stated["attention.value_length"] = attention.head_size
    if FAMILIES[config.family].hybrid:
        stated |= _hybrid_settings(config, len(frequencies))
    return stated


def _hybrid_settings(config: ModelConfig, pairs: int) -> dict[str, Any]:
    delta_net = config.layers[0].mixer
    attends = [isinstance(layer.mixer, AttentionSpec) for layer in config.layers]
    interval = attends.index(True) + 1
    is_regular = attends == [(layer + 1) % interval == 0 for layer in range(len(attends))]
    if not isinstance(delta_net, DeltaNetSpec) or not is_regular:
        raise CheckpointError(
            "this script needs layer_types to have DeltaNet, with attention at a fixed interval"
        )
    return {
        KEYS["full_attention_interval"]: interval,
        KEYS["linear_conv_kernel_dim"]: delta_net.taps,
        KEYS["linear_key_head_dim"]: delta_net.key_size,
        KEYS["linear_num_key_heads"]: delta_net.key_heads,
        KEYS["linear_num_value_heads"]: delta_net.value_heads,
        "ssm.inner_size": delta_net.value_columns,
        "rope.dimension_count": 2 * pairs,
        # The pairs take turns among time, rows and columns; the fourth section is unused.
        "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
    }
