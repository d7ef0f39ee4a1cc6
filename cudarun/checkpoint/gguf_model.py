"""Opens a GGUF model, by reading its metadata as the config.json that it was made from.

Here and in each family's module for GGUF, `stated` is the metadata under the architecture's name, by the rest
of its keys. `settings` is the part of it that all families share, by the keys of config.json.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cudarun.checkpoint import gemma_gguf, gpt_oss_gguf, hybrid_gguf
from cudarun.checkpoint.families import FAMILIES
from cudarun.checkpoint.gguf_file import read_gguf
from cudarun.checkpoint.model_config import DEFAULT_ROPE_THETA, model_config
from cudarun.checkpoint.settings import Settings
from cudarun.checkpoint.stored import StoredTensor, Tensors
from cudarun.checkpoint.weights import Checkpoint, Naming, locate_tensors, random_tensors
from cudarun.errors import CheckpointError
from cudarun.model.blocks.attention import AttentionSpec
from cudarun.model.config import EMBEDDING_NAMES, HEAD_NAMES, ModelConfig
from cudarun.model.rope import Rope

ARCHITECTURES = {
    "llama": "llama",  # Mistral too, and with experts, Mixtral
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen35": "qwen3_5",
    "qwen35moe": "qwen3_5_moe",
    "granitemoe": "granitemoe",
    "gpt-oss": "gpt_oss",
    "gemma4": "gemma4",
}


def _read_model(settings: Settings, stated: Settings, tensors: Tensors) -> tuple[ModelConfig, Tensors]:
    return model_config(settings), tensors


@dataclass(frozen=True)
class _Conventions:
    """What an architecture's files do in their own way."""

    # Gives the config, and the tensors as its blocks name and shape them.
    read_model: Callable[[Settings, Settings, Tensors], tuple[ModelConfig, Tensors]] = _read_model
    adjacent_pairs: bool = False  # q and k pair row 2i with 2i + 1 for RoPE
    truncates_yarn: bool = True  # unless the file says; the first that were published of gpt-oss do not say


_CONVENTIONS = {
    "llama": _Conventions(adjacent_pairs=True),
    "granitemoe": _Conventions(adjacent_pairs=True),
    "qwen35": _Conventions(hybrid_gguf.read_model),
    "qwen35moe": _Conventions(hybrid_gguf.read_model),
    "gpt-oss": _Conventions(gpt_oss_gguf.read_model, truncates_yarn=False),
    "gemma4": _Conventions(gemma_gguf.read_model),
}
_STOPPING_DIVISOR = 1e20  # one above this stands for a pair that does not turn
NAMING = Naming("gguf", layer_prefix="blk.{layer}.")
# The keys of config.json, and GGUF's for them after the architecture's name.
KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "rope_theta": "rope.freq_base",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "norm_topk_prob": "expert_weights_norm",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "full_attention_interval": "full_attention_interval",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_ROPE_KEYS = {
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attn_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
# A file may state these only if its family reads them.
_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
# Settings that change the result, and the values at which they do not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "expert_gating_func": (1, 0),
    "expert_group_count": (1, 0),
    "expert_weights_scale": (1, 0),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1, -1),
    "rope.scaling.yarn_log_multiplier": (0,),
}


def open_gguf(path: Path, name: str, random_weights: bool) -> Checkpoint:
    metadata, tensors = read_gguf(path)
    header = Settings(path, metadata)
    architecture = header.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
        raise header.refuse("general.architecture", f"cudarun supports {', '.join(ARCHITECTURES)}")
    conventions = _CONVENTIONS.get(architecture, _Conventions())
    stated = header.under(f"{architecture}.")
    settings = _as_config_json(header, stated, ARCHITECTURES[architecture], conventions, tensors)
    config, tensors = conventions.read_model(settings, stated, tensors)
    _refuse_unhonoured(header, stated, config)

    family = FAMILIES[config.family]
    if not family.hybrid and (divisors := tensors.pop("rope_freqs.weight", None)):
        config = _with_divided_frequencies(config, divisors, family.windows_have_own_rope)
    elif family.windows_have_own_rope:
        raise CheckpointError(f"{path} lacks the tensor rope_freqs.weight")
    sources = random_tensors(config) if random_weights else locate_tensors(config, tensors, NAMING, path)
    interleaved_head_size = _last_attention(config).head_size if conventions.adjacent_pairs else None
    checkpoint = Checkpoint(name, config, sources, None, metadata, interleaved_head_size)
    return hybrid_gguf.restore_values(checkpoint) if family.hybrid and not random_weights else checkpoint


