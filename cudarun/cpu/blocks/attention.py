"""Attention in NumPy."""

import math

import numpy as np

from cudarun.cpu.blocks.activations import sigmoid
from cudarun.cpu.blocks.base import Builder, Norm, PageRun, Pass, softmax
from cudarun.model.blocks.attention import AttentionSpec
from cudarun.protocol import PAGE_TOKENS, Floats


class Attention:
    def __init__(self, spec: AttentionSpec, builder: Builder) -> None:
        self._spec = spec
        self._norm = builder.norm("attention_norm")
        self._matrices = {name: builder.tensor(name) for name in (*spec.projections, "out")}
        self._biases = {name: builder.tensor(f"{name}_bias") for name in spec.projections if spec.qkv_bias}
        self._head_norms = {name: builder.norm(f"{name}_norm") for name in "qk" if spec.qk_norm}
        self._value_norm = Norm(np.ones(spec.head_size, np.float32), self._norm.epsilon)
        self._sinks = builder.tensor("sinks") if spec.sinks else None
        self._out_bias = builder.tensor("out_bias") if spec.out_bias else None
        self._post_norm = builder.norm("attention_post_norm") if spec.post_norm else None
        self._int8_cache = builder.options.kv_cache == "int8"
        self._cache_shape = (2, spec.kv_heads, PAGE_TOKENS, spec.head_size)  # keys, then values
        self._window = window = builder.options.window_of(spec.window)
        floats = math.prod(self._cache_shape)
        self._cache_range = (
            builder.reserve_in_stripes(floats, window) if window else builder.reserve_in_pages(floats)
        )

    def __call__(self, residual: Floats, rows: Pass) -> Floats:
        x = self._norm(residual)
        q, k = self._project("q", x), self._project("k", x)
        v = k if self._spec.values_from_keys else self._project("v", x)
        if self._spec.value_norm:
            v = self._value_norm(v)
        if self._spec.output_gate:
            q, gate = q[:, 0::2], q[:, 1::2]
        if self._spec.qk_norm:
            q, k = self._head_norms["q"](q), self._head_norms["k"](k)
        angles = self._spec.rope.angles(rows.positions)
        cos, sin = angles[:, None, :, 0], angles[:, None, :, 1]
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        entries = np.stack([k, v]).swapaxes(1, 2)  # [2, kv_heads, rows, head_size]
        if self._int8_cache:
            entries = round_to_int8(entries)
        mixed = np.empty_like(q)
        for run in rows.page_runs:
            keys, values = self._append_to_cache(run, entries[:, :, run.rows])
            mixed[run.rows] = attend(q[run.rows] * self._spec.scale, keys, values, self._window, self._sinks)
        if self._spec.output_gate:
            mixed *= sigmoid(gate)
        result = mixed.reshape(len(x), -1) @ self._matrices["out"].T
        if self._out_bias is not None:
            result += self._out_bias
        return self._post_norm(result) if self._post_norm else result

    def _append_to_cache(self, run: PageRun, entries: Floats) -> Floats:
        """Stores the rows' keys and values, and returns them after the earlier ones in the run's pages."""
        holders = run.stripes if self._window else run.pages
        *earlier, last = (holder[self._cache_range].reshape(self._cache_shape) for holder in holders)
        start = run.position % PAGE_TOKENS
        end = start + entries.shape[2]
        last[:, :, start:end] = entries
        return np.concatenate([*earlier, last[:, :, :end]], axis=2)

    def _project(self, name: str, x: Floats) -> Floats:
        """[rows, heads, head_size], where a gate counts as a head."""
        projected = x @ self._matrices[name].T
        if name in self._biases:
            projected += self._biases[name]
        return projected.reshape(len(x), -1, self._spec.head_size)


def rotate(x: Floats, cos: Floats, sin: Floats) -> Floats:
    """RoPE on the pairs (i, i + n), for n angles."""
    pairs = cos.shape[-1]
    first, second, unturned = np.split(x, [pairs, 2 * pairs], axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, unturned], axis=-1)


def attend(
    q: Floats, keys: Floats, values: Floats, window: int | None = None, sinks: Floats | None = None
) -> Floats:
    """Causal attention of q [rows, heads, head_size], the last rows of [kv_heads, length, head_size]."""
    rows, (kv_heads, length, head_size) = len(q), keys.shape
    grouped = q.swapaxes(0, 1).reshape(kv_heads, -1, head_size)  # the queries that share each KV head
    scores = (grouped @ keys.swapaxes(1, 2)).reshape(-1, rows, length)
    scores[..., length - rows :] += np.triu(np.full((rows, rows), -np.inf, np.float32), 1)
    if window:
        scores[:, np.tri(rows, length, length - rows - window, bool)] = -np.inf
    if sinks is not None:
        scores = np.concatenate(
            [scores, np.broadcast_to(sinks[:, None, None], (len(sinks), rows, 1))], axis=-1
        )
    mixed = softmax(scores)[..., :length].reshape(kv_heads, -1, length) @ values
    return mixed.reshape(-1, rows, head_size).swapaxes(0, 1)


def round_to_int8(x: Floats) -> Floats:
    """The values that vectors have once each is stored as int8 with a scale."""
    scale: Floats = np.abs(x).max(axis=-1, keepdims=True) / 127
    return np.rint(x / np.where(scale > 0, scale, np.float32(1))) * scale
