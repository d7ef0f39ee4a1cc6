"""gemv_dp4a.cu, gemm_split_k.cu, gemm_tiled.cu and gemm_wgmma.cu."""

from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
import pytest

from cudarun.cuda.driver.device import Architecture
from cudarun.cuda.launchers import feed_forward
from cudarun.cuda.launchers.layout import Inputs, MatrixShape, input_row_bytes, padded
from cudarun.cuda.launchers.matmul import Epilogue, count_tokens, matmul
from cudarun.cuda.launchers.routing import Routing
from cudarun.cuda.launchers.tilings import InputPath, SplitK, Tiled, Wgmma, fits
from cudarun.cuda.launchers.tuning import choose_tiling
from cudarun.cuda.weights import pad_columns
from cudarun.model.formats import WEIGHT_FORMATS
from cudarun.model.formats.base import TILE_ROWS
from tests.devices import H200
from tests.kernels.buffers import (
    assert_close,
    count_rows,
    get,
    is_poison,
    normal,
    pack,
    poisoned,
    put,
    put_rows,
    uneven,
)
from tests.kernels.formats import as_stored, assert_inputs_close, decode_inputs, encode_inputs

SPLIT_K = SplitK(group_size=16, tiles=4, warps=5, depth=2)
DP4A, SHARING = replace(SPLIT_K, group_size=1), replace(SPLIT_K, input_path=InputPath.COPIED)
TILED = Tiled(warp_tiles=1, group_size=32, passes=2)
WGMMA = Wgmma(group_size=16, teams=1, warp_tiles=1, stages=3, steps_at_once=2)
WIDE_WGMMA = Wgmma(group_size=64, teams=2, warp_tiles=2, stages=2)
PREFILL_WGMMA = replace(WIDE_WGMMA, group_size=128, stages=3, claims_jobs=True, stages_results=True)
EXPERTS, TOP_K = 37, 3
SCALE = 0.375
EPILOGUES = [Epilogue.STORE, Epilogue.ACCUMULATE, Epilogue.SWIGLU, Epilogue.STORE_BF16]
# Rows, columns, experts and epilogue: Qwen3-30B-A3B's matrices, and the widest of a dense 8B model.
REAL_MATRICES = {
    "qkv": (5120, 2048, 0, Epilogue.STORE),
    "out": (2048, 4096, 0, Epilogue.ACCUMULATE),
    "head": (151936, 2048, 0, Epilogue.STORE),
    "experts gate_up": (1536, 2048, 128, Epilogue.SWIGLU),
    "experts down": (2048, 768, 128, Epilogue.STORE),
    "gate_up": (24576, 4096, 0, Epilogue.SWIGLU),
    "down": (4096, 12288, 0, Epilogue.ACCUMULATE),
}


def every_kernel(kernels, format):
    has_wgmma = format.has_wgmma and kernels.device.architecture.has_wgmma
    return [SPLIT_K, SHARING, TILED] + [DP4A] * format.has_dp4a + [WGMMA, WIDE_WGMMA] * has_wgmma


def random_choices(rng, count, experts, top_k):
    return rng.random((count, experts)).argsort()[:, :top_k]


