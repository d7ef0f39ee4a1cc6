"""Biases, activations and the soft cap, against float64 applied to the plain product."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from cudarun.cuda.launchers.layout import Inputs, padded
from cudarun.cuda.launchers.matmul import Epilogue, matmul
from cudarun.model.blocks.activation import Activation
from cudarun.model.formats import WEIGHT_FORMATS
from tests.kernels.buffers import assert_close, count_rows, get, normal, pack, put
from tests.kernels.formats import encode_inputs
from tests.kernels.test_matmul import DP4A, PREFILL_WGMMA, every_kernel

INT8 = WEIGHT_FORMATS["int8"]  # the only format that every kernel takes
ROWS, COLUMNS, TOKENS = 300, 64, 11
NARROW_TYPES = {Epilogue.STORE_BF16: ml_dtypes.bfloat16, Epilogue.STORE_F16: np.float16}


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def gelu(gate, up):
    return gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) / 2 * up


def clamped(gate, up):
    gate = np.minimum(gate, 7)
    return gate * sigmoid(1.702 * gate) * (np.clip(up, -7, 7) + 1)


@pytest.fixture
def multiply(kernels):
    """Multiplies by a matrix whose products reach beyond 100, and one of whose rows is NaN."""
    rng = np.random.default_rng(0)
    weights, biases = normal(rng, ROWS, COLUMNS), normal(rng, ROWS)
    weights[7] = np.nan
    plain = pack(kernels, INT8, weights)
    padding = np.zeros(plain.shape.padded_rows - ROWS, np.float32)
    data = np.concatenate([get(kernels, plain.buffer, np.float32), biases, padding])
    biased = replace(plain, shape=replace(plain.shape, biased=True), buffer=put(kernels, data))
    values = normal(rng, TOKENS, COLUMNS) * np.geomspace(0.01, 10, TOKENS, dtype=np.float32)[:, None]
    inputs = Inputs(INT8.inputs, put(kernels, encode_inputs(INT8, values)))

    def multiply(epilogue, tiling, has_biases=False, **options):
        width = ROWS // 2 if epilogue.is_swiglu else ROWS
        dtype = np.dtype(NARROW_TYPES.get(epilogue, np.float32))
        output = kernels.device.allocate(dtype.itemsize * TOKENS * padded(width))
        rows = count_rows(kernels, TOKENS, TOKENS)
        matmul(
            kernels, output, biased if has_biases else plain, inputs, rows, epilogue, tiling=tiling, **options
        )
        result = get(kernels, output, dtype, TOKENS, -1)
        assert not result[:, width:].any()
        return result[:, :width]

    multiply.biases = biases
    return multiply


def assert_close_but_for_nan(actual, expected, tolerance):
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    assert_close(*map(np.nan_to_num, (actual, expected, tolerance)))


def test_every_kernel_adds_the_biases_before_the_clamped_swiglu(kernels, multiply):
    product = (multiply(Epilogue.STORE, DP4A) + multiply.biases).astype(np.float64)
    settings = {"has_biases": True, "activation": Activation.CLAMPED_SWIGLU}
    first, *others = (
        multiply(Epilogue.SWIGLU_FLOATS, each, **settings) for each in every_kernel(kernels, INT8)
    )
    expected = clamped(product[:, ::2], product[:, 1::2])
    assert_close_but_for_nan(first, expected, 2e-5 * np.abs(expected) + 1e-6)
    np.testing.assert_array_equal(others, [first] * len(others))


@pytest.mark.parametrize("scale", [1.0, 0.375])
@pytest.mark.parametrize("epilogue", NARROW_TYPES, ids=lambda epilogue: epilogue.name)
def test_16_bit_results_have_their_biases_and_their_scale(kernels, multiply, epilogue, scale):
    settings = {"has_biases": True, "scale": scale}
    expected = multiply(Epilogue.STORE, DP4A, **settings).astype(NARROW_TYPES[epilogue])
    for tiling in [DP4A] + [PREFILL_WGMMA] * kernels.device.architecture.has_wgmma:
        actual = multiply(epilogue, tiling, **settings)
        np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))


def test_gelu_and_the_soft_cap(multiply):
    product = multiply(Epilogue.STORE, DP4A).astype(np.float64)
    expected = gelu(product[:, ::2], product[:, 1::2])
    actual = multiply(Epilogue.SWIGLU_FLOATS, DP4A, activation=Activation.GEGLU)
    assert_close_but_for_nan(actual, expected, 2e-5 * np.abs(expected) + 1e-9)
    assert_close_but_for_nan(
        multiply(Epilogue.STORE_CAPPED, DP4A, scale=30.0), 30 * np.tanh(product / 30), 2e-5
    )
