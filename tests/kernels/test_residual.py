"""add_norm.cu, add_post_norm.cu, router.cu and route.cu."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from cudarun.cuda.launchers.layout import Inputs, input_row_bytes
from cudarun.cuda.launchers.residual import Mixture, Norm, PostNorm, Residual
from cudarun.cuda.launchers.routing import Routing, norm_and_route
from cudarun.cuda.weights import pad_columns
from cudarun.model.formats import WEIGHT_FORMATS
from cudarun.model.limits import MAX_GPU_HIDDEN
from tests.kernels.buffers import (
    assert_close,
    count_rows,
    get,
    is_poison,
    normal,
    poisoned,
    put,
    put_rows,
    uneven,
)
from tests.kernels.formats import assert_inputs_close, decode_inputs

EPSILON = 1e-5
Q8 = WEIGHT_FORMATS["q8_0"]


class Case:
    """Rows of a residual stream on the device, and a norm's weights."""

    def __init__(self, kernels, format, values, spare=0):
        self.kernels, self.format, self.values = kernels, format, values
        self.count, self.hidden = values.shape
        self.capacity = self.count + spare
        self.rows = count_rows(kernels, self.count, self.capacity)
        self.weights = 1 + normal(np.random.default_rng(7), self.hidden) / 4
        residual = put_rows(kernels, pad_columns(values), self.capacity)
        normalized = poisoned(kernels, self.capacity * input_row_bytes(format.inputs, self.hidden))
        self.residual = Residual(kernels, self.hidden, EPSILON, residual)
        self.norm = Norm(put(kernels, pad_columns(self.weights)), Inputs(format.inputs, normalized))

    def read(self, buffer, dtype):
        """The live rows of a buffer, whose others have to be untouched."""
        values = get(self.kernels, buffer, dtype, self.capacity, -1)
        assert is_poison(values[self.count :])
        return values[: self.count]

    def check_normalized(self, values):
        expected = values * inverse_rms(values) * self.weights
        actual = self.read(self.norm.output.buffer, np.uint8)
        assert_inputs_close(self.format, actual, expected, 1e-6 * np.abs(expected))

    def route(self, router, top_k, renormalize, has_shared=False, biases=None, scales=None, weights=None):
        """Returns the choices and gates, once the grouping by expert is seen to match them."""
        kernels, experts = self.kernels, len(router)
        routing = Routing.allocate(partial(poisoned, kernels), experts, top_k, self.capacity, has_shared)
        routing = replace(routing, renormalize=renormalize, biased=biases is not None)
        if scales is not None:
            routing = replace(routing, scales=put(kernels, pad_columns(scales)))
        router = put(kernels, np.append(pad_columns(router), [] if biases is None else biases), np.float32)
        norm_and_route(self.residual, self.norm, router, routing, self.rows, weights)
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


@pytest.mark.parametrize("hidden", [192, 576, MAX_GPU_HIDDEN])
def test_norm_matches_float64_and_leaves_the_residual_alone(kernels, format, hidden):
    x = Case(kernels, format, rows_of_all_sizes(hidden), spare=2)
    x.residual.normalize(x.norm, x.rows)
    x.check_normalized(x.values)
    np.testing.assert_array_equal(x.read(x.residual.buffer, np.float32), pad_columns(x.values))


def test_norm_gathers_the_rows_that_have_outputs(kernels, format):
    x, sources = Case(kernels, format, rows_of_all_sizes(576), spare=1), [5, 0, 0, 2, 1, 5]
    x.residual.normalize(x.norm, x.rows, source_rows=put(kernels, sources, np.int32))
    x.check_normalized(x.values[sources])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_norm_does_not_hide_a_value_that_is_not_finite(kernels, format, bad):
    values = rows_of_all_sizes(576)
    values[1, 300] = bad
    x = Case(kernels, format, values)
    x.residual.normalize(x.norm, x.rows)
    finite = np.isfinite(decode_inputs(format, x.read(x.norm.output.buffer, np.uint8), 576)).all(1)
    assert finite.tolist() == [True, False, True, True, True, True]


@pytest.mark.parametrize(("hidden", "top_k"), [(192, 1), (576, 8)])
def test_gated_expert_outputs_join_the_residual_before_the_norm(kernels, format, hidden, top_k):
    x, rng = Case(kernels, format, rows_of_all_sizes(hidden), spare=2), np.random.default_rng(1)
    outputs, gates = normal(rng, x.count, top_k, hidden), rng.random((x.count, top_k), np.float32)
    buffers = put_rows(kernels, pad_columns(outputs), x.capacity), put_rows(kernels, gates, x.capacity)
    x.residual.normalize(x.norm, x.rows, adding=Mixture(*buffers, top_k, 0.22))
    terms = 0.22 * outputs.astype(np.float64) * gates[..., None]
    residual, size = x.read(x.residual.buffer, np.float32), np.abs(x.values) + np.abs(terms).sum(1)
    assert_close(residual, pad_columns(x.values + terms.sum(1)), 5e-7 * pad_columns(size))
    x.check_normalized(residual[:, :hidden])


@pytest.mark.parametrize(
    ("hidden", "experts", "top_k", "renormalize"),
    [(192, 4, 4, True), (576, 37, 3, False), (576, 128, 8, True)],
)
def test_routing_matches_float64(kernels, format, hidden, experts, top_k, renormalize):
    x = Case(kernels, format, rows_of_all_sizes(hidden), spare=2)
    x.check_routing(random_router(experts, hidden), top_k, renormalize)


