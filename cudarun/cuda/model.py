"""The forward pass: prefill, decode or both, over a flat list of rows."""

from dataclasses import replace

import numpy as np

from cudarun.cuda.blocks import BLOCKS
from cudarun.cuda.blocks.attention import Attention
from cudarun.cuda.blocks.base import Builder, Cost, Mixer, Mlp, Workload, matmul_cost
from cudarun.cuda.driver.device import Allocate, Buffer
from cudarun.cuda.driver.launch import Kernels
from cudarun.cuda.last_layer import LastLayer
from cudarun.cuda.launchers.kept_experts import KeptExperts
from cudarun.cuda.launchers.layout import padded
from cudarun.cuda.launchers.matmul import Epilogue, matmul
from cudarun.cuda.launchers.sampler import Sampler
from cudarun.cuda.tables import StepSize, Tables, most_table_bytes
from cudarun.cuda.weights import TrackLayers
from cudarun.model.config import ModelConfig, Weights
from cudarun.protocol import Floats, Observer, RunnerOptions


class Model:
    """Making one only lays out its memory. Nothing reaches the device before `load`."""

    def __init__(
        self,
        config: ModelConfig,
        options: RunnerOptions,
        kernels: Kernels,
        largest: StepSize,
        allocate_weights: Allocate,
        allocate_work: Allocate,
    ) -> None:
        self.config, self.kernels = config, kernels
        self._builder = builder = Builder(
            config, options, kernels, largest.rows, allocate_weights, allocate_work
        )
        self._residual, self.pages, self.planners = builder.residual, builder.pages, builder.planners
        self.weights = builder.weights
        self._head = builder.matrix("head", "embedding" if config.tied_head else "head")
        self._embedding = self._head if config.tied_head else builder.matrix("embedding", "embedding")
        self._final_norm = builder.norm("final_norm", self._head)
        self._layers: list[tuple[Mixer, Mlp]] = []
        for index, (mixer, mlp) in enumerate(config.layers):
            builder.layer = index
            self._layers.append((BLOCKS[type(mixer)](mixer, builder), BLOCKS[type(mlp)](mlp, builder)))
        self.pages.lay_out(largest.rows)
        self.sampler = Sampler(
            kernels,
            allocate_work,
            config.vocab_size,
            options.sampled_vocab,
            options.max_batch,
            largest.outputs,
        )
        self.kept_experts = KeptExperts(kernels, allocate_work, config, largest.rows)
        self.last_layer: LastLayer | None = None
        # An edited prefill kernel has to run in every layer.
        if isinstance(last_mixer := self._layers[-1][0], Attention) and not kernels.replaced:
            self.last_layer = LastLayer(last_mixer, self._residual, allocate_work, largest.outputs)
        self.table_buffer = allocate_work(most_table_bytes(largest, self.planners))

    def load(self, source: Weights, progress: TrackLayers) -> None:
        for buffer, values in self._builder.constants:
            self.kernels.device.upload(buffer, values())
        if self.pages.states:
            self.pages.states.load()
        self.weights.load(self.kernels, source, progress)

    def forward(self, tables: Tables, observer: Observer | None = None) -> None:
        config, residual, sampler = self.config, self._residual, self.sampler
        rows, outputs = tables.rows, tables.outputs
        norms = [*(mixer.norm for mixer, _ in self._layers), self._final_norm]

        residual.embed(
            self._embedding, tables.tokens, tables.slots, sampler.last_samples, rows, config.embedding_scale
        )
        residual.normalize(norms[0], rows)
        for index, (mixer, mlp) in enumerate(self._layers):
            if self.last_layer and tables.last_rows and index == len(self._layers) - 1:
                tables = self.last_layer.narrow(tables, tables.last_rows)
            mixer(tables)
            mlp(tables, next_norm=norms[index + 1])
            if tables.keeps_experts and mlp.routing:
                self.kept_experts.keep(index, mlp.routing, rows)
            if observer:
                self._observe(observer, index, rows.capacity)
        if outputs.capacity:
            residual.normalize(self._final_norm, outputs, source_rows=tables.output_rows)
            matmul(
                self.kernels,
                sampler.logits,
                self._head,
                self._final_norm.output,
                outputs,
                Epilogue.STORE_CAPPED if config.logit_cap else Epilogue.STORE,
                scale=config.logit_cap or config.logit_scale,  # no family has both
            )
            if not tables.masked:
                sampler(tables.requests, outputs, drafted=tables.drafted)

    def costs(self, workload: Workload) -> dict[str, Cost]:
        """By stage, over all layers. The head's operations are not counted, as few rows may reach it."""
        totals = {"head": matmul_cost(self._head, replace(workload, rows=0))}
        for layer in self._layers:
            for stage, nbytes, operations in (cost for block in layer for cost in block.costs(workload)):
                total = totals.get(stage, Cost(stage, 0, 0))
                totals[stage] = Cost(stage, total.bytes + nbytes, total.operations + operations)
        return totals

    def _observe(self, observer: Observer, index: int, rows: int) -> None:
        hidden, (_, mlp) = self.config.hidden_size, self._layers[index]

        def read(buffer: Buffer, columns: int) -> Floats:
            data = self.kernels.device.download(buffer.region(0, rows * columns * 4))()
            return data.view(np.float32).reshape(rows, columns)

        residual = read(self._residual.buffer, padded(hidden))[:, :hidden]
        if routing := mlp.routing:
            chosen = routing.top_k - routing.has_shared
            choices = read(routing.choices, routing.top_k).view(np.int32)[:, :chosen]
            observer(index, residual, choices, read(routing.gates, routing.top_k)[:, :chosen])
        else:
            observer(index, residual, None, None)
