"""Gated DeltaNet in NumPy. `DeltaNetSpec` states the arithmetic."""

import math

import numpy as np

from cudarun.cpu.blocks.activations import sigmoid, silu, softplus
from cudarun.cpu.blocks.base import Builder, Pass
from cudarun.model.blocks.delta_net import UNIT_EPSILON, DeltaNetSpec
from cudarun.protocol import Floats


class DeltaNet:
    def __init__(self, spec: DeltaNetSpec, builder: Builder) -> None:
        self._spec = spec
        self._norm, self._head_norm = builder.norm("delta_norm"), builder.norm("head_norm")
        self._qkv, self._convolution = builder.tensor("delta_qkv"), builder.tensor("convolution")
        self._beta, self._alpha = builder.tensor("beta"), builder.tensor("alpha")
        self._alpha_bias, self._decay_rate = builder.tensor("alpha_bias"), builder.tensor("decay_rate")
        self._gate, self._out = builder.tensor("delta_gate"), builder.tensor("delta_out")
        self._key_heads = [spec.key_head(head) for head in range(spec.value_heads)]
        self._memory_shape = (spec.value_heads, spec.key_size, spec.value_size)
        self._memory = builder.reserve_state(math.prod(self._memory_shape))
        self._tail = builder.reserve_state((spec.taps - 1) * spec.channels)

    def __call__(self, residual: Floats, rows: Pass) -> Floats:
        x = self._norm(residual)
        projected = x @ self._qkv.T
        strength = sigmoid(x @ self._beta.T)
        decay = np.exp(-self._decay_rate * softplus(x @ self._alpha.T + self._alpha_bias))
        recalled = np.empty((len(x), self._spec.value_heads, self._spec.value_size), np.float32)
        for run in rows.runs:
            tail = run.state[self._tail].reshape(-1, self._spec.channels)
            memory = run.state[self._memory].reshape(self._memory_shape)
            q, k, v = self._split(silu(convolve(projected[run.rows], self._convolution, tail)))
            recalled[run.rows] = delta_rule(q, k, v, strength[run.rows], decay[run.rows], memory)
        gated = self._head_norm(recalled).reshape(len(x), -1) * silu(x @ self._gate.T)
        return gated @ self._out.T

    def _split(self, channels: Floats) -> tuple[Floats, Floats, Floats]:
        """The query, key and value of each value head: [rows, value_heads, key_size or value_size]."""
        spec, rows = self._spec, len(channels)
        q, k, v = np.split(channels, [spec.key_columns, 2 * spec.key_columns], axis=-1)
        q, k = (unit(heads.reshape(rows, -1, spec.key_size))[:, self._key_heads] for heads in (q, k))
        return q * spec.key_size**-0.5, k, v.reshape(rows, -1, spec.value_size)


def convolve(x: Floats, weights: Floats, tail: Floats) -> Floats:
    """Each channel of x [rows, channels] with its weights [channels, taps].

    `tail` holds the taps - 1 rows before x, and is moved on past x.
    """
    window = np.concatenate([tail, x])
    tail[:] = window[len(x) :]
    total = np.zeros_like(x)
    for tap, tap_weights in enumerate(weights.T):
        total += window[tap : tap + len(x)] * tap_weights
    return total


def unit(x: Floats) -> Floats:
    """Scales each vector along the last axis to a length of one."""
    length: Floats = np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + UNIT_EPSILON)
    length[np.isinf(length)] = np.nan  # an overflow must not give zeros
    return x / length


def delta_rule(q: Floats, k: Floats, v: Floats, strength: Floats, decay: Floats, memory: Floats) -> Floats:
    """Writes each row to `memory` [heads, key_size, value_size] in turn, and reads it with the row's query.

    q, k and v are [rows, heads, size]; strength and decay are [rows, heads].
    """
    recalled = np.empty_like(v)
    for row in range(len(v)):
        memory *= decay[row, :, None, None]
        error = v[row, :, None] - k[row, :, None] @ memory
        memory += k[row, :, :, None] * (strength[row, :, None, None] * error)
        recalled[row] = (q[row, :, None] @ memory)[:, 0]
    return recalled
