"""Opens a GGUF model, by reading its metadata as the config.json that it was made from."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cudarun.checkpoint.families import DEFAULT_ROPE_THETA, FAMILIES, model_config
from cudarun.checkpoint.gguf_file import read_gguf
from cudarun.checkpoint.settings import Settings
from cudarun.checkpoint.stored import StoredTensor
from cudarun.checkpoint.weights import Checkpoint, Names, find_parts, random_parts
from cudarun.errors import CheckpointError
from cudarun.model.config import ModelConfig

ARCHITECTURES = {
    "llama": "llama",  # Mistral too, and with experts, Mixtral
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "granitemoe": "granitemoe",
}
_ADJACENT_PAIRS = ("llama", "granitemoe")
_BLOCK = "blk.{layer}."
_GATE_UP = (_BLOCK + "ffn_gate_up_exps.weight",)
NAMES: Names = {
    "embedding": ("token_embd.weight",),
    "head": ("output.weight",),
    "final_norm": ("output_norm.weight",),
    "attention_norm": (_BLOCK + "attn_norm.weight",),
    "mlp_norm": (_BLOCK + "ffn_norm.weight",),
    **{name: (f"{_BLOCK}attn_{name}.weight", _BLOCK + "attn_qkv.weight") for name in "qkv"},
    **{f"{name}_bias": (f"{_BLOCK}attn_{name}.bias", _BLOCK + "attn_qkv.bias") for name in "qkv"},
    **{f"{name}_norm": (f"{_BLOCK}attn_{name}_norm.weight",) for name in "qk"},
    "out": (_BLOCK + "attn_output.weight",),
    "router": (_BLOCK + "ffn_gate_inp.weight",),
    **{name: (f"{_BLOCK}ffn_{name}.weight",) for name in ("gate", "up", "down")},
    **{
        f"expert_{name}": (f"{_BLOCK}ffn_{name}_exps.weight", f"{_BLOCK}ffn_{name}.{{expert}}.weight", *fused)
        for name, fused in (("gate", _GATE_UP), ("up", _GATE_UP), ("down", ()))
    },
}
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
}
_ROPE_KEYS = {
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attn_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
# Settings that change the result, and the values at which they do not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "expert_gating_func": (1, 0),
    "expert_group_count": (1, 0),
    "expert_weights_scale": (1, 0),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1, -1),
    "rope.scaling.yarn_log_multiplier": (0,),
}


def open_gguf(path: Path, name: str, random_weights: bool) -> Checkpoint:
    metadata, tensors = read_gguf(path)
    stated = Settings(path, metadata)
    architecture = stated.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
        raise stated.refuse("general.architecture", f"cudarun supports {', '.join(ARCHITECTURES)}")
    config = model_config(_as_config_json(stated, architecture, tensors))
    for key, neutral in _NEUTRAL.items():
        stated.choice(f"{architecture}.{key}", *neutral)
    if stated.get("prism.hadamard.version"):
        raise stated.refuse("prism.hadamard.version", "cudarun cannot run weights that are stored rotated")
    if architecture != "granitemoe":
        for key in FAMILIES["granitemoe"].reads:
            stated.choice(f"{architecture}.{KEYS[key]}", 0)
    for key in ("rope.dimension_count", "attention.value_length"):
        stated.choice(f"{architecture}.{key}", config.head_size)
    if divisors := tensors.pop("rope_freqs.weight", None):
        config = _with_rope_divisors(config, divisors)
    parts = random_parts(config) if random_weights else find_parts(config, tensors, NAMES, path)
    return Checkpoint(name, config, parts, None, metadata, architecture in _ADJACENT_PAIRS)


def _as_config_json(stated: Settings, architecture: str, tensors: dict[str, StoredTensor]) -> Settings:
    labels = {key: f"{architecture}.{own}" for key, own in (KEYS | _ROPE_KEYS).items()}
    values = {key: stated.get(labels[key]) for key in KEYS}
    rope = {key: stated.get(labels[key]) or None for key in _ROPE_KEYS}
    rope["factor"] = rope["factor"] or stated.get(f"{architecture}.rope.scale_linear") or 1.0
    rope["truncate"] = stated.flag(f"{architecture}.rope.scaling.yarn_truncate", True)
    scaling = stated.choice(f"{architecture}.rope.scaling.type", "linear", "yarn", "none")
    family = ARCHITECTURES[architecture]
    window = values["sliding_window"] or None
    if family == "llama":
        family = "mixtral" if values["num_experts"] else "mistral" if window else "llama"
    if (embedding := NAMES["embedding"][0]) not in tensors:
        raise CheckpointError(f"{stated.file} lacks the tensor {embedding}")
    ends = [stated.integers(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom")]
    # An absent key stays as null, which overrides transformers' default for the family.
    values |= {
        "model_type": family,
        "vocab_size": tensors[embedding].shape[0],
        "rope_theta": stated.get(labels["rope_theta"], DEFAULT_ROPE_THETA),
        "rope_scaling": None if scaling == "none" else {"rope_type": scaling, **rope},
        "sliding_window": window,
        "use_sliding_window": True,
        "max_window_layers": 0,
        "tie_word_embeddings": NAMES["head"][0] not in tensors,
        "eos_token_id": [token for tokens in ends for token in tokens],
    }
    return Settings(stated.file, values, labels)


def _with_rope_divisors(config: ModelConfig, divisors: StoredTensor) -> ModelConfig:
    """GGUF stores Llama 3's scaling as a divisor for each frequency."""
    pairs = len(config.rope_frequencies)
    if divisors.shape != (pairs,) or divisors.array.dtype.kind != "f" or not (divisors.array > 0).all():
        raise CheckpointError(f"{divisors.file}: rope_freqs.weight must hold {pairs} positive floats")
    frequencies = np.array(config.rope_frequencies, np.float32) / divisors.array
    return replace(config, rope_frequencies=tuple(frequencies.tolist()))
