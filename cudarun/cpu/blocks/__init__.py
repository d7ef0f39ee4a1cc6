"""The NumPy statement of every kind of block."""

from collections.abc import Callable
from typing import Any

from cudarun.cpu.blocks.attention import Attention
from cudarun.cpu.blocks.base import Block, Builder
from cudarun.cpu.blocks.delta_net import DeltaNet
from cudarun.cpu.blocks.dense import Dense
from cudarun.cpu.blocks.dense_and_experts import DenseAndExperts
from cudarun.cpu.blocks.experts import Experts
from cudarun.model.blocks.attention import AttentionSpec
from cudarun.model.blocks.delta_net import DeltaNetSpec
from cudarun.model.blocks.dense import DenseSpec
from cudarun.model.blocks.dense_and_experts import DenseAndExpertsSpec
from cudarun.model.blocks.experts import ExpertsSpec

BLOCKS: dict[type, Callable[[Any, Builder], Block]] = {
    AttentionSpec: Attention,
    DeltaNetSpec: DeltaNet,
    DenseSpec: Dense,
    DenseAndExpertsSpec: DenseAndExperts,
    ExpertsSpec: Experts,
}
