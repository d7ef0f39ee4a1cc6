"""add_norm.cu, router.cu and route.cu."""

import numpy as np
import pytest

from cudarun.cuda.launchers.matmul import Routing
from cudarun.cuda.launchers.residual import MAX_HIDDEN, Stream
from cudarun.cuda.layout import FORMATS
from cudarun.cuda.weights import pad_columns
from tests.kernels.buffers import (
    assert_close,
    assert_inputs_close,
    count_rows,
    decode_inputs,
    get,
    is_poison,
    normal,
    poisoned,
    put,
    put_rows,
    uneven,
)

EPSILON = 1e-5
Q8 = FORMATS["q8_0"]


class Residual:
    """Rows of a residual stream on the device, and a norm's weights."""

    def __init__(self, kernels, format, values, spare=0):
        self.kernels, self.format, self.values = kernels, format, values
        self.count, self.hidden = values.shape
        self.capacity = self.count + spare
        self.rows = count_rows(kernels, self.count, self.capacity)
        self.norm = 1 + normal(np.random.default_rng(7), self.hidden) / 4
        self.weights = put(kernels, pad_columns(self.norm))
        residual = put_rows(kernels, pad_columns(values), self.capacity)
        normalized = poisoned(kernels, self.capacity * format.input_row_bytes(self.hidden))
        self.stream = Stream(kernels, format, self.hidden, EPSILON, residual, normalized)

    def read(self, buffer, dtype):
        """The live rows of a buffer, whose others have to be untouched."""
        values = get(self.kernels, buffer, dtype, self.capacity, -1)
        assert is_poison(values[self.count :])
        return values[: self.count]

    def check_normalized(self, values):
        expected = values * inverse_rms(values) * self.norm
        actual = self.read(self.stream.normalized, np.uint8)
        assert_inputs_close(self.format, actual, expected, 1e-6 * np.abs(expected))

    def route(self, router, top_k, renormalize):
        """Returns the choices and gates, once the grouping by expert is seen to match them."""
        kernels, experts = self.kernels, len(router)
        buffers = [poisoned(kernels, size) for size in Routing.sizes(experts, top_k, self.capacity)]
        routing, router = Routing(experts, top_k, self.capacity, *buffers), put(kernels, pad_columns(router))
        self.stream.norm_and_route(routing, router, self.weights, self.rows, renormalize)
        choices, counts = self.read(routing.choices, np.int32), get(kernels, routing.counts, np.int32)
        assert counts.tolist() == np.bincount(choices.ravel(), minlength=experts).tolist()
        for expert, members in enumerate(get(kernels, routing.members, np.int32, experts, -1)):
            assert sorted(members[: counts[expert]]) == np.flatnonzero(choices == expert).tolist()
            assert is_poison(members[counts[expert] :])
        return choices, self.read(routing.gates, np.float32)

    def check_routing(self, router, top_k, renormalize):
        choices, gates = self.route(router, top_k, renormalize)
        self.check_normalized(self.values)
        scores = (self.values * inverse_rms(self.values)) @ router.T
        # Rounding may swap experts whose scores all but tie.
        assert_close(np.take_along_axis(scores, choices, 1), -np.sort(-scores)[:, :top_k], 1e-5)
        assert (np.diff(np.sort(choices)) > 0).all()
        mass = np.exp(scores - scores.max(1, keepdims=True))
        chosen = np.take_along_axis(mass, choices, 1)
        expected = chosen / (chosen if renormalize else mass).sum(1, keepdims=True)
        assert_close(gates, expected, 2e-5 * expected)
        return choices, gates


def inverse_rms(values):
    return (np.square(values, dtype=np.float64).mean(1, keepdims=True) + EPSILON) ** -0.5


def rows_of_all_sizes(hidden):
    """Ordinary rows, a residual of 1e5, one that epsilon decides, zeros, and a lone outlier."""
    values = uneven(np.random.default_rng(0), 6, hidden) * np.float32([1, 3, 1e5, 1e-3, 0, 1])[:, None]
    values[5, -1] = 1e5
    return values


def random_router(experts, hidden):
    return normal(np.random.default_rng(1), experts, hidden) * hidden**-0.5


