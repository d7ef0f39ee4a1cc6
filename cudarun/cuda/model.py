"""The forward pass: prefill, decode or both, over a flat list of rows."""

from dataclasses import dataclass

import numpy as np

from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.driver.launch import Kernels
from cudarun.cuda.launchers.attention import Attention
from cudarun.cuda.launchers.matmul import Epilogue, Routing, Rows, matmul
from cudarun.cuda.launchers.residual import Stream
from cudarun.cuda.launchers.sampler import Sampler
from cudarun.cuda.layout import Format, Heads, padded
from cudarun.cuda.tables import Tables
from cudarun.cuda.weights import Allocate, DeviceWeights, Layer
from cudarun.model.config import ModelConfig
from cudarun.protocol import Floats, Observer


class Activations:
    """What one stage hands to the next. Each width has its own buffer, so its padding stays zero."""

    def __init__(
        self, config: ModelConfig, heads: Heads, format: Format, rows: int, allocate: Allocate
    ) -> None:
        experts, top_k = config.experts, config.experts_per_token
        has_dense_layers = len(config.sparse_layers) < config.layers
        self.residual = allocate(rows * padded(config.hidden_size) * 4)
        self.normalized = allocate(rows * format.input_row_bytes(config.hidden_size))
        self.qkv = allocate(rows * padded(heads.qkv_columns) * 4)
        self.queries = allocate(rows * heads.heads * heads.padded_size * 2)
        self.attended = allocate(rows * format.input_row_bytes(heads.columns))
        self.mlp_hidden = allocate(rows * format.input_row_bytes(config.mlp_size) * has_dense_layers)
        self.routing = Routing(experts, top_k, rows, *map(allocate, Routing.sizes(experts, top_k, rows)))
        self.expert_hidden = allocate(rows * top_k * format.input_row_bytes(config.expert_size))
        self.expert_outputs = allocate(rows * top_k * padded(config.hidden_size) * 4)


@dataclass
class Model:
    config: ModelConfig
    kernels: Kernels
    weights: DeviceWeights
    activations: Activations
    stream: Stream
    attention: Attention
    sampler: Sampler

    def forward(self, tables: Tables, observer: Observer | None = None) -> None:
        config, kernels, weights, x = self.config, self.kernels, self.weights, self.activations
        stream, sampler, rows, branch = self.stream, self.sampler, tables.rows, config.residual_scale
        slots = tables.attention.slots
        norms = [layer.attention_norm for layer in weights.layers] + [weights.final_norm]

        stream.embed(
            weights.embedding, tables.tokens, slots, sampler.last_samples, rows, config.embedding_scale
        )
        stream.norm(norms[0], rows)
        for index, layer in enumerate(weights.layers):
            matmul(kernels, x.qkv, layer.qkv, x.normalized, rows)
            self.attention(x.attended, x.qkv, layer.rope_parameters, index, tables.attention)
            matmul(kernels, x.residual, layer.out, x.attended, rows, Epilogue.ACCUMULATE, scale=branch)
            if layer.router:
                self._experts(layer, layer.router, norms[index + 1], rows)
            else:
                self._dense(layer, norms[index + 1], rows)
            if observer:
                self._observe(observer, index, rows.capacity)
        if tables.outputs.capacity:
            stream.norm(weights.final_norm, tables.outputs, tables.output_rows)
            matmul(
                kernels, sampler.logits, weights.head, x.normalized, tables.outputs, scale=config.logit_scale
            )
            sampler(tables.requests, tables.outputs)

    def _dense(self, layer: Layer, next_norm: Buffer, rows: Rows) -> None:
        kernels, x, branch = self.kernels, self.activations, self.config.residual_scale
        self.stream.norm(layer.mlp_norm, rows)
        matmul(kernels, x.mlp_hidden, layer.gate_up, x.normalized, rows, Epilogue.SWIGLU)
        matmul(kernels, x.residual, layer.down, x.mlp_hidden, rows, Epilogue.ACCUMULATE, scale=branch)
        self.stream.norm(next_norm, rows)

    def _experts(self, layer: Layer, router: Buffer, next_norm: Buffer, rows: Rows) -> None:
        config, kernels, x, routing = self.config, self.kernels, self.activations, self.activations.routing
        self.stream.norm_and_route(routing, router, layer.mlp_norm, rows, config.renormalize_gates)
        matmul(kernels, x.expert_hidden, layer.gate_up, x.normalized, rows, Epilogue.SWIGLU, routing=routing)
        matmul(kernels, x.expert_outputs, layer.down, x.expert_hidden, rows, routing=routing)
        self.stream.combine_and_norm(x.expert_outputs, routing, config.residual_scale, next_norm, rows)

    def _observe(self, observer: Observer, index: int, rows: int) -> None:
        x, hidden = self.activations, self.config.hidden_size

        def read(buffer: Buffer, columns: int) -> Floats:
            data = self.kernels.device.download(buffer.part(0, rows * columns * 4))()
            return data.view(np.float32).reshape(rows, columns)

        residual = read(x.residual, padded(hidden))[:, :hidden]
        if self.weights.layers[index].router:
            choices = read(x.routing.choices, x.routing.top_k).view(np.int32)
            observer(index, residual, choices, read(x.routing.gates, x.routing.top_k))
        else:
            observer(index, residual, None, None)
