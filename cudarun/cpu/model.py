"""The forward pass of every family, in float32, over a flat list of rows."""

import numpy as np

from cudarun.cpu.blocks import BLOCKS
from cudarun.cpu.blocks.base import Block, Builder, Pass
from cudarun.model.config import Weights
from cudarun.protocol import NO_EXPERT, Floats, Ints, Observer, RunnerOptions, Window


class Model:
    def __init__(self, weights: Weights, options: RunnerOptions) -> None:
        self._config = config = weights.config
        builder = Builder(weights, options)
        self._embedding = builder.tensor("embedding")
        self._head = self._embedding if config.tied_head else builder.tensor("head")
        self._final_norm = builder.norm("final_norm")
        self._layers: list[list[Block]] = []
        self._layer_scales: list[Floats] = []
        for index, layer in enumerate(config.layers):
            builder.layer = index
            self._layers.append([BLOCKS[type(spec)](spec, builder) for spec in layer])
            if config.layer_scales:
                self._layer_scales.append(builder.tensor("layer_scale"))
        self.tensors = builder.tensors
        self.state_floats = builder.state_floats
        self.page_floats = builder.page_floats or builder.stripe_floats or builder.state_floats
        stripe_pages = -(-builder.stripe_floats // self.page_floats)
        self.window = Window(builder.window, stripe_pages, not builder.page_floats) if stripe_pages else None

    def forward(self, tokens: Ints, rows: Pass, observer: Observer | None = None) -> Floats:
        """Writes the rows' state to their pages, and returns the residual stream [rows, hidden]."""
        residual: Floats = self._embedding[tokens] * self._config.embedding_scale
        rows.experts = np.full((len(tokens), *self._config.routing_shape), NO_EXPERT, np.int16)
        for index, blocks in enumerate(self._layers):
            rows.routing = None
            for block in blocks:
                residual = residual + block(residual, rows) * self._config.residual_scale
            if self._layer_scales:
                residual *= self._layer_scales[index]
            if rows.routing is not None:
                choices, _ = rows.routing
                rows.experts[:, index, : choices.shape[1]] = choices
            if observer is not None:
                observer(index, residual, *(rows.routing or (None, None)))
        return residual

    def logits(self, residual: Floats) -> Floats:
        """[rows, hidden] -> [rows, vocabulary]."""
        logits: Floats = self._final_norm(residual) @ self._head.T * self._config.logit_scale
        if cap := self._config.logit_cap:
            logits = np.tanh(logits / np.float32(cap)) * np.float32(cap)
        return logits
