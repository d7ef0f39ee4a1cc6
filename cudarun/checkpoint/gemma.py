"""The layers of Gemma 4, whose windowed and global attention each have their own heads and RoPE."""

from typing import Any

from cudarun.checkpoint.attention import FULL_LAYER, every_nth_is_full, read_heads, read_layer_types
from cudarun.checkpoint.rope import read_rope
from cudarun.checkpoint.settings import Settings
from cudarun.model.blocks import BlockSpec
from cudarun.model.blocks.activation import Activation
from cudarun.model.blocks.attention import AttentionSpec
from cudarun.model.blocks.dense import DenseSpec
from cudarun.model.blocks.dense_and_experts import DenseAndExpertsSpec
from cudarun.model.config import LayerSpec
from cudarun.model.limits import (
    MAX_EXPERTS,
    MAX_EXPERTS_PER_TOKEN,
    MAX_WIDTH,
    WIDE_HEAD_SIZE,
    WIDEST_HEAD_SIZE,
)

_USUAL_INTERVAL = 6
_LAYER_KEYS = ("head_dim", "num_key_value_heads")  # those that `per_layer_config` may set


def gemma_layers(settings: Settings, hidden: int, layers: int) -> list[LayerSpec]:
    if settings.get("hidden_size_per_layer_input"):
        raise settings.refuse(
            "hidden_size_per_layer_input",
            "cudarun cannot run per-layer embeddings, as Gemma 4 E2B and E4B have; it runs 26B-A4B and 31B",
        )
    settings.choice("num_kv_shared_layers", 0)
    settings.choice("hidden_activation", "gelu_pytorch_tanh")
    settings.choice("attention_bias", False)
    settings.choice("use_bidirectional_attention", None, "vision")  # text is causal with either
    kinds = read_layer_types(settings, every_nth_is_full(_USUAL_INTERVAL, layers))
    kinds = [*kinds[:-1], FULL_LAYER]  # as transformers insists
    mlp = _mlp(settings)
    return [
        LayerSpec(_attention(own, kind, hidden), mlp)
        for own, kind in zip(_settings_by_layer(settings, kinds), kinds, strict=True)
    ]


def _settings_by_layer(settings: Settings, kinds: list[str]) -> list[Settings]:
    """The releases have keys for all global layers. transformers saves a section for each layer instead."""
    if settings.get("per_layer_config") is None:
        keys = {"head_dim": "global_head_dim"}
        if settings.flag("attention_k_eq_v") and settings.get("num_global_key_value_heads") is not None:
            keys["num_key_value_heads"] = "num_global_key_value_heads"
        heads = settings.renamed(keys)
        of_global = settings.updated(heads.values, heads.labels)
        return [of_global if kind == FULL_LAYER else settings for kind in kinds]
    sections = settings.section("per_layer_config")
    numbers = {str(layer): layer for layer in range(len(kinds))}
    changes: list[dict[str, Any]] = [{} for _ in kinds]
    for key in sections.values:
        section, layer = sections.section(key), numbers.get(key.lstrip("0") or "0")
        if layer is None or not set(section.values) <= set(_LAYER_KEYS):
            raise settings.refuse(
                "per_layer_config", f"it may only give a layer its {' and '.join(_LAYER_KEYS)}"
            )
        changes[layer] = dict(section.values)
    return [settings.updated(own) for own in changes]


def _attention(settings: Settings, kind: str, hidden: int) -> AttentionSpec:
    heads, kv_heads, head_size = read_heads(settings, hidden, (WIDE_HEAD_SIZE, WIDEST_HEAD_SIZE))
    own_rope: dict[str, Any] = {"rope_theta": None, "rope_scaling": None}
    own_rope["rope_parameters"] = settings.section("rope_parameters").section(kind).values
    rope, _ = read_rope(settings.updated(own_rope), head_size, partial=False)
    return AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        scale=1.0,  # the weights of the norms of q and k include it
        rope=rope,
        qk_norm=True,
        window=None if kind == FULL_LAYER else settings.integer("sliding_window"),
        values_from_keys=kind == FULL_LAYER and settings.flag("attention_k_eq_v"),
        value_norm=True,
        post_norm=True,
    )


def _mlp(settings: Settings) -> BlockSpec:
    dense_width = settings.integer("intermediate_size", most=MAX_WIDTH)
    if not settings.flag("enable_moe_block"):
        return DenseSpec(dense_width, Activation.GEGLU, post_norm=True)
    experts = settings.integer("num_experts", most=MAX_EXPERTS)
    return DenseAndExpertsSpec(
        experts=experts,
        top_k=settings.integer("top_k_experts", most=min(experts, MAX_EXPERTS_PER_TOKEN)),
        width=settings.integer("moe_intermediate_size", most=MAX_WIDTH),
        activation=Activation.GEGLU,
        dense_width=dense_width,
    )