@pytest.mark.parametrize("hidden", [192, 576, MAX_HIDDEN])
def test_norm_matches_float64_and_leaves_the_residual_alone(kernels, format, hidden):
    x = Residual(kernels, format, rows_of_all_sizes(hidden), spare=2)
    x.stream.norm(x.weights, x.rows)
    x.check_normalized(x.values)
    np.testing.assert_array_equal(x.read(x.stream.residual, np.float32), pad_columns(x.values))


def test_norm_gathers_the_rows_that_have_outputs(kernels, format):
    x, sources = Residual(kernels, format, rows_of_all_sizes(576), spare=1), [5, 0, 0, 2, 1, 5]
    x.stream.norm(x.weights, x.rows, put(kernels, sources, np.int32))
    x.check_normalized(x.values[sources])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_norm_does_not_hide_a_value_that_is_not_finite(kernels, format, bad):
    values = rows_of_all_sizes(576)
    values[1, 300] = bad
    x = Residual(kernels, format, values)
    x.stream.norm(x.weights, x.rows)
    finite = np.isfinite(decode_inputs(format, x.read(x.stream.normalized, np.uint8), 576)).all(1)
    assert finite.tolist() == [True, False, True, True, True, True]


@pytest.mark.parametrize(("hidden", "top_k"), [(192, 1), (576, 8)])
def test_gated_expert_outputs_join_the_residual_before_the_norm(kernels, format, hidden, top_k):
    x, rng = Residual(kernels, format, rows_of_all_sizes(hidden), spare=2), np.random.default_rng(1)
    outputs, gates = normal(rng, x.count, top_k, hidden), rng.random((x.count, top_k), np.float32)
    unused, on_device = poisoned(kernels, 4), put_rows(kernels, gates, x.capacity)
    routing = Routing(8, top_k, x.capacity, unused, unused, on_device, unused, unused)
    x.stream.combine_and_norm(
        put_rows(kernels, pad_columns(outputs), x.capacity), routing, 0.22, x.weights, x.rows
    )
    terms = 0.22 * outputs.astype(np.float64) * gates[..., None]
    residual, size = x.read(x.stream.residual, np.float32), np.abs(x.values) + np.abs(terms).sum(1)
    assert_close(residual, pad_columns(x.values + terms.sum(1)), 5e-7 * pad_columns(size))
    x.check_normalized(residual[:, :hidden])


@pytest.mark.parametrize(
    ("hidden", "experts", "top_k", "renormalize"),
    [(192, 4, 4, True), (576, 37, 3, False), (576, 128, 8, True)],
)
def test_routing_matches_float64(kernels, format, hidden, experts, top_k, renormalize):
    x = Residual(kernels, format, rows_of_all_sizes(hidden), spare=2)
    x.check_routing(random_router(experts, hidden), top_k, renormalize)


def test_routing_has_the_same_bits_at_every_batch_size(kernels):
    values, router = uneven(np.random.default_rng(0), 67, 576), random_router(37, 576)
    expected = Residual(kernels, Q8, values).check_routing(router, 3, False)
    for count, capacity in [(1, 1), (7, 8), (9, 9), (61, 64), (66, 512), (67, 513), (43, 4096)]:
        actual = Residual(kernels, Q8, values[-count:], capacity - count).route(router, 3, False)
        for part, whole in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(part, whole[-count:])


def test_ties_go_to_the_lower_expert_and_most_experts_get_no_row(kernels):
    values, router = np.abs(uneven(np.random.default_rng(0), 8, 576)), np.zeros((128, 576), np.float32)
    router[[127, 96, 64, 33, 32]], router[70], router[0] = 0.001, 0.002, -0.001
    values[7] = 0
    choices, _ = Residual(kernels, Q8, values).check_routing(router, 8, True)
    assert choices.tolist() == [[70, 32, 33, 64, 96, 127, 1, 2]] * 7 + [list(range(8))]


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_still_goes_to_distinct_experts(kernels, bad):
    values = rows_of_all_sizes(576)
    values[1, 300] = bad
    choices, gates = Residual(kernels, Q8, values).route(random_router(37, 576), 3, False)
    assert (np.diff(np.sort(choices)) > 0).all()
    assert np.isfinite(gates).all(1).tolist() == [True, False, True, True, True, True]
