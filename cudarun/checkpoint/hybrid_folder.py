"""How the safetensors releases of Qwen3.5 and its successors differ from those of other families."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cudarun.checkpoint.hybrid import without_unit_axis
from cudarun.checkpoint.settings import Settings
from cudarun.checkpoint.stored import StoredTensor
from cudarun.checkpoint.weights import Checkpoint

# The vision tower, and the layer that drafts tokens (MTP). Neither changes what the model gives for text.
SKIPPED_PREFIXES = ("model.visual.", "visual.", "model.mtp.", "mtp.")
_TEXT_MODEL = "model.language_model."
STORED_LESS_ONE = ("attention_norm", "delta_norm", "mlp_norm", "q_norm", "k_norm", "final_norm")


def text_settings(settings: Settings) -> Settings:
    """A multimodal config.json has the text model's settings in a section, but for these few."""
    text = settings.section("text_config")
    if not text.values:
        return settings
    outer = {
        "model_type": settings.get("model_type"),
        "quantization_config": settings.get("quantization_config", text.get("quantization_config")),
        "tie_word_embeddings": settings.flag("tie_word_embeddings") or text.flag("tie_word_embeddings"),
        "eos_token_id": settings.integers("eos_token_id") + text.integers("eos_token_id"),
    }
    return replace(text, values={**text.values, **outer})


def text_name(name: str) -> str:
    """What a model for text alone calls this tensor."""
    return name.replace(_TEXT_MODEL, "model.", 1)


def text_tensors(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The tensors under the names and in the shapes that the specs give."""
    tensors = {}
    for name, tensor in stored.items():
        short_name = text_name(name)
        # If both names are in use, the longer stays, and is refused as a tensor without a place.
        tensors[name if short_name in stored else short_name] = without_unit_axis(name, tensor)
    return tensors


def restored(name: str, stored: NDArray[np.float32]) -> NDArray[np.float32]:
    """transformers holds most norms' weights less one, and the logarithms of the decay rates."""
    if name in STORED_LESS_ONE:
        return 1 + stored
    return np.exp(stored) if name == "decay_rate" else stored


def restore_values(checkpoint: Checkpoint) -> Checkpoint:
    values = {
        key: restored(key.name, checkpoint.floats(key.name, key.layer))
        for key in checkpoint.sources
        if key.name in (*STORED_LESS_ONE, "decay_rate")
    }
    return replace(checkpoint, sources={**checkpoint.sources, **values})
