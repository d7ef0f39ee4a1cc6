"""How the GGUFs of Qwen3.5 and its successors differ from those of other families."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cudarun.checkpoint.attention import FULL_LAYER
from cudarun.checkpoint.hybrid import DELTA_LAYER, without_unit_axis
from cudarun.checkpoint.model_config import model_config
from cudarun.checkpoint.settings import Settings
from cudarun.checkpoint.stored import StoredTensor
from cudarun.checkpoint.weights import Checkpoint
from cudarun.model.blocks.delta_net import DeltaNetSpec
from cudarun.model.config import ModelConfig
from cudarun.model.limits import MAX_LAYERS


def hybrid_config(settings: Settings, stated: Settings, architecture: str) -> ModelConfig:
    """`stated` is the file's metadata, and `settings` the part of it that needed only config.json's keys."""
    return _with_tiled_heads(model_config(_all_settings(settings, stated, architecture)))


def _all_settings(settings: Settings, stated: Settings, architecture: str) -> Settings:
    kinds_key = f"{architecture}.attention.recurrent_layers"
    turned_key = f"{architecture}.rope.dimension_count"
    width_key = f"{architecture}.ssm.inner_size"
    layers = _trunk_layers(stated, architecture)
    value_heads = settings.integer("linear_num_value_heads")
    value_size, left_over = divmod(stated.integer(width_key), value_heads)
    if left_over:
        raise stated.refuse(width_key, f"it must be a multiple of the {value_heads} value heads")
    head_size = settings.integer("head_dim")
    values = {
        "num_hidden_layers": layers,
        "layer_types": _layer_types(stated, kinds_key, layers),
        "linear_value_head_dim": value_size,
        "partial_rotary_factor": stated.integer(turned_key, head_size, most=head_size) / head_size,
    }
    labels = {
        "layer_types": kinds_key,
        "linear_value_head_dim": f"{width_key} for each head",
        "partial_rotary_factor": f"{turned_key}, as a share of a head,",
    }
    return settings.updated(values, labels)


def _trunk_layers(stated: Settings, architecture: str) -> int:
    """`block_count` includes the layers that draft tokens (MTP), which come last."""
    blocks = stated.integer(f"{architecture}.block_count", most=MAX_LAYERS)
    key = f"{architecture}.nextn_predict_layers"
    return blocks - (stated.integer(key, most=blocks - 1) if stated.get(key) else 0)


def _layer_types(stated: Settings, key: str, layers: int) -> list[str] | None:
    recurrent = stated.get(key)
    if recurrent is None:
        return None
    if not isinstance(recurrent, list) or any(flag not in (False, True) for flag in recurrent):
        raise stated.refuse(key, "cudarun needs true or false for each layer")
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


def trunk_tensors(
    stored: Mapping[str, StoredTensor], stated: Settings, architecture: str
) -> dict[str, StoredTensor]:
    """The tensors but for those of the drafting layers, in the shapes that the specs give."""
    drafting = range(_trunk_layers(stated, architecture), stated.integer(f"{architecture}.block_count"))
    skipped = tuple(f"blk.{layer}." for layer in drafting)
    return {name: without_unit_axis(name, stored[name]) for name in stored if not name.startswith(skipped)}


def restore_values(checkpoint: Checkpoint) -> Checkpoint:
    """The file holds the decay rates negated."""
    rates = {
        key: -checkpoint.floats(key.name, key.layer) for key in checkpoint.sources if key.name == "decay_rate"
    }
    return replace(checkpoint, sources={**checkpoint.sources, **rates})