def _as_config_json(
    header: Settings, stated: Settings, family: str, conventions: _Conventions, tensors: Tensors
) -> Settings:
    """An absent key stays as null, which overrides transformers' default for the family."""
    settings, scaling = stated.renamed(KEYS), stated.renamed(_ROPE_KEYS)
    rope = {key: value or None for key, value in scaling.values.items()}
    rope["factor"] = rope["factor"] or stated.get("rope.scale_linear") or 1.0
    rope["truncate"] = stated.flag("rope.scaling.yarn_truncate", conventions.truncates_yarn)
    rope["rope_type"] = stated.choice("rope.scaling.type", "linear", "yarn", "none")
    window = settings.get("sliding_window") or None
    if family == "llama":
        family = "mixtral" if settings.get("num_experts") else "mistral" if window else "llama"
    if (embedding := EMBEDDING_NAMES.gguf[0]) not in tensors:
        raise CheckpointError(f"{stated.file} lacks the tensor {embedding}")
    ends = [header.integers(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom")]
    values = {
        "model_type": family,
        "vocab_size": tensors[embedding].shape[0],
        "rope_theta": settings.get("rope_theta", DEFAULT_ROPE_THETA),
        "rope_scaling": None if rope["rope_type"] == "none" else rope,
        "rope_parameters": None,
        "sliding_window": window,
        "use_sliding_window": True,
        "max_window_layers": 0,
        "tie_word_embeddings": HEAD_NAMES.gguf[0] not in tensors,
        "eos_token_id": [token for tokens in ends for token in tokens],
    }
    return settings.updated(values, scaling.labels)


def _refuse_unhonoured(header: Settings, stated: Settings, config: ModelConfig) -> None:
    """Raises if the file states a setting that changes the result, and that the config does not have."""
    stated.choice("final_logit_softcapping", config.logit_cap or 0)
    for key, neutral in _NEUTRAL.items():
        stated.choice(key, *neutral)
    if header.get("prism.hadamard.version"):
        raise header.refuse("prism.hadamard.version", "cudarun cannot run weights that are stored rotated")
    for key in _MULTIPLIERS:
        if key not in FAMILIES[config.family].reads:
            stated.choice(KEYS[key], 0)
    attention = _last_attention(config)
    stated.choice("rope.dimension_count", 2 * len(attention.rope.frequencies))
    stated.choice("attention.value_length", attention.head_size)


def _last_attention(config: ModelConfig) -> AttentionSpec:
    """The one that GGUF's usual keys describe. Only Gemma's windowed layers have other heads."""
    return next(layer.mixer for layer in reversed(config.layers) if isinstance(layer.mixer, AttentionSpec))


def _with_divided_frequencies(config: ModelConfig, divisors: StoredTensor, skip_windows: bool) -> ModelConfig:
    """GGUF has a divisor for each frequency: for Llama 3's scaling, and for Gemma's global layers."""
    layers = []
    for layer in config.layers:
        mixer = layer.mixer
        if isinstance(mixer, AttentionSpec) and not (skip_windows and mixer.window):
            mixer = replace(mixer, rope=_divide_frequencies(mixer.rope, divisors))
        layers.append(layer._replace(mixer=mixer))
    return replace(config, layers=tuple(layers))


def _divide_frequencies(rope: Rope, divisors: StoredTensor) -> Rope:
    pairs = len(rope.frequencies)
    if divisors.shape != (pairs,) or divisors.array.dtype.kind != "f" or not (divisors.array > 0).all():
        raise CheckpointError(f"{divisors.file}: rope_freqs.weight must hold {pairs} positive floats")
    frequencies = np.array(rope.frequencies, np.float32) / divisors.array
    frequencies[divisors.array.astype(np.float32) > _STOPPING_DIVISOR] = 0
    return replace(rope, frequencies=tuple(frequencies.tolist()))
