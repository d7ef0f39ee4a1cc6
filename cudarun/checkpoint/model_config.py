"""From the settings of config.json to a ModelConfig."""

import warnings
from dataclasses import replace

from cudarun.checkpoint.attention import (
    FULL_LAYER,
    SLIDING_LAYER,
    every_nth_is_full,
    read_heads,
    read_layer_types,
)
from cudarun.checkpoint.families import FAMILIES, Family, Sliding, family_name
from cudarun.checkpoint.hybrid import hybrid_mixers
from cudarun.checkpoint.rope import read_rope
from cudarun.checkpoint.settings import Settings
from cudarun.model.blocks import BlockSpec
from cudarun.model.blocks.activation import CLAMP_LIMIT, CLAMPED_SLOPE, Activation
from cudarun.model.blocks.attention import AttentionSpec
from cudarun.model.blocks.dense import DenseSpec
from cudarun.model.blocks.experts import ExpertsSpec
from cudarun.model.config import LayerSpec, ModelConfig
from cudarun.model.limits import (
    MAX_EXPERTS,
    MAX_EXPERTS_PER_TOKEN,
    MAX_LAYERS,
    MAX_VOCAB,
    MAX_WIDTH,
    WIDE_HEAD_SIZE,
)

DEFAULT_ROPE_THETA = 10_000.0
_FAMILY_KEYS = {key for family in FAMILIES.values() for key in family.reads}


def model_config(settings: Settings) -> ModelConfig:
    """Checks the settings, and refuses by name those that cudarun cannot honour."""
    name = family_name(settings)
    family = FAMILIES[name]
    ignored = _FAMILY_KEYS.difference(family.reads)
    given = {key: value for key, value in settings.values.items() if key not in ignored}
    settings = replace(settings, values={"rope_theta": DEFAULT_ROPE_THETA, **family.defaults, **given})
    settings.choice("is_causal", True)

    hidden = settings.integer("hidden_size", most=MAX_WIDTH)
    count = settings.integer("num_hidden_layers", most=MAX_LAYERS)
    vocab = settings.integer("vocab_size", most=MAX_VOCAB)
    if family.read_layers:
        layers = family.read_layers(settings, hidden, count)
        context = settings.integer("max_position_embeddings")
    else:
        layers, context = _layers(settings, family, hidden, count)
    is_capped = settings.get("final_logit_softcapping", 0) != 0
    return ModelConfig(
        family=name,
        vocab_size=vocab,
        hidden_size=hidden,
        layers=tuple(layers),
        max_context=_exact_context(settings, context),
        norm_epsilon=settings.number("rms_norm_eps", 1e-6),
        tied_head=settings.flag("tie_word_embeddings"),
        embedding_scale=settings.number(
            "embedding_multiplier", hidden**0.5 if family.scaled_embedding else 1.0
        ),
        residual_scale=settings.number("residual_multiplier", 1.0),
        logit_scale=1 / settings.number("logits_scaling", 1.0),
        eos_token_ids=frozenset(eos for eos in settings.integers("eos_token_id") if 0 <= eos < vocab),
        layer_scales=family.layer_scales,
        logit_cap=settings.number("final_logit_softcapping") if is_capped else None,
    )


def _layers(settings: Settings, family: Family, hidden: int, layers: int) -> tuple[list[LayerSpec], int]:
    """Of a family whose attention has one shape. Also returns the context that its RoPE supports."""
    settings.choice("hidden_act", "silu", "swish")
    settings.choice("mlp_bias", False)
    if not family.qkv_bias:
        settings.choice("attention_bias", family.biases)
    heads, kv_heads, head_size = read_heads(settings, hidden, (WIDE_HEAD_SIZE,) if family.hybrid else ())
    rope, context = read_rope(settings, head_size, partial=family.hybrid)
    attention = AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        scale=settings.number("attention_multiplier", head_size**-0.5),
        rope=rope,
        qk_norm=family.qk_norm,
        qkv_bias=family.qkv_bias or family.biases,
        sinks=family.sinks,
        out_bias=family.biases,
    )
    windowed = [replace(attention, window=window) for window in _windows(settings, family, layers)]
    mixers = hybrid_mixers(settings, attention, layers) if family.hybrid else windowed
    return list(map(LayerSpec, mixers, _mlps(settings, family, layers))), context


def _mlps(settings: Settings, family: Family, layers: int) -> list[BlockSpec]:
    if family.shared_expert:  # every layer has experts, and there is no dense width
        experts = _experts(settings, default_width=None)
        shared_width = settings.integer("shared_expert_intermediate_size", most=MAX_WIDTH)
        return [replace(experts, shared_width=shared_width)] * layers
    dense = DenseSpec(settings.integer("intermediate_size", most=MAX_WIDTH))
    if not family.sparse:
        return [dense] * layers
    sparse = replace(_experts(settings, default_width=dense.width), biases=family.biases)
    if family.clamped:
        settings.choice("swiglu_limit", CLAMP_LIMIT)
        settings.choice("swiglu_alpha", CLAMPED_SLOPE)
        sparse = replace(sparse, activation=Activation.CLAMPED_SWIGLU)
    step = settings.integer("decoder_sparse_step", 1)
    sparse_layers = set(range(step - 1, layers, step)) - set(settings.integers("mlp_only_layers"))
    return [sparse if layer in sparse_layers else dense for layer in range(layers)]


def _experts(settings: Settings, default_width: int | None) -> ExpertsSpec:
    count_key = "num_experts" if settings.get("num_experts") is not None else "num_local_experts"
    experts = settings.integer(count_key, most=MAX_EXPERTS)
    return ExpertsSpec(
        experts=experts,
        top_k=settings.integer("num_experts_per_tok", most=min(experts, MAX_EXPERTS_PER_TOKEN)),
        width=settings.integer("moe_intermediate_size", default_width, most=MAX_WIDTH),
        renormalize=settings.flag("norm_topk_prob", True),
    )


def _windows(settings: Settings, family: Family, layers: int) -> list[int | None]:
    """Each layer's sliding window."""
    is_used = settings.get("sliding_window") is not None and settings.flag("use_sliding_window", True)
    if family.sliding is Sliding.NONE or not is_used:
        return [None] * layers
    if family.sliding is Sliding.ALL:
        kinds = [SLIDING_LAYER] * layers
    elif family.sliding is Sliding.LISTED:
        kinds = read_layer_types(settings, [SLIDING_LAYER] * layers)
    elif family.sliding is Sliding.EVEN:
        kinds = read_layer_types(settings, every_nth_is_full(2, layers))
    else:
        first = min(settings.integers("max_window_layers"), default=28)
        kinds = read_layer_types(
            settings, [FULL_LAYER if i < first else SLIDING_LAYER for i in range(layers)]
        )
    return [settings.integer("sliding_window") if kind == SLIDING_LAYER else None for kind in kinds]


def _exact_context(settings: Settings, context: int) -> int:
    """A sequence that fits in one chunk of dual chunk attention sees all of itself."""
    chunks = settings.section("dual_chunk_attention_config")
    cap = chunks.integer("chunk_size") - chunks.integer("local_size") if chunks.values else 0
    if not 0 < cap < context:
        return context
    warnings.warn(
        f"{settings.file}: the model has dual chunk attention, which caps its context at {cap:,} tokens",
        stacklevel=2,
    )
    return cap
