"""How the safetensors releases of Qwen3.5 and its successors differ from those of other families."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cudarun.checkpoint.hybrid import without_unit_axis
from cudarun.checkpoint.stored import StoredTensor
from cudarun.checkpoint.weights import Checkpoint

STORED_LESS_ONE = ("attention_norm", "delta_norm", "mlp_norm", "q_norm", "k_norm", "final_norm")


def reshaped_tensors(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The tensors in the shapes that the specs give."""
    return {name: without_unit_axis(name, tensor) for name, tensor in stored.items()}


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
