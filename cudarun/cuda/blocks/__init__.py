"""Every kind of block on a GPU. Each places its weights, sizes its buffers and launches its kernels."""

from collections.abc import Callable
from typing import Any

from cudarun.cuda.blocks.attention import Attention
from cudarun.cuda.blocks.base import Builder
from cudarun.cuda.blocks.delta_net import DeltaNet
from cudarun.cuda.blocks.dense import Dense
from cudarun.cuda.blocks.dense_and_experts import DenseAndExperts
from cudarun.cuda.blocks.experts import Experts
from cudarun.model.blocks.attention import AttentionSpec
from cudarun.model.blocks.delta_net import DeltaNetSpec
from cudarun.model.blocks.dense import DenseSpec
from cudarun.model.blocks.dense_and_experts import DenseAndExpertsSpec
from cudarun.model.blocks.experts import ExpertsSpec

# Each gives a Mixer or an Mlp.
BLOCKS: dict[type, Callable[[Any, Builder], Any]] = {
    AttentionSpec: Attention,
    DeltaNetSpec: DeltaNet,
    DenseSpec: Dense,
    DenseAndExpertsSpec: DenseAndExperts,
    ExpertsSpec: Experts,
}