class Product:
    """A matrix on the device, to be multiplied with any tiling and compared with float64."""

    def __init__(self, kernels, matrix, epilogue, values):
        self.kernels, self.matrix, self.format, self.epilogue = kernels, matrix, matrix.shape.format, epilogue
        self.weights = values.astype(np.float64)

    @classmethod
    def rounding(cls, kernels, format, epilogue, weights):
        return cls(kernels, pack(kernels, format, weights), epilogue, as_stored(format, weights))

    @classmethod
    def random(cls, kernels, format, epilogue, *shape):
        return cls.rounding(
            kernels, format, epilogue, uneven(np.random.default_rng(0), *shape) * shape[-1] ** -0.5
        )

    def check(self, tilings, count, *, spare=0, choices=None, seed=1, values=None):
        """Every tiling is right on `count` rows, with the same bits, and leaves the `spare` rows alone."""
        rng, shape = np.random.default_rng(seed), self.matrix.shape
        ranks = 1 if choices is None else choices.shape[1]
        swiglu = self.epilogue is Epilogue.SWIGLU
        inputs_per_row = 1 if swiglu else ranks
        values = uneven(rng, count * inputs_per_row, shape.columns) if values is None else values
        encoded = encode_inputs(self.format, values)
        inputs = Inputs(self.format.inputs, put_rows(self.kernels, encoded, (count + spare) * inputs_per_row))
        rows = count_rows(self.kernels, count, count + spare)
        routing = None if choices is None else self._routing(rng, choices, count + spare)
        start = self._start(rng, count * ranks)

        results = []
        for tiling in tilings:
            output = put_rows(self.kernels, start, (count + spare) * ranks)
            if swiglu:
                self._swiglu(output, inputs, rows, routing, tiling)
            else:
                options = {"scale": SCALE, "routing": routing, "tiling": tiling}
                matmul(self.kernels, output, self.matrix, inputs, rows, self.epilogue, **options)
            results.append(get(self.kernels, output, start.dtype, -1, start.shape[1]))

        assert is_poison(results[0][len(start) :])
        values = decode_inputs(self.format, encoded, shape.columns)
        self._compare(results[0][: len(start)], start, values.repeat(ranks // inputs_per_row, 0), choices)
        for tiling, result in zip(tilings, results, strict=True):
            np.testing.assert_array_equal(result.view(np.uint8), results[0].view(np.uint8), str(tiling))

    def _swiglu(self, output, inputs, rows, routing, tiling):
        width = self.matrix.shape.rows // 2
        floats = self.kernels.device.allocate(count_tokens(rows, routing) * padded(width) * 4)
        hidden = feed_forward.Hidden(Inputs(self.format.inputs, output), floats, width)
        feed_forward.swiglu(self.kernels, hidden, self.matrix, inputs, rows, routing, tiling=tiling)

    def _start(self, rng, count):
        """The outputs beforehand: poison or a residual, and padding that is zero and has to stay so."""
        rows = self.matrix.shape.rows
        if self.epilogue is Epilogue.ACCUMULATE:
            return pad_columns(normal(rng, count, rows))
        if self.epilogue is not Epilogue.SWIGLU:
            dtype = ml_dtypes.bfloat16 if self.epilogue is Epilogue.STORE_BF16 else np.float32
            return pad_columns(np.full((count, rows), np.nan, np.float32)).astype(dtype)
        with np.errstate(invalid="ignore"):
            return encode_inputs(self.format, np.full((count, rows // 2), np.nan, np.float32))

    def _routing(self, rng, choices, capacity):
        experts, pairs = self.matrix.shape.experts, choices.ravel()
        counts, members = np.bincount(pairs, minlength=experts), np.full((experts, capacity), -1, np.int32)
        for expert, count in enumerate(counts):
            members[expert, :count] = rng.permutation(np.flatnonzero(pairs == expert))
        unused = poisoned(self.kernels, 4)
        tables = put(self.kernels, counts, np.int32), put(self.kernels, members)
        return Routing(experts, choices.shape[1], capacity, unused, unused, unused, *tables)

    def _compare(self, actual, start, values, choices):
        def multiply(weights, values):
            if choices is None:
                return values @ weights.T
            return np.array([weights[e] @ row for e, row in zip(choices.ravel(), values, strict=True)])

        product = multiply(self.weights, values)
        error = 2e-6 * multiply(np.abs(self.weights), np.abs(values))
        if self.epilogue is Epilogue.SWIGLU:
            gate, up = product[:, ::2], product[:, 1::2]
            silu = gate * np.exp(-np.logaddexp(0, -gate))
            error = 1.1 * error[:, ::2] * np.abs(up) + (error[:, 1::2] + 1e-5 * np.abs(up)) * np.abs(silu)
            assert_inputs_close(self.format, actual, silu * up, error + 1e-30)
        else:
            expected = pad_columns(SCALE * product) + np.nan_to_num(start.astype(np.float32))
            rounding = (2**-8 if self.epilogue is Epilogue.STORE_BF16 else 1e-7) * np.abs(expected)
            assert_close(actual.astype(np.float32), expected, pad_columns(SCALE * error) + rounding)


@pytest.mark.parametrize("epilogue", EPILOGUES, ids=lambda epilogue: epilogue.name)
def test_dense_kernels_agree_at_every_edge_of_a_tile(kernels, format, epilogue):
    rows, columns = {Epilogue.STORE: (259, 576), Epilogue.ACCUMULATE: (576, 192)}.get(epilogue, (320, 576))
    product = Product.random(kernels, format, epilogue, rows, columns)
    for count in (1, 7, 8, 9, 16, 17, 32, 33):
        product.check(every_kernel(kernels, format), count, spare=count % 3 * 17)


@pytest.mark.parametrize("epilogue", [Epilogue.SWIGLU, Epilogue.STORE], ids=lambda epilogue: epilogue.name)
@pytest.mark.parametrize(
    "case", ["one row", "scattered", "all on the same experts", "each a group and one more"]
)
def test_every_row_has_its_own_experts(kernels, format, epilogue, case):
    choices = {
        "one row": np.array([[36, 0, 17]]),
        "scattered": random_choices(np.random.default_rng(0), 19, EXPERTS, TOP_K),
        "all on the same experts": np.tile([31, 36, 1], (35, 1)),
        "each a group and one more": np.arange(17 * 6).reshape(-1, TOP_K) % 6 + 29,
    }[case]
    product = Product.random(kernels, format, epilogue, EXPERTS, 128, 320)
    product.check(
        every_kernel(kernels, format), len(choices), spare=2 * (case == "scattered"), choices=choices
    )


def test_experts_with_half_a_wide_group_or_one_row_more_get_all_their_rows(kernels):
    """gemm_wgmma.cu takes a narrower product for a group that is at most half full."""
    int8, half = WEIGHT_FORMATS["int8"], WIDE_WGMMA.group_size // 2
    choices = np.repeat([0, 1], [half, half + 1])[:, None]
    product = Product.random(kernels, int8, Epilogue.STORE, 2, 128, 64)
    product.check(every_kernel(kernels, int8), len(choices), choices=choices)


@pytest.mark.parametrize("epilogue", EPILOGUES[1:], ids=lambda epilogue: epilogue.name)
@pytest.mark.parametrize("experts", [(), (7,)], ids=["dense", "experts"])
def test_blocks_that_claim_many_jobs_do_each_once_and_leave_the_counter_at_zero(
    kernels, epilogue, experts, monkeypatch
):
    architecture = kernels.device.architecture
    if not architecture.has_wgmma:
        pytest.skip("this GPU has no wgmma")
    monkeypatch.setattr(kernels.device, "architecture", replace(architecture, multiprocessors=2))
    choices = np.repeat(np.arange(7), [129, 65, 64, 0, 33, 17, 1])[:, None]
    product = Product.random(kernels, WEIGHT_FORMATS["int8"], epilogue, *experts, 576, 192)
    product.check([TILED, PREFILL_WGMMA], len(choices), spare=3, choices=choices if experts else None)
    assert get(kernels, kernels.counter, np.int32) == 0


def test_the_grid_covers_the_most_groups_that_experts_can_have(kernels, format):
    choices = np.arange(17 * 3).reshape(-1, TOP_K) % 3
    product = Product.random(kernels, format, Epilogue.STORE, 3, 128, 64)
    product.check([SPLIT_K], len(choices), choices=choices)


def check_chosen_tilings(kernels, format, name, random_product):
    """The tilings of a real matrix, on one with its columns but few rows and experts."""
    rows, columns, experts, epilogue = REAL_MATRICES[name]
    shape, swiglu = MatrixShape(format, rows, columns, experts), epilogue is Epilogue.SWIGLU
    chosen = {}
    for architecture in (H200, Architecture((8, 9), 128, 99 * 1024), Architecture((10, 0), 148, 227 * 1024)):
        for tokens in (*range(1, 4097), *range(4104, 16384 * (8 if experts else 1) + 1, 8)):
            chosen[choose_tiling.__wrapped__(shape, tokens, swiglu, architecture), architecture] = None
    for tiling, architecture in chosen:
        assert tiling.shared_bytes(shape, swiglu) <= architecture.shared_limit
        assert shape.padded_rows % (tiling.tiles * TILE_ROWS) == 0
    own = kernels.device.architecture
    tilings = [
        tiling for tiling in dict.fromkeys(tiling for tiling, _ in chosen) if fits(tiling, shape, swiglu, own)
    ]
    tilings = [tiling for tiling in tilings if own.has_wgmma or not isinstance(tiling, Wgmma)]
    rows = int(np.lcm.reduce([128] + [tiling.tiles * TILE_ROWS for tiling in tilings]))
    product = random_product(epilogue, *([4] if experts else []), rows, columns)

    def check(tilings, count):
        others = 1 + (np.arange(count) % 5 == 0) * 2  # and expert 2 has none
        product.check(tilings, count, choices=np.stack([others, 0 * others], 1) if experts else None)

    check(tilings, 3)
    wide = [tiling for tiling in tilings if tiling.group_size > 1]
    check(wide, max(tiling.group_size for tiling in wide) + 1)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in ("head", "gate_up", "down")))
        for name in REAL_MATRICES
    ],
)
def test_every_tiling_that_can_be_chosen_gives_the_same_bits(kernels, format, name):
    check_chosen_tilings(kernels, format, name, partial(Product.random, kernels, format))


@pytest.mark.gpu
def test_an_input_row_may_lie_beyond_4_gib(kernels):
    format, columns, device = WEIGHT_FORMATS["bf16"], 4096, kernels.device
    product = Product.rounding(kernels, format, Epilogue.STORE, np.ones((1, 128, columns), np.float32))
    row_bytes = input_row_bytes(format.inputs, columns)
    row = (4 << 30) // row_bytes + 1
    inputs, output = device.allocate((row + 1) * row_bytes), device.allocate((row + 1) * padded(128) * 4)
    device.upload(inputs.region(row * row_bytes), encode_inputs(format, np.ones((1, columns), np.float32)))
    routing = Routing(
        1, 1, 1, output, output, output, put(kernels, [1], np.int32), put(kernels, [row], np.int32)
    )
    result = output.region(row * padded(128) * 4)
    for tiling in every_kernel(kernels, format):
        device.upload(result, np.zeros(128, np.float32))
        matmul(
            kernels,
            output,
            product.matrix,
            Inputs(format.inputs, inputs),
            count_rows(kernels, 1, 1),
            routing=routing,
            tiling=tiling,
        )
        np.testing.assert_array_equal(get(kernels, result, np.float32, -1)[:128], columns)


def test_the_largest_dot_products_and_blocks_of_zeros_are_right(kernels, format):
    weights = np.repeat(np.float32([1, -1, 0]), [100, 100, 59])[:, None] * np.ones(576, np.float32)
    values = np.float32([1e5, -1e-6, 0])[:, None] * np.ones(576, np.float32)
    Product.rounding(kernels, format, Epilogue.STORE, weights).check(
        every_kernel(kernels, format), 3, values=values
    )


def test_swiglu_of_huge_gates_is_finite(kernels, format):
    values = 1000 * normal(np.random.default_rng(0), 2, 576)
    product = Product.random(kernels, format, Epilogue.SWIGLU, 320, 576)
    product.check(every_kernel(kernels, format), 2, values=values)


def test_a_row_that_is_not_finite_spoils_itself_and_no_other(kernels, format):
    values = normal(np.random.default_rng(0), 9, 576)
    values[4, 300] = np.nan
    with np.errstate(invalid="ignore"):
        inputs = Inputs(format.inputs, put(kernels, encode_inputs(format, values)))
    matrix = Product.random(kernels, format, Epilogue.STORE, 259, 576).matrix
    for tiling in every_kernel(kernels, format):
        output = kernels.device.allocate(9 * padded(259) * 4)
        matmul(kernels, output, matrix, inputs, count_rows(kernels, 9, 9), tiling=tiling)
        spoiled = np.isnan(get(kernels, output, np.float32, 9, -1)[:, :259])
        assert (spoiled == (np.arange(9) == 4)[:, None]).all()
