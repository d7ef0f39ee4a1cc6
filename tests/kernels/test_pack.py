"""pack.cu, read back through embed.cu."""

import ml_dtypes
import numpy as np
import pytest

from cudarun.cuda.launchers.layout import MatrixShape, PackedMatrix, padded
from cudarun.cuda.launchers.packing import Packer
from cudarun.cuda.launchers.residual import Residual
from cudarun.cuda.weights import pad_columns
from cudarun.model.formats.q8_0 import quantize_q8_0
from cudarun.model.tensors import RandomMatrix, to_float32
from tests.kernels.buffers import count_rows, get, is_poison, pack, poisoned, put, uneven
from tests.kernels.formats import as_stored

SOURCES = {
    "float32": lambda values: values,
    "float16": lambda values: values.astype(np.float16),
    "bfloat16": lambda values: values.astype(ml_dtypes.bfloat16),
    "Q8_0": quantize_q8_0,
}


def embed(kernels, matrix, tokens, *, slots=(0,), last=(0,), scale=1.0, spare=0):
    columns, capacity = matrix.shape.columns, len(tokens) + spare
    residual = poisoned(kernels, capacity * padded(columns) * 4)
    stream = Residual(kernels, columns, 0.0, residual)
    tables = [put(kernels, table, np.int32) for table in (tokens, slots, last)]
    stream.embed(matrix, *tables, count_rows(kernels, len(tokens), capacity), scale)
    return get(kernels, residual, np.float32, capacity, -1)


def assert_holds(kernels, matrix, expected):
    """`expected` is [experts, rows, columns], and all padding is zero."""
    expected = np.pad(expected, [(0, 0), (0, matrix.shape.padded_rows - matrix.shape.rows), (0, 0)])
    expected = pad_columns(np.concatenate(expected))
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(embed(kernels, matrix, range(len(expected))), expected)


def empty(kernels, format, *sizes):
    shape = MatrixShape(format, *sizes)
    return PackedMatrix("test", shape, kernels.device.allocate(shape.nbytes))


def rounded(format, values):
    return as_stored(format, values)[..., : values.shape[-1]]


def after_packing(format, source):
    exact = source.dtype.names and format.name == "q8_0"
    return to_float32(source) if exact else rounded(format, to_float32(source))


@pytest.mark.parametrize("columns", [192, 576])
@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_type_is_rounded_as_on_the_host(kernels, format, kind, columns):
    values = uneven(np.random.default_rng(0), 131, columns)
    values[1, :32] = 0
    values[2, :32] = [127, *np.arange(-15, 16) + 0.5]  # halves round away from zero
    source, matrix = SOURCES[kind](values), empty(kernels, format, 131, columns)
    Packer(kernels, source.nbytes).fill(matrix, [source])
    assert_holds(kernels, matrix, after_packing(format, source)[None])


def test_columns_that_end_inside_a_block_are_padded_with_zeros(kernels, format):
    values = uneven(np.random.default_rng(0), 5, 77)
    assert_holds(kernels, pack(kernels, format, values), rounded(format, values)[None])


@pytest.mark.parametrize("staged_rows", [1, 30, 1000])
def test_experts_of_mixed_types_interleave_through_a_staging_buffer_of_any_size(kernels, format, staged_rows):
    rng, kinds = np.random.default_rng(0), ["float32", "float32", "Q8_0", "float16"]
    matrix, packer = empty(kernels, format, 2 * 21, 192, 4), Packer(kernels, staged_rows * 192 * 4)
    expected = np.zeros((4, 2 * 21, 192), np.float32)
    for offset in (0, 1):
        sources = [SOURCES[kind](uneven(rng, 21, 192)) for kind in kinds]
        packer.fill(matrix, sources, offset, 2)
        expected[:, offset::2] = [after_packing(format, source) for source in sources]
    assert_holds(kernels, matrix, expected)


def test_random_weights_have_their_spread_and_depend_only_on_their_seed(kernels, format):
    matrix = empty(kernels, format, 128, 192, 3)
    Packer(kernels, 256).fill(matrix, [RandomMatrix((128, 192), 0.02, seed) for seed in (1, 2, 1)])
    stored = embed(kernels, matrix, range(3 * matrix.shape.padded_rows))
    first, other, again = stored.reshape(3, matrix.shape.padded_rows, -1)[:, :128, :192]
    assert abs(first.mean()) < 5e-4
    assert first.std() == pytest.approx(0.02, rel=0.02)
    assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.03
    assert np.linalg.matrix_rank(first) == 128
    np.testing.assert_array_equal(again, first)


def test_embedding_scales_a_token_or_its_slots_last_sample(kernels, format):
    table = uneven(np.random.default_rng(0), 259, 576)
    tables = {"slots": [0, 2, 1, 0], "last": [17, 99, 257]}
    actual = embed(kernels, pack(kernels, format, table), [258, -1, 0, -1], **tables, scale=12.5, spare=2)
    expected = rounded(format, table)[[258, 257, 0, 17]] * np.float32(12.5)
    np.testing.assert_array_equal(actual[:4], pad_columns(expected))
    assert is_poison(actual[4:])
