"""The forward pass of every family, in float32, over a flat list of rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cudarun.checkpoint.quantize import quantize_q8_0, to_float32
from cudarun.checkpoint.weights import tensor_shapes
from cudarun.model.config import ModelConfig, rope_angles
from cudarun.model.tensors import Q8_0, Matrix, RandomMatrix, Weights
from cudarun.protocol import PAGE_TOKENS, Floats, Ints, Observer, RunnerOptions


@dataclass(frozen=True)
class Span:
    """Adjacent rows of one sequence, all of which fall in the last of `pages`."""

    rows: slice
    position: int  # of the first row
    pages: Sequence[Floats]  # each [layers, 2, kv_heads, PAGE_TOKENS, head_size], keys then values


class Model:
    """Holds the weights as float32, with the rounding of the chosen format already applied."""

    def __init__(self, weights: Weights, options: RunnerOptions) -> None:
        self.config = config = weights.config
        self._int8_cache = options.kv_cache == "int8"

        def matrix(name: str, layer: int | None = None, expert: int | None = None) -> Floats:
            stored = weights.matrix(name, layer, expert)
            return round_to_q8_0(stored) if options.weights == "q8_0" else to_float32(stored)

        self._embedding = matrix("embedding")
        self._head = self._embedding if config.tied_head else matrix("head")
        self._final_norm = weights.floats("final_norm")
        self._layers: list[dict[str, Floats]] = []
        self._mlps: list[list[list[Floats]]] = []  # by layer and expert: gate, up and down
        for layer in range(config.layers):
            sparse = layer in config.sparse_layers
            names = ["attention_norm", "mlp_norm"]
            names += ["q_bias", "k_bias", "v_bias"] if config.qkv_bias else []
            names += ["q_norm", "k_norm"] if config.qk_norm else []
            names += ["router"] if sparse else []
            self._layers.append(
                {name: weights.floats(name, layer) for name in names}
                | {name: matrix(name, layer) for name in ("q", "k", "v", "out")}
            )
            experts: Sequence[int | None] = range(config.experts) if sparse else [None]
            self._mlps.append(
                [[matrix(name, layer, expert) for name in ("gate", "up", "down")] for expert in experts]
            )

    def forward(
        self, tokens: Ints, positions: Ints, spans: Sequence[Span], observer: Observer | None = None
    ) -> Floats:
        """Writes the rows' keys and values to their pages, and returns the residual [rows, hidden]."""
        config = self.config
        angles = rope_angles(config.rope_frequencies, positions, config.rope_magnitude)
        cos, sin = angles[:, None, :, 0], angles[:, None, :, 1]
        residual: Floats = self._embedding[tokens] * config.embedding_scale
        for layer, tensors in enumerate(self._layers):
            x = self._norm(residual, tensors["attention_norm"])
            residual = residual + self._attention(layer, x, cos, sin, spans) * config.residual_scale
            x = self._norm(residual, tensors["mlp_norm"])
            if layer in config.sparse_layers:
                experts, gates = route(x @ tensors["router"].T, config)
                branch = mix_experts(x, experts, gates, self._mlps[layer])
            else:
                experts, gates = None, None
                branch = swiglu(x, *self._mlps[layer][0])
            residual = residual + branch * config.residual_scale
            if observer is not None:
                observer(layer, residual, experts, gates)
        return residual

    def logits(self, residual: Floats) -> Floats:
        """[rows, hidden] -> [rows, vocabulary]."""
        return self._norm(residual, self._final_norm) @ self._head.T * self.config.logit_scale

    def _norm(self, x: Floats, weight: Floats) -> Floats:
        root: Floats = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self.config.norm_epsilon)
        root[np.isinf(root)] = np.nan  # an overflow must not give zeros
        return x / root * weight

    def _attention(self, layer: int, x: Floats, cos: Floats, sin: Floats, spans: Sequence[Span]) -> Floats:
        config, tensors = self.config, self._layers[layer]

        def project(name: str) -> Floats:  # [rows, heads or kv_heads, head_size]
            y = x @ tensors[name].T
            if config.qkv_bias:
                y += tensors[f"{name}_bias"]
            return y.reshape(len(x), -1, config.head_size)

        q, k, v = project("q"), project("k"), project("v")
        if config.qk_norm:
            q, k = self._norm(q, tensors["q_norm"]), self._norm(k, tensors["k_norm"])
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        entries = np.stack([k, v]).swapaxes(1, 2)  # [2, kv_heads, rows, head_size]
        if self._int8_cache:
            entries = round_to_int8(entries)
        mixed = np.empty_like(q)
        for span in spans:
            count, offset = span.rows.stop - span.rows.start, span.position % PAGE_TOKENS
            span.pages[-1][layer, :, :, offset : offset + count] = entries[:, :, span.rows]
            cached = np.concatenate([page[layer] for page in span.pages], axis=2)
            keys, values = cached[:, :, : span.position + count]
            mixed[span.rows] = attend(q[span.rows] * config.attention_scale, keys, values)
        return mixed.reshape(len(x), -1) @ tensors["out"].T


