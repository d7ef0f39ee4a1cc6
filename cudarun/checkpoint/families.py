"""The model families, each as a way to fill in ModelConfig."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from cudarun.checkpoint.attention import FULL_LAYER, SLIDING_LAYER
from cudarun.checkpoint.gemma import gemma_layers
from cudarun.checkpoint.settings import Settings
from cudarun.model.config import LayerSpec


class Sliding(Enum):
    """The layers on which `sliding_window` has an effect. `layer_types` overrides the last three."""

    NONE = auto()
    ALL = auto()
    LISTED = auto()  # all, if there is no list
    LATE = auto()  # from `max_window_layers` on
    EVEN = auto()


@dataclass(frozen=True)
class Family:
    """What a `model_type` implies."""

    qk_norm: bool = False
    qkv_bias: bool = False
    sparse: bool = False
    shared_expert: bool = False
    hybrid: bool = False  # as Qwen3.5: DeltaNet layers among gated attention, with partial RoPE
    # Reads the layers (settings, hidden size, count), if the other fields cannot describe them.
    read_layers: Callable[[Settings, int, int], list[LayerSpec]] | None = None
    scaled_embedding: bool = False  # by the square root of the hidden size
    layer_scales: bool = False
    windows_have_own_rope: bool = False  # so a GGUF's rope_freqs are not for them
    sliding: Sliding = Sliding.NONE
    sinks: bool = False
    biases: bool = False  # of all attention's matrices, of the router and of the experts
    clamped: bool = False  # the experts' SwiGLU
    multimodal: bool = False  # its checkpoints may have more than the text model
    transposed_experts: bool = False  # in transformers; see gpt_oss.py
    quant_method: str = "fp8"  # of its quantised safetensors
    reads: tuple[str, ...] = ()  # its keys among those that other families ignore
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers', for absent keys


_QWEN = {"max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}
_QWEN_KEYS = ("use_sliding_window",)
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
    "mistral": Family(sliding=Sliding.LISTED, defaults={**_MISTRAL, "sliding_window": 4096}),
    "mixtral": Family(
        sparse=True, sliding=Sliding.ALL, defaults={**_MISTRAL, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
    ),
    "qwen2": Family(qkv_bias=True, sliding=Sliding.LATE, reads=_QWEN_KEYS, defaults=_QWEN),
    "qwen3": Family(
        qk_norm=True, sliding=Sliding.LATE, reads=_QWEN_KEYS, defaults={**_QWEN, "head_dim": 128}
    ),
    "qwen3_moe": Family(
        qk_norm=True,
        sparse=True,
        sliding=Sliding.ALL,
        reads=(
            *_QWEN_KEYS,
            "norm_topk_prob",
            "mlp_only_layers",
            "decoder_sparse_step",
            "moe_intermediate_size",
        ),
        defaults={**_QWEN, "norm_topk_prob": False, "moe_intermediate_size": 768},
    ),
    "qwen3_5": Family(
        qk_norm=True, hybrid=True, multimodal=True, defaults={**_QWEN3_5, "num_key_value_heads": 4}
    ),
    "qwen3_5_moe": Family(
        qk_norm=True,
        sparse=True,
        shared_expert=True,
        hybrid=True,
        multimodal=True,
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
    "gpt_oss": Family(
        sparse=True,
        sliding=Sliding.EVEN,
        sinks=True,
        biases=True,
        clamped=True,
        transposed_experts=True,
        quant_method="mxfp4",
        defaults={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "sliding_window": 128,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150_000.0,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 32.0,
                "original_max_position_embeddings": 4096,
                "truncate": False,
            },
        },
    ),
    "gemma4": Family(
        read_layers=gemma_layers,
        scaled_embedding=True,
        layer_scales=True,
        windows_have_own_rope=True,
        multimodal=True,
        reads=("moe_intermediate_size", "final_logit_softcapping"),
        defaults={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "global_head_dim": 512,
            "sliding_window": 512,
            "hidden_size_per_layer_input": 256,
            "tie_word_embeddings": True,
            "rope_parameters": {
                SLIDING_LAYER: {"rope_theta": 10_000.0},
                FULL_LAYER: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            },
        },
    ),
}
# What transformers calls the text model of a multimodal family, when it is saved alone.
_ALIASES = {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe", "gemma4_text": "gemma4"}


def family_name(settings: Settings) -> str:
    """The model's key in FAMILIES."""
    name = settings.get("model_type")
    if not isinstance(name, str) or name not in (*FAMILIES, *_ALIASES):
        raise settings.refuse("model_type", f"cudarun supports {', '.join(FAMILIES)}")
    return _ALIASES.get(name, name)
