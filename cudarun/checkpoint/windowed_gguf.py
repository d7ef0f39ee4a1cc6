"""The settings of gpt-oss and Gemma 4 that a GGUF states in its own way, as config.json has them."""

from collections.abc import Collection
from typing import Any

from cudarun.checkpoint.attention import FULL_LAYER, SLIDING_LAYER, every_nth_is_full
from cudarun.checkpoint.settings import Settings
from cudarun.model.limits import MAX_LAYERS

PATTERN_KEY = "attention.sliding_window_pattern"
# The keys of Gemma's config.json, and GGUF's for them where other families have none or another.
GEMMA_KEYS = {
    "head_dim": "attention.key_length_swa",
    "global_head_dim": "attention.key_length",
    "top_k_experts": "expert_used_count",
    "final_logit_softcapping": "final_logit_softcapping",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "num_kv_shared_layers": "attention.shared_kv_layers",
}
_SLIDING_THETA = 10_000.0


def gpt_oss_settings(settings: Settings, stated: Settings) -> Settings:
    """`stated` is the file's metadata, and `settings` the part of it that all families share."""
    stated.choice("gpt-oss.rope.freq_base_swa", settings.get("rope_theta"))
    values = {
        "layer_types": _layer_types(settings, stated, f"gpt-oss.{PATTERN_KEY}", usual_interval=2),
        "intermediate_size": settings.get("moe_intermediate_size"),
    }
    labels = {"intermediate_size": settings.labels["moe_intermediate_size"]}
    return settings.updated(values, labels)


def gemma_settings(settings: Settings, stated: Settings, tensors: Collection[str]) -> Settings:
    """The global layers' RoPE turns every pair here. The file's divisors then stop most of them."""
    labels = {key: f"gemma4.{own}" for key, own in GEMMA_KEYS.items()}
    values: dict[str, Any] = {key: stated.get(own) for key, own in labels.items()}
    kinds = _layer_types(settings, stated, f"gemma4.{PATTERN_KEY}", usual_interval=6)
    if kinds[-1] != FULL_LAYER:
        raise stated.refuse(f"gemma4.{PATTERN_KEY}", "Gemma 4's last layer has no window")
    kv_heads = settings.integers("num_key_value_heads")
    kv_heads *= len(kinds) if len(kv_heads) == 1 else 1
    if len(kv_heads) != len(kinds):
        raise settings.refuse("num_key_value_heads", f"cudarun needs one for each of the {len(kinds)} layers")
    sizes = {
        SLIDING_LAYER: stated.integer(labels["head_dim"]),
        FULL_LAYER: stated.integer(labels["global_head_dim"]),
    }
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        stated.choice(f"gemma4.{key}", sizes[SLIDING_LAYER])
    values |= {
        "layer_types": kinds,
        "per_layer_config": {
            str(layer): {"head_dim": sizes[kind], "num_key_value_heads": kv_heads[layer]}
            for layer, kind in enumerate(kinds)
        },
        "rope_parameters": {
            SLIDING_LAYER: {"rope_theta": stated.number("gemma4.rope.freq_base_swa", _SLIDING_THETA)},
            FULL_LAYER: {"rope_theta": settings.get("rope_theta"), **settings.get("rope_scaling", {})},
        },
        "attention_k_eq_v": f"blk.{len(kinds) - 1}.attn_v.weight" not in tensors,
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in tensors,
    }
    return settings.updated(values, labels)


def _layer_types(settings: Settings, stated: Settings, key: str, usual_interval: int) -> list[str]:
    """The file says of each layer whether it slides, or gives the interval of those that do not."""
    layers, slides = settings.integer("num_hidden_layers", most=MAX_LAYERS), stated.get(key)
    if not isinstance(slides, list):
        return every_nth_is_full(stated.integer(key, usual_interval), layers)
    if len(slides) != layers or any(flag not in (False, True) for flag in slides):
        raise stated.refuse(key, f"cudarun needs true or false for each of the {layers} layers")
    return [SLIDING_LAYER if flag else FULL_LAYER for flag in slides]
