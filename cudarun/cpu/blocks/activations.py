"""The functions that blocks apply to each value alone."""

import numpy as np

from cudarun.protocol import Floats


def sigmoid(x: Floats) -> Floats:
    result: Floats = 1 / (1 + np.exp(-x))
    return result


def silu(x: Floats) -> Floats:
    result: Floats = x / (1 + np.exp(-x))
    return result


def softplus(x: Floats) -> Floats:
    result: Floats = np.logaddexp(x, np.float32(0))
    return result
