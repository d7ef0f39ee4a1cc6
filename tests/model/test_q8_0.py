import gguf
import ml_dtypes
import numpy as np
import pytest

from cudarun.model.formats.q8_0 import quantize_q8_0
from cudarun.model.tensors import to_float32
from tests.checkpoint.helpers import Q8_0


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_quantisation_has_the_bits_of_llama_cpp(dtype):
    values = np.random.default_rng(0).standard_normal((700, 192)).astype(dtype)
    values[0] = 0
    values[1, :6] = [127, 0.5, -0.5, 2.5, -2.5, 0.49999997]
    expected = gguf.quantize(values.astype(np.float32), Q8_0)
    np.testing.assert_array_equal(quantize_q8_0(values).view(np.uint8), expected)
    np.testing.assert_array_equal(to_float32(quantize_q8_0(values)), gguf.dequantize(expected, Q8_0))


def test_partial_block_is_padded_with_zeros():
    values = np.full((2, 40), 127, np.float32)
    np.testing.assert_array_equal(to_float32(quantize_q8_0(values)), np.pad(values, ((0, 0), (0, 24))))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_non_finite_weight_is_not_hidden(bad):
    values = np.ones((1, 64), np.float32)
    values[0, 3] = bad
    assert np.isfinite(quantize_q8_0(values)["scale"]).tolist() == [[False, True]]
