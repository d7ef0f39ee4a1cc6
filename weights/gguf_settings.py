"""A model's settings as llama.cpp reads them from a GGUF."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudarun.checkpoint.families import FAMILIES
from cudarun.checkpoint.gemma_gguf import GEMMA_KEYS
from cudarun.checkpoint.gguf_model import KEYS
from cudarun.checkpoint.settings import Settings
from cudarun.checkpoint.windowed_gguf import PATTERN_KEY
from cudarun.errors import CheckpointError
from cudarun.model.blocks.attention import AttentionSpec
from cudarun.model.blocks.delta_net import DeltaNetSpec
from cudarun.model.blocks.experts import ExpertsSpec
from cudarun.model.config import ModelConfig
from cudarun.model.rope import Rope

WRITTEN_FAMILIES = ("qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "gpt_oss", "gemma4")
_STOPPING_DIVISOR = 1e30


def gguf_settings(config: ModelConfig, stated: Settings) -> dict[str, Any]:
    """Under GGUF's keys, less the architecture's name. `stated` is the config.json of the text model."""
    if config.family not in WRITTEN_FAMILIES:
        raise CheckpointError(f"this script writes {', '.join(WRITTEN_FAMILIES)} models")
    *_, attention = (layer.mixer for layer in config.layers if isinstance(layer.mixer, AttentionSpec))
    renormalized = [block for block in config.expert_blocks if block.renormalize]
    if config.family == "qwen3_moe" and len(renormalized) < len(config.layers):
        raise CheckpointError("llama.cpp's Qwen3-MoE needs norm_topk_prob, and experts in every layer")
    settings = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "num_hidden_layers": len(config.layers),
        "intermediate_size": stated.get("intermediate_size"),
        "max_position_embeddings": config.max_context,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_size,
        "rms_norm_eps": config.norm_epsilon,
    }
    if isinstance(mlp := config.layers[0].mlp, ExpertsSpec):
        settings |= {"num_experts": mlp.experts, "num_experts_per_tok": mlp.top_k}
        settings |= {"moe_intermediate_size": mlp.width, "shared_expert_intermediate_size": mlp.shared_width}
    written = {KEYS[key]: value for key, value in settings.items() if value}
    written["attention.value_length"] = attention.head_size
    if config.family == "gpt_oss":
        return written | _window_settings(config) | _yarn_settings(stated)
    written[KEYS["rope_theta"]] = _theta(attention.rope)
    if config.family == "gemma4":
        written |= _window_settings(config) | _gemma_settings(config)
    if FAMILIES[config.family].hybrid:
        written |= _hybrid_settings(config, len(attention.rope.frequencies))
    return written


def rope_divisors(attention: AttentionSpec) -> NDArray[np.float32]:
    """The tensor with which a GGUF stops the pairs that do not turn in Gemma's global layers."""
    return np.where(attention.rope.frequencies, 1, _STOPPING_DIVISOR).astype(np.float32)


def _theta(rope: Rope) -> float:
    frequencies = np.trim_zeros(np.array(rope.frequencies), "b")
    exponents = np.arange(len(frequencies)) / len(rope.frequencies)
    theta = float(f"{frequencies[-1] ** (-1 / exponents[-1]):.5g}")
    if not np.allclose(frequencies, theta**-exponents, 1e-4, 0):
        raise CheckpointError("this script writes this family without RoPE scaling")
    return theta


def _window_settings(config: ModelConfig) -> dict[str, Any]:
    windows = [layer.mixer.window for layer in config.layers]
    if not any(windows):
        raise CheckpointError(f"llama.cpp's {config.family} needs a layer with a sliding window")
    return {KEYS["sliding_window"]: max(filter(None, windows)), PATTERN_KEY: list(map(bool, windows))}


def _yarn_settings(stated: Settings) -> dict[str, Any]:
    rope = stated.section("rope_scaling" if stated.get("rope_scaling") else "rope_parameters")
    rope.choice("rope_type", "yarn")
    rope.choice("attention_factor", None)
    return {
        KEYS["rope_theta"]: rope.number("rope_theta", stated.get("rope_theta")),
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": rope.number("factor"),
        "rope.scaling.original_context_length": rope.integer("original_max_position_embeddings"),
        "rope.scaling.yarn_beta_fast": rope.number("beta_fast", 32),
        "rope.scaling.yarn_beta_slow": rope.number("beta_slow", 1),
        "rope.scaling.yarn_truncate": rope.flag("truncate", True),
    }


def _gemma_settings(config: ModelConfig) -> dict[str, Any]:
    windowed = next(layer.mixer for layer in config.layers if layer.mixer.window)
    return {
        KEYS["num_key_value_heads"]: [layer.mixer.kv_heads for layer in config.layers],
        GEMMA_KEYS["head_dim"]: windowed.head_size,
        GEMMA_KEYS["final_logit_softcapping"]: config.logit_cap or 0.0,
        GEMMA_KEYS["hidden_size_per_layer_input"]: 0,
        "attention.value_length_swa": windowed.head_size,
        "rope.dimension_count": config.layers[-1].mixer.head_size,
        "rope.dimension_count_swa": windowed.head_size,
        "rope.freq_base_swa": _theta(windowed.rope),
    }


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
