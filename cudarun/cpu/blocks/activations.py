"""The functions that blocks apply to each value alone."""

import math

import numpy as np

from cudarun.model.blocks.activation import CLAMP_LIMIT, CLAMPED_SLOPE, Activation
from cudarun.protocol import Floats


def sigmoid(x: Floats) -> Floats:
    result: Floats = 1 / (1 + np.exp(-x))
    return result


def silu(x: Floats) -> Floats:
    result: Floats = x / (1 + np.exp(-x))
    return result


def gelu(x: Floats) -> Floats:
    result: Floats = x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return result


def activate(activation: Activation, gate: Floats, up: Floats) -> Floats:
    if activation is Activation.CLAMPED_SWIGLU:
        gate, up = np.minimum(gate, CLAMP_LIMIT), np.clip(up, -CLAMP_LIMIT, CLAMP_LIMIT)
        return gate * sigmoid(CLAMPED_SLOPE * gate) * (up + 1)
    return (gelu(gate) if activation is Activation.GEGLU else silu(gate)) * up


def softplus(x: Floats) -> Floats:
    result: Floats = np.logaddexp(x, np.float32(0))
    return result
