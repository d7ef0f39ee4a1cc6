"""How the GGUFs of Gemma 4 differ from those of other families."""

from collections.abc import Collection

from cudarun.checkpoint.attention import FULL_LAYER, SLIDING_LAYER
from cudarun.checkpoint.model_config import model_config
from cudarun.checkpoint.settings import Settings
from cudarun.checkpoint.stored import Tensors
from cudarun.checkpoint.windowed_gguf import PATTERN_KEY, read_window_pattern
from cudarun.model.config import ModelConfig

_SLIDING_THETA = 10_000.0
# The keys of Gemma's config.json, and GGUF's for them where other families have none or another.
GEMMA_KEYS = {
    "head_dim": "attention.key_length_swa",
    "global_head_dim": "attention.key_length",
    "top_k_experts": "expert_used_count",
    "final_logit_softcapping": "final_logit_softcapping",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "num_kv_shared_layers": "attention.shared_kv_layers",
}


def read_model(settings: Settings, stated: Settings, tensors: Tensors) -> tuple[ModelConfig, Tensors]:
    return model_config(_all_settings(settings, stated, tensors)), tensors


def _all_settings(settings: Settings, stated: Settings, tensors: Collection[str]) -> Settings:
    """The global layers' RoPE turns every pair here. The file's divisors then stop most of them."""
    kinds = read_window_pattern(settings, stated, usual_interval=6)
    if kinds[-1] != FULL_LAYER:
        raise stated.refuse(PATTERN_KEY, "Gemma 4's last layer has no window")
    kv_heads = settings.integers("num_key_value_heads")
    if len(kv_heads) == 1:
        kv_heads = kv_heads * len(kinds)
    if len(kv_heads) != len(kinds):
        raise settings.refuse("num_key_value_heads", f"cudarun needs one for each of the {len(kinds)} layers")
    own = stated.renamed(GEMMA_KEYS)
    sizes = {SLIDING_LAYER: own.integer("head_dim"), FULL_LAYER: own.integer("global_head_dim")}
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        stated.choice(key, sizes[SLIDING_LAYER])
    values = {
        **own.values,
        "layer_types": kinds,
        "per_layer_config": {
            str(layer): {"head_dim": sizes[kind], "num_key_value_heads": kv_heads[layer]}
            for layer, kind in enumerate(kinds)
        },
        "rope_parameters": {
            SLIDING_LAYER: {"rope_theta": stated.number("rope.freq_base_swa", _SLIDING_THETA)},
            FULL_LAYER: {"rope_theta": settings.get("rope_theta"), **settings.get("rope_scaling", {})},
        },
        "attention_k_eq_v": f"blk.{len(kinds) - 1}.attn_v.weight" not in tensors,
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in tensors,
    }
    return settings.updated(values, own.labels)
