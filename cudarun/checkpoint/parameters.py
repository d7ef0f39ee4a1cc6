"""The parameters of transformers' model, and which of a ModelConfig's tensors each one holds."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudarun.checkpoint.folder import NAMING
from cudarun.checkpoint.hybrid_gguf import tiled_order
from cudarun.model.blocks.delta_net import DeltaNetSpec
from cudarun.model.config import HEAD_NAMES, ModelConfig
from cudarun.model.tensors import TensorKey, TensorSpec


class TensorRows(NamedTuple):
    """One of the model's tensors, within a parameter."""

    key: TensorKey
    rows: slice


class Parameter(NamedTuple):
    tensors: list[TensorSpec]  # they lie one below the other
    layer: int | None
    expert: int | None = None  # if its name has an expert's number

    @property
    def stacked_experts(self) -> int:
        """How many lie along its first axis. Zero if it has no such axis."""
        return self.tensors[0].experts if self.expert is None else 0

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one expert."""
        return sum(tensor.shape[0] for tensor in self.tensors), *self.tensors[0].shape[1:]

    def rows_by_tensor(self, place: int = 0) -> list[TensorRows]:
        """If it stacks experts, the keys are those of the expert at this place."""
        expert = place if self.stacked_experts else self.expert
        edges = accumulate((tensor.shape[0] for tensor in self.tensors), initial=0)
        return [
            TensorRows(TensorKey(tensor.name, self.layer, expert), slice(*ends))
            for tensor, ends in zip(self.tensors, pairwise(edges), strict=True)
        ]

    def head_order(self, config: ModelConfig) -> tuple[int, NDArray[np.intp]] | None:
        """As `tiled_order` gives it, if the model keeps this parameter's heads in GGUF's order."""
        mixer = None if self.layer is None else config.layers[self.layer].mixer
        if isinstance(mixer, DeltaNetSpec) and mixer.tiled_heads:
            return tiled_order(mixer, self.tensors[0].name)
        return None


def parameters_by_name(config: ModelConfig) -> dict[str, Parameter]:
    """Under every name that a version of transformers gives them, with {expert} still to fill in."""
    parameters: dict[str, Parameter] = {}
    for layer in (None, *range(len(config.layers))):
        for tensor in config.tensors(layer):
            patterns = NAMING.patterns(tensor, layer)
            if tensor.name == "embedding" and config.tied_head:
                patterns += HEAD_NAMES.transformers
            for pattern in patterns:
                parameters.setdefault(pattern, Parameter([], layer)).tensors.append(tensor)
    return parameters
