"""The model families, each as a way to fill in ModelConfig."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from cudarun.checkpoint.hybrid import hybrid_mixers
from cudarun.checkpoint.rope import read_rope
from cudarun.checkpoint.settings import Settings
from cudarun.model.blocks import BlockSpec
from cudarun.model.blocks.attention import AttentionSpec
from cudarun.model.blocks.dense import DenseSpec
from cudarun.model.blocks.experts import ExpertsSpec
from cudarun.model.config import LayerSpec, ModelConfig
from cudarun.model.limits import (
    HEAD_SIZE_MULTIPLE,
    MAX_EXPERTS,
    MAX_EXPERTS_PER_TOKEN,
    MAX_HEAD_SIZE,
    MAX_HEADS_PER_KV_HEAD,
    MAX_LAYERS,
    MAX_VOCAB,
    MAX_WIDTH,
    WIDE_HEAD_SIZE,
)

DEFAULT_ROPE_THETA = 10_000.0


@dataclass(frozen=True)
class Family:
    """What a `model_type` implies."""

    qk_norm: bool = False
    qkv_bias: bool = False
    sparse: bool = False
    shared_expert: bool = False
    hybrid: bool = False  # as Qwen3.5: DeltaNet layers among gated attention, with partial RoPE
    windowed: bool = False  # `sliding_window` has an effect
    reads: tuple[str, ...] = ()  # its keys among those that other families ignore
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers', for absent keys


_QWEN = {"max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_QWEN3_5 = {
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
FAMILIES = {
    "llama": Family(defaults={"max_position_embeddings": 2048}),
    "mistral": Family(windowed=True, defaults={**_MISTRAL, "sliding_window": 4096}),
    "mixtral": Family(
        sparse=True, windowed=True, defaults={**_MISTRAL, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
    ),
    "qwen2": Family(qkv_bias=True, windowed=True, defaults=_QWEN),
    "qwen3": Family(qk_norm=True, windowed=True, defaults={**_QWEN, "head_dim": 128}),
    "qwen3_moe": Family(
        qk_norm=True,
        sparse=True,
        windowed=True,
        reads=("norm_topk_prob", "mlp_only_layers", "decoder_sparse_step", "moe_intermediate_size"),
        defaults={**_QWEN, "norm_topk_prob": False, "moe_intermediate_size": 768},
    ),
    "qwen3_5": Family(qk_norm=True, hybrid=True, defaults={**_QWEN3_5, "num_key_value_heads": 4}),
    "qwen3_5_moe": Family(
        qk_norm=True,
        sparse=True,
        shared_expert=True,
        hybrid=True,
        reads=("moe_intermediate_size",),
        defaults={
            **_QWEN3_5,
            "num_key_value_heads": 2,
            "num_experts": 256,
            "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
        },
    ),
    "granitemoe": Family(
        sparse=True,
        reads=("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"),
        defaults={"max_position_embeddings": 2048, "attention_multiplier": 1.0},
    ),
}
_FAMILY_KEYS = {key for family in FAMILIES.values() for key in family.reads}
# What transformers calls the text model of a multimodal family, when it is saved alone.
_ALIASES = {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"}


def family_name(settings: Settings) -> str:
    """The model's key in FAMILIES."""
    name = settings.get("model_type")
    if not isinstance(name, str) or name not in (*FAMILIES, *_ALIASES):
        raise settings.refuse("model_type", f"cudarun supports {', '.join(FAMILIES)}")
    return _ALIASES.get(name, name)


