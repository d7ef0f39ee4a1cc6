"""One description for every model family."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from cudarun.model.blocks import BlockSpec
from cudarun.model.blocks.experts import ExpertsSpec
from cudarun.model.tensors import EMBEDDING_SPREAD, FileNames, Matrix, TensorKey, TensorSpec, norm_tensor

EMBEDDING_NAMES = FileNames(("model.embed_tokens.weight",), ("token_embd.weight",))
HEAD_NAMES = FileNames(("lm_head.weight",), ("output.weight",))
_LAYER_SCALE = norm_tensor("layer_scale", 1, "layer_scalar", "layer_output_scale.weight")


class LayerSpec(NamedTuple):
    """Two blocks, each of which normalises the residual stream and adds its result to it."""

    mixer: BlockSpec  # lets a token see the tokens before it
    mlp: BlockSpec  # works on each token alone


@dataclass(frozen=True)
class ModelConfig:
    """What defines a forward pass. A family is a way to fill this in."""

    family: str
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_context: int
    norm_epsilon: float
    tied_head: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies each block's result before it joins the residual stream
    logit_scale: float = 1.0  # multiplies the head's output
    eos_token_ids: frozenset[int] = frozenset()
    layer_scales: bool = False  # each layer ends by multiplying the residual stream by its "layer_scale"
    logit_cap: float | None = None  # the logits become cap * tanh(logits / cap)

    @property
    def expert_blocks(self) -> list[ExpertsSpec]:
        return [layer.mlp for layer in self.layers if isinstance(layer.mlp, ExpertsSpec)]

    @property
    def experts_per_token(self) -> list[int]:
        """By layer, without a shared expert. A dense layer has none."""
        return [layer.mlp.top_k if isinstance(layer.mlp, ExpertsSpec) else 0 for layer in self.layers]

    @property
    def routing_shape(self) -> tuple[int, int]:
        """Of one token's choices of experts: layers, and ranks."""
        return len(self.layers), max(self.experts_per_token)

    def tensors(self, layer: int | None) -> list[TensorSpec]:
        """The tensors of a layer or, with None, those outside the layers."""
        if layer is not None:
            tensors = [tensor for block in self.layers[layer] for tensor in block.tensors(self.hidden_size)]
            return [*tensors, _LAYER_SCALE] if self.layer_scales else tensors
        shape = self.vocab_size, self.hidden_size
        return [
            TensorSpec("embedding", shape, EMBEDDING_NAMES, random_spread=EMBEDDING_SPREAD),
            *([] if self.tied_head else [TensorSpec("head", shape, HEAD_NAMES)]),
            norm_tensor("final_norm", self.hidden_size, "model.norm.weight", "output_norm.weight"),
        ]

    def every_tensor(self) -> Iterator[tuple[TensorKey, TensorSpec]]:
        """Each expert counts on its own. The order gives random weights their seeds."""
        for layer in (None, *range(len(self.layers))):
            tensors = self.tensors(layer)
            for tensor in tensors:
                if not tensor.experts:
                    yield TensorKey(tensor.name, layer), tensor
            for expert in range(max(tensor.experts for tensor in tensors)):
                for tensor in tensors:
                    if expert < tensor.experts:
                        yield TensorKey(tensor.name, layer, expert), tensor

    def count_parameters(self) -> int:
        return sum(math.prod(tensor.shape) for _, tensor in self.every_tensor())

    def count_active_parameters(self) -> int:
        """Those that one token uses."""
        unused = sum(
            (block.experts - block.top_k) * math.prod(tensor.shape)
            for block in self.expert_blocks
            for tensor in block.tensors(self.hidden_size)
            if tensor.experts
        )
        return self.count_parameters() - unused


class Weights(Protocol):
    """What a runner sees of a checkpoint. Tensors are read on demand, and their shapes are checked."""

    @property
    def config(self) -> ModelConfig: ...

    def matrix(
        self, name: str, layer: int | None = None, expert: int | None = None, as_stored: bool = False
    ) -> Matrix:
        """A tensor that runners quantise. Blocks other than Q8_0's are decoded, unless `as_stored`."""

    def floats(self, name: str, layer: int | None = None) -> NDArray[np.float32]:
        """A tensor that stays in float32: a norm, a bias or a router."""
