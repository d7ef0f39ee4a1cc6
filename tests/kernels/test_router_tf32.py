"""router_tf32.cu."""

import numpy as np
import pytest

from cudarun.cuda.launchers.router import _TF32_TILINGS, score_experts_tf32
from cudarun.cuda.weights import pad_columns
from cudarun.model.limits import MAX_GPU_HIDDEN
from tests.kernels.buffers import assert_close, count_rows, get, is_poison, poisoned, put, put_rows, uneven
from tests.kernels.formats import as_tf32

CAPACITIES = [min(most, 10_000) for most in _TF32_TILINGS]


def score(kernels, router, values, capacity):
    """Returns the scores, once the counts are seen to be cleared and the spare rows untouched."""
    (experts, hidden), count = router.shape, len(values)
    scores, counts = poisoned(kernels, 4 * capacity * experts), poisoned(kernels, 4 * experts)
    operands = put(kernels, pad_columns(router)), put_rows(kernels, pad_columns(values), capacity)
    rows = count_rows(kernels, count, capacity)
    score_experts_tf32(kernels, scores, counts, *operands, rows, experts, hidden)
    result = get(kernels, scores, np.float32, capacity, experts)
    assert is_poison(result[count:])
    assert not get(kernels, counts, np.int32).any()
    return result[:count]


def draw(experts, rows, hidden):
    return np.split(uneven(np.random.default_rng(0), experts + rows, hidden), [experts])


@pytest.mark.parametrize(("experts", "hidden"), [(1, 64), (37, 576), (257, 2816), (9, MAX_GPU_HIDDEN)])
def test_scores_are_the_product_of_the_operands_leading_bits_also_for_one_row(kernels, experts, hidden):
    router, values = draw(experts, 3, hidden)
    values[1] *= 1e5
    actual, size = score(kernels, router, values, 4), np.abs(values) @ np.abs(router).T
    assert_close(actual, as_tf32(values) @ as_tf32(router).T, 2e-6 * size)
    assert_close(actual, values.astype(np.float64) @ router.T, 2**-9 * size)
    np.testing.assert_array_equal(score(kernels, router, values[1:2], 1), actual[1:2])


@pytest.mark.parametrize("capacity", CAPACITIES[1:])
def test_every_tiling_gives_the_same_bits(kernels, capacity):
    router, values = draw(131, min(capacity - 1, 131), 576)
    one_by_one = [score(kernels, router, values[row : row + 1], 1)[0] for row in (0, len(values) - 1)]
    actual = score(kernels, router, values, capacity)
    np.testing.assert_array_equal(actual[[0, -1]], one_by_one)
    assert_close(actual, as_tf32(values) @ as_tf32(router).T, 2e-6 * np.abs(values) @ np.abs(router).T)


@pytest.mark.parametrize("capacity", [16, CAPACITIES[-1]])
def test_a_row_that_is_not_finite_spoils_itself_and_no_other(kernels, capacity):
    router, values = draw(5, 11, 256)
    values[3, 200] = np.nan
    assert (np.isnan(score(kernels, router, values, capacity)) == (np.arange(11) == 3)[:, None]).all()