@pytest.mark.parametrize(("experts", "top_k", "renormalize"), [(256, 8, True), (5, 2, False)])
def test_a_shared_expert_takes_the_last_rank_and_no_part_in_the_softmax(kernels, experts, top_k, renormalize):
    values, router = rows_of_all_sizes(576), random_router(experts + 1, 576)
    router[-1] *= 4  # it would often win
    choices, gates = Case(kernels, Q8, values, spare=2).route(router, top_k + 1, renormalize, has_shared=True)
    without = Case(kernels, Q8, values).check_routing(router[:-1], top_k, renormalize)
    np.testing.assert_array_equal((choices[:, :-1], gates[:, :-1]), without)
    assert (choices[:, -1] == experts).all()
    expected = 1 / (1 + np.exp(-(values * inverse_rms(values)) @ router[-1]))
    assert_close(gates[:, -1], expected, 2e-5 * expected)


def test_biases_decide_beside_normalised_scores_and_scales_multiply_the_gates(kernels):
    values, router, rng = rows_of_all_sizes(576), random_router(37, 576), np.random.default_rng(2)
    settings = {"biases": normal(rng, 37), "scales": 1 + normal(rng, 37) / 4}
    choices, gates = Case(kernels, Q8, values).route(router, 3, True, **settings)
    scores = (values * inverse_rms(values)) @ router.T + settings["biases"]
    np.testing.assert_array_equal(choices, np.argsort(-scores)[:, :3])
    mass = np.exp(np.take_along_axis(scores, choices, 1))
    expected = mass / mass.sum(1, keepdims=True) * settings["scales"][choices]
    assert_close(gates, expected, 2e-5 * expected)
    for capacity in 32, 128, 513:  # each with another shape of the router's thread blocks
        actual = Case(kernels, Q8, values, capacity - len(values)).route(router, 3, True, **settings)
        np.testing.assert_array_equal(actual, (choices, gates))


@pytest.mark.parametrize("top_k", [0, 3])
def test_a_result_is_normalised_and_added_and_the_stream_scaled(kernels, top_k):
    x, rng = Case(kernels, Q8, rows_of_all_sizes(576), spare=2), np.random.default_rng(1)
    result, weights = rows_of_all_sizes(576)[::-1], 1 + normal(rng, 3, 576) / 4
    added, mixture = result, None
    if top_k:
        outputs, gates = normal(rng, x.count, top_k, 576), rng.random((x.count, top_k), np.float32)
        buffers = put_rows(kernels, pad_columns(outputs), x.capacity), put_rows(kernels, gates, x.capacity)
        mixture, mixed = Mixture(*buffers, top_k, 1.0), (outputs.astype(np.float64) * gates[..., None]).sum(1)
        added = result * inverse_rms(result) * weights[1] + mixed * inverse_rms(mixed) * weights[2]
    buffers = put_rows(kernels, pad_columns(result), x.capacity), put(kernels, pad_columns(weights))
    x.residual.add_post_norm(PostNorm(*buffers, put(kernels, [0.7], np.float32)), x.norm, x.rows, mixture)
    added = added * inverse_rms(added) * weights[0]
    residual, size = x.read(x.residual.buffer, np.float32), np.abs(x.values) + np.abs(added) + 1
    assert_close(residual, pad_columns(0.7 * (x.values + added)), 1e-6 * pad_columns(size))
    x.check_normalized(residual[:, :576])


def test_routing_has_the_same_bits_at_every_batch_size(kernels):
    values, router = uneven(np.random.default_rng(0), 67, 576), random_router(37, 576)
    expected = Case(kernels, Q8, values).check_routing(router, 3, False)
    for count, capacity in [(1, 1), (7, 8), (9, 9), (61, 64), (66, 512), (67, 513), (43, 4096)]:
        actual = Case(kernels, Q8, values[-count:], capacity - count).route(router, 3, False)
        for part, whole in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(part, whole[-count:])


def test_bringing_weights_to_l2_changes_no_choice_and_stays_within_them(kernels):
    values, router = uneven(np.random.default_rng(0), 8, 576), random_router(4, 576)
    expected = Case(kernels, Q8, values).route(router, 2, True)
    for nbytes in 16, 100_000:
        actual = Case(kernels, Q8, values).route(router, 2, True, weights=poisoned(kernels, nbytes))
        np.testing.assert_array_equal(actual, expected)


def test_ties_go_to_the_lower_expert_and_most_experts_get_no_row(kernels):
    values, router = np.abs(uneven(np.random.default_rng(0), 8, 576)), np.zeros((128, 576), np.float32)
    router[[127, 96, 64, 33, 32]], router[70], router[0] = 0.001, 0.002, -0.001
    values[7] = 0
    choices, _ = Case(kernels, Q8, values).check_routing(router, 8, True)
    assert choices.tolist() == [[70, 32, 33, 64, 96, 127, 1, 2]] * 7 + [list(range(8))]


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_still_goes_to_distinct_experts(kernels, bad):
    values = rows_of_all_sizes(576)
    values[1, 300] = bad
    choices, gates = Case(kernels, Q8, values).route(random_router(37, 576), 3, False)
    assert (np.diff(np.sort(choices)) > 0).all()
    assert np.isfinite(gates).all(1).tolist() == [True, False, True, True, True, True]