def model_config(settings: Settings) -> ModelConfig:
    """Checks the settings, and refuses by name those that cudarun cannot honour."""
    name = family_name(settings)
    family = FAMILIES[name]
    ignored = _FAMILY_KEYS.difference(family.reads)
    given = {key: value for key, value in settings.values.items() if key not in ignored}
    settings = replace(settings, values={"rope_theta": DEFAULT_ROPE_THETA, **family.defaults, **given})
    settings.choice("hidden_act", "silu", "swish")
    settings.choice("mlp_bias", False)
    settings.choice("is_causal", True)
    if not family.qkv_bias:
        settings.choice("attention_bias", False)  # it would put a bias on the output too

    hidden = settings.integer("hidden_size", most=MAX_WIDTH)
    layers = settings.integer("num_hidden_layers", most=MAX_LAYERS)
    vocab = settings.integer("vocab_size", most=MAX_VOCAB)
    heads, kv_heads, head_size = _heads(settings, family, hidden)
    rope, context = read_rope(settings, head_size, partial=family.hybrid)
    scale = settings.number("attention_multiplier", head_size**-0.5)
    attention = AttentionSpec(heads, kv_heads, head_size, scale, rope, family.qk_norm, family.qkv_bias)
    windowed = [replace(attention, window=window) for window in _windows(settings, family, layers)]
    mixers = hybrid_mixers(settings, attention, layers) if family.hybrid else windowed
    return ModelConfig(
        family=name,
        vocab_size=vocab,
        hidden_size=hidden,
        layers=tuple(map(LayerSpec, mixers, _mlps(settings, family, layers))),
        max_context=_exact_context(settings, context),
        norm_epsilon=settings.number("rms_norm_eps", 1e-6),
        tied_head=settings.flag("tie_word_embeddings"),
        embedding_scale=settings.number("embedding_multiplier", 1.0),
        residual_scale=settings.number("residual_multiplier", 1.0),
        logit_scale=1 / settings.number("logits_scaling", 1.0),
        eos_token_ids=frozenset(eos for eos in settings.integers("eos_token_id") if 0 <= eos < vocab),
    )


def _heads(settings: Settings, family: Family, hidden: int) -> tuple[int, int, int]:
    heads = settings.integer("num_attention_heads", most=MAX_WIDTH // MAX_HEAD_SIZE)
    kv_heads = settings.integer("num_key_value_heads", heads)
    if heads % kv_heads or heads // kv_heads > MAX_HEADS_PER_KV_HEAD:
        raise settings.refuse(
            "num_key_value_heads",
            f"it must divide the {heads} query heads into groups of at most {MAX_HEADS_PER_KV_HEAD}",
        )
    settings = replace(settings, values={"head_dim": settings.get("head_dim", hidden // heads)})
    head_size = settings.integer("head_dim", most=WIDE_HEAD_SIZE if family.hybrid else MAX_HEAD_SIZE)
    if MAX_HEAD_SIZE < head_size < WIDE_HEAD_SIZE:
        raise settings.refuse("head_dim", f"cudarun needs {WIDE_HEAD_SIZE}, or at most {MAX_HEAD_SIZE}")
    if head_size % HEAD_SIZE_MULTIPLE:
        raise settings.refuse("head_dim", f"cudarun needs a multiple of {HEAD_SIZE_MULTIPLE}")
    return heads, kv_heads, head_size


def _mlps(settings: Settings, family: Family, layers: int) -> list[BlockSpec]:
    if family.shared_expert:  # every layer has experts, and there is no dense width
        experts = _experts(settings, default_width=None)
        shared_width = settings.integer("shared_expert_intermediate_size", most=MAX_WIDTH)
        return [replace(experts, shared_width=shared_width)] * layers
    dense = DenseSpec(settings.integer("intermediate_size", most=MAX_WIDTH))
    if not family.sparse:
        return [dense] * layers
    sparse = _experts(settings, default_width=dense.width)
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
    used = settings.get("sliding_window") is not None and settings.flag("use_sliding_window", True)
    if not family.windowed or not used:
        return [None] * layers
    window = settings.integer("sliding_window")
    if settings.get("model_type") not in ("qwen2", "qwen3"):  # those two slide in some layers only
        return [window] * layers
    first, kinds = min(settings.integers("max_window_layers"), default=28), settings.get("layer_types")
    slides = [kind == "sliding_attention" for kind in kinds] if kinds else [i >= first for i in range(layers)]
    return [window if flag else None for flag in slides]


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
