"""A rough model of how long a decode step takes, by which the engine decides whether drafts pay."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from cudarun.model.config import ModelConfig

Amount = TypeVar("Amount", float, NDArray[np.float64])


class Speeds(NamedTuple):
    """Of a kind of device. Only their ratios matter, so faster and slower ones of a kind share them."""

    bytes_per_second: float
    operations_per_second: float
    layer_seconds: float  # whatever the layer's size
    # What a step loses by having drafts at all: some seconds, and a share of the time of one row's step.
    draft_seconds: float = 0.0
    draft_share: float = 0.0


@dataclass(frozen=True)
class StepCosts:
    """In seconds. They are worked out and not timed, so that a run's steps can be repeated."""

    fixed: float
    per_row: float
    per_position: float = 0.0  # that a row attends to
    all_experts: float = 0.0  # to read every one
    expert_share: float = 0.0  # of them, which one row uses
    for_drafts: float = 0.0
    window: int = 0  # of the layers that have one
    per_position_in_window: float = 0.0

    @classmethod
    def estimate(
        cls, config: ModelConfig, weight_bytes: int, position_bytes: float, speeds: Speeds
    ) -> "StepCosts":
        parameters, blocks = config.count_parameters(), config.expert_blocks
        in_experts = sum(math.prod(spec.shape) for _, spec in config.every_tensor() if spec.experts)
        looked_up = 0 if config.tied_head else config.vocab_size * config.hidden_size  # the embedding
        per_parameter = weight_bytes / parameters / speeds.bytes_per_second
        costs = cls(
            fixed=len(config.layers) * speeds.layer_seconds
            + (parameters - in_experts - looked_up) * per_parameter,
            per_row=2 * (config.count_active_parameters() - looked_up) / speeds.operations_per_second,
            per_position=position_bytes / speeds.bytes_per_second,
            all_experts=in_experts * per_parameter,
            expert_share=max((block.top_k / block.experts for block in blocks), default=0.0),
        )
        return replace(costs, for_drafts=speeds.draft_seconds + speeds.draft_share * costs.seconds(1, 0))

    def seconds(self, rows: Amount, positions: Amount) -> Amount:
        """If the rows choose their experts independently."""
        in_use = 1 - (1 - self.expert_share) ** rows
        reading: Amount = self.per_position * positions + self.all_experts * in_use
        if self.window:
            reading += self.per_position_in_window * np.minimum(positions, rows * self.window)
        return self.fixed + self.per_row * rows + reading
