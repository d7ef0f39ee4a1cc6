"""How the GGUFs of Qwen3.5 and its successors differ from those of other families."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cudarun.checkpoint.attention import FULL_LAYER
from cudarun.checkpoint.hybrid import DELTA_LAYER, without_unit_axis
from cudarun.checkpoint.model_config import model_config
from cudarun.checkpoint.settings import Settings
from cudarun.checkpoint.stored import Tensors
from cudarun.checkpoint.weights import Checkpoint
from cudarun.model.blocks.delta_net import DeltaNetSpec
from cudarun.model.config import ModelConfig
from cudarun.model.limits import MAX_LAYERS

_RECURRENT_KEY = "attention.recurrent_layers"
_TURNED_KEY = "rope.dimension_count"
_WIDTH_KEY = "ssm.inner_size"
_DRAFTING_KEY = "nextn_predict_layers"


def read_model(settings: Settings, stated: Settings, tensors: Tensors) -> tuple[ModelConfig, Tensors]:
    """`block_count` includes the layers that draft tokens (MTP). They come last, and are left out."""
    blocks = stated.integer("block_count", most=MAX_LAYERS)
    layers = blocks - (stated.integer(_DRAFTING_KEY, most=blocks - 1) if stated.get(_DRAFTING_KEY) else 0)
    config = _with_tiled_heads(model_config(_all_settings(settings, stated, layers)))
    drafting = tuple(f"blk.{layer}." for layer in range(layers, blocks))
    kept = (name for name in tensors if not name.startswith(drafting))
    return config, {name: without_unit_axis(name, tensors[name]) for name in kept}


def _all_settings(settings: Settings, stated: Settings, layers: int) -> Settings:
    value_heads = settings.integer("linear_num_value_heads")
    value_size, left_over = divmod(stated.integer(_WIDTH_KEY), value_heads)
    if left_over:
        raise stated.refuse(_WIDTH_KEY, f"it must be a multiple of the {value_heads} value heads")
    head_size = settings.integer("head_dim")
    values = {
        "num_hidden_layers": layers,
        "layer_types": _layer_types(stated, layers),
        "linear_value_head_dim": value_size,
        "partial_rotary_factor": stated.integer(_TURNED_KEY, head_size, most=head_size) / head_size,
    }
    labels = {
        "layer_types": stated.label(_RECURRENT_KEY),
        "linear_value_head_dim": f"{stated.label(_WIDTH_KEY)} for each head",
        "partial_rotary_factor": f"{stated.label(_TURNED_KEY)}, as a share of a head,",
    }
    return settings.updated(values, labels)


def _layer_types(stated: Settings, layers: int) -> list[str] | None:
    recurrent = stated.get(_RECURRENT_KEY)
    if recurrent is None:
        return None
    if not isinstance(recurrent, list) or any(flag not in (False, True) for flag in recurrent):
        raise stated.refuse(_RECURRENT_KEY, "cudarun needs true or false for each layer")
    return [DELTA_LAYER if flag else FULL_LAYER for flag in recurrent[:layers]]


def _with_tiled_heads(config: ModelConfig) -> ModelConfig:
    """llama.cpp's converter reorders DeltaNet's value heads, in every tensor that has them."""
    layers = (
        layer._replace(mixer=replace(layer.mixer, tiled_heads=True))
        if isinstance(layer.mixer, DeltaNetSpec)
        else layer
        for layer in config.layers
    )
    return replace(config, layers=tuple(layers))


def tiled_order(spec: DeltaNetSpec, name: str) -> tuple[int, NDArray[np.intp]] | None:
    """The axis of a tensor that has value heads, and the indices that put transformers' in GGUF's order."""
    heads = np.arange(spec.value_heads).reshape(spec.key_heads, -1).T.ravel()
    values = np.arange(spec.value_columns).reshape(spec.value_heads, -1)[heads].ravel()
    match name:
        case "beta" | "alpha" | "alpha_bias" | "decay_rate":
            return 0, heads
        case "delta_gate":
            return 0, values
        case "delta_out":
            return 1, values
        case "delta_qkv" | "convolution":
            return 0, np.concatenate([np.arange(2 * spec.key_columns), 2 * spec.key_columns + values])
    return None


def restore_values(checkpoint: Checkpoint) -> Checkpoint:
    """The file holds the decay rates negated."""
    rates = {
        key: -checkpoint.floats(key.name, key.layer) for key in checkpoint.sources if key.name == "decay_rate"
    }
    return replace(checkpoint, sources={**checkpoint.sources, **rates})