def rotate(x: Floats, cos: Floats, sin: Floats) -> Floats:
    """RoPE on the pairs (i, i + head_size / 2)."""
    half = x.shape[-1] // 2
    first, second = x[..., :half], x[..., half:]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def attend(q: Floats, keys: Floats, values: Floats) -> Floats:
    """Causal attention of q [rows, heads, head_size], the last rows of [kv_heads, length, head_size]."""
    rows, (kv_heads, length, head_size) = len(q), keys.shape
    grouped = q.swapaxes(0, 1).reshape(kv_heads, -1, head_size)  # the queries that share each KV head
    scores = (grouped @ keys.swapaxes(1, 2)).reshape(-1, rows, length)
    scores[..., length - rows :] += np.triu(np.full((rows, rows), -np.inf, np.float32), 1)
    mixed = softmax(scores).reshape(kv_heads, -1, length) @ values
    return mixed.reshape(-1, rows, head_size).swapaxes(0, 1)


def softmax(x: Floats) -> Floats:
    """Along the last axis."""
    mass: Floats = np.exp(x - x.max(axis=-1, keepdims=True))
    mass /= mass.sum(axis=-1, keepdims=True)
    return mass


def swiglu(x: Floats, gate: Floats, up: Floats, down: Floats) -> Floats:
    """The feed-forward network of a dense layer or of one expert."""
    gated = x @ gate.T
    hidden: Floats = gated / (1 + np.exp(-gated)) * (x @ up.T)
    return hidden @ down.T


def route(scores: Floats, config: ModelConfig) -> tuple[Ints, Floats]:
    """Each row's best experts, with ties to the lower index, and their gates."""
    experts = np.argsort(-scores, axis=-1, kind="stable")[:, : config.experts_per_token]
    gates = np.take_along_axis(softmax(scores), experts, axis=-1)
    if config.renormalize_gates:
        gates /= gates.sum(axis=-1, keepdims=True)
    return experts.astype(np.int32), gates


def mix_experts(x: Floats, experts: Ints, gates: Floats, mlps: Sequence[Sequence[Floats]]) -> Floats:
    """Runs each expert once, on all the rows that chose it."""
    total = np.zeros_like(x)
    for expert in np.unique(experts):
        rows, ranks = np.nonzero(experts == expert)
        total[rows] += gates[rows, ranks, None] * swiglu(x[rows], *mlps[expert])
    return total


def round_to_q8_0(matrix: Matrix) -> Floats:
    """The values that a matrix has once it is stored as Q8_0."""
    values = to_float32(matrix)
    if not isinstance(matrix, RandomMatrix) and matrix.dtype == Q8_0:
        return values
    return np.ascontiguousarray(to_float32(quantize_q8_0(values))[:, : values.shape[1]])


def round_to_int8(x: Floats) -> Floats:
    """The values that vectors have once each is stored as int8 with a scale."""
    scale: Floats = np.abs(x).max(axis=-1, keepdims=True) / 127
    return np.rint(x / np.where(scale > 0, scale, np.float32(1))) * scale


def parameter_count(config: ModelConfig) -> int:
    """How many numbers a Model holds."""
    return sum(math.prod(shape) for _, shape in tensor_shapes(config))
