"""How the GGUFs of gpt-oss differ from those of other families."""

import numpy as np

from cudarun.checkpoint.model_config import model_config
from cudarun.checkpoint.settings import Settings
from cudarun.checkpoint.stored import StoredTensor, Tensors
from cudarun.checkpoint.windowed_gguf import read_window_pattern
from cudarun.errors import CheckpointError
from cudarun.model.config import ModelConfig

_GATE_BIAS, _UP_BIAS, _JOINED_BIAS = (f".ffn_{name}_exps.bias" for name in ("gate", "up", "gate_up"))


def read_model(settings: Settings, stated: Settings, tensors: Tensors) -> tuple[ModelConfig, Tensors]:
    stated.choice("rope.freq_base_swa", settings.get("rope_theta"))
    kinds = read_window_pattern(settings, stated, usual_interval=2)
    width = settings.renamed({"intermediate_size": "moe_intermediate_size"})
    config = model_config(settings.updated({**width.values, "layer_types": kinds}, width.labels))
    return config, _with_joined_biases(tensors)


def _with_joined_biases(stored: Tensors) -> Tensors:
    """The file has a tensor each for the biases of gate and up. The model has one, where they alternate."""
    tensors = dict(stored)
    for layer in (name.removesuffix(_GATE_BIAS) for name in stored if name.endswith(_GATE_BIAS)):
        gate, up = tensors.pop(layer + _GATE_BIAS), tensors.pop(layer + _UP_BIAS, None)
        if up is None or not gate.shape == up.shape == gate.array.shape == up.array.shape:
            raise CheckpointError(
                f"{gate.file}: {layer}{_GATE_BIAS} and {layer}{_UP_BIAS} must be floats of the same shape"
            )
        joined = np.stack([gate.array, up.array], axis=-1, dtype=np.float32).reshape(len(gate.array), -1)
        tensors[layer + _JOINED_BIAS] = StoredTensor(gate.file, joined.shape, joined)
    return tensors
