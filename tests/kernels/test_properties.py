"""Seeded random cases, on the shapes that the other files have compiled."""

import numpy as np
import pytest

from cudarun.cuda.launchers.matmul import Epilogue
from tests.kernels import test_attention as attention
from tests.kernels import test_matmul as matmul
from tests.kernels import test_residual as residual
from tests.kernels import test_sampler as sampler
from tests.kernels.buffers import uneven

hypothesis = pytest.importorskip("hypothesis")
given, st = hypothesis.given, hypothesis.strategies

seeded = hypothesis.settings(max_examples=15, derandomize=True, database=None, deadline=None)
seeds = st.integers(0, 2**32 - 1)
spares = st.integers(0, 20)
samplings = st.fixed_dictionaries(
    {"temperature": st.sampled_from([0.0, 0.1, 0.7, 1.0, 2.5])},
    optional={
        "top_k": st.integers(1, 5000),
        "top_p": st.floats(0.01, 0.99),
        "min_p": st.floats(0.001, 0.9),
        "repetition_penalty": st.floats(0.5, 2),
        "presence_penalty": st.floats(-2, 2),
        "frequency_penalty": st.floats(-2, 2),
        "logit_bias": st.dictionaries(st.integers(0, 4099), st.floats(-20, 20), max_size=4),
        "top_logprobs": st.integers(1, 64),
    },
)


@seeded
@given(seed=seeds, count=st.integers(1, 40), spare=spares, exponent=st.integers(-12, 12))
def test_dense_products_of_any_size(kernels, format, seed, count, spare, exponent):
    values = uneven(np.random.default_rng(seed), count, 192) * np.float32(4.0**exponent)
    product = matmul.Product.random(kernels, format, Epilogue.ACCUMULATE, 576, 192)
    product.check(matmul.every_kernel(kernels, format), count, spare=spare, seed=seed, values=values)


@pytest.fixture(scope="module")
def experts(kernels, format):
    return matmul.Product.random(kernels, format, Epilogue.SWIGLU, matmul.EXPERTS, 128, 320)


@seeded
@given(seed=seeds, count=st.integers(1, 40), spare=spares, in_use=st.integers(matmul.TOP_K, matmul.EXPERTS))
def test_expert_products_under_any_routing(experts, seed, count, spare, in_use):
    rng = np.random.default_rng(seed)
    choices = rng.permutation(matmul.EXPERTS)[matmul.random_choices(rng, count, in_use, matmul.TOP_K)]
    experts.check(
        matmul.every_kernel(experts.kernels, experts.format), count, spare=spare, seed=seed, choices=choices
    )


@seeded
@given(seed=seeds, count=st.integers(1, 70), spare=spares, exponent=st.integers(-6, 8))
def test_routing_of_any_batch(kernels, seed, count, spare, exponent):
    values = uneven(np.random.default_rng(seed), count, 576) * np.float32(4.0**exponent)
    residual.Case(kernels, residual.Q8, values, spare).check_routing(
        residual.random_router(37, 576), 3, False
    )


@seeded
@given(
    seed=seeds,
    heads=st.sampled_from(attention.SMALL),
    lengths=st.lists(st.just(1) | st.integers(1, 130), min_size=2, max_size=6),
    blocks=st.integers(1, 4),
)
def test_attention_has_the_same_bits_however_a_sequence_is_cut(kernels, seed, heads, lengths, blocks):
    layer = attention.Layer(kernels, heads, sum(lengths))
    qkv = layer.random_qkv(sum(lengths), seed)
    pieces = layer.in_pieces(qkv, np.cumsum(lengths).tolist(), blocks=blocks)
    layer.check(pieces, qkv)
    np.testing.assert_array_equal(layer.in_pieces(qkv, []), pieces)


@seeded
@given(
    seed=st.integers(0, 2**64 - 1),
    position=st.integers(0, 2**20),
    rows=st.lists(samplings, min_size=3, max_size=3),
)
def test_any_sampling_settings_draw_what_numpy_draws(kernels, seed, position, rows):
    logits = sampler.random_logits(len(rows), sampler.PADDED[0], seed)
    sampler.Batch(kernels, sampler.PADDED, rows, seed).check(logits, position)
