"""The formats that keep a GGUF's blocks, against the gguf package."""

from functools import partial

import gguf
import numpy as np
import pytest
from random_blocks import random_blocks

from cudarun.cuda.driver.launch import Kernels
from cudarun.cuda.launchers.layout import Inputs, Rows, input_row_bytes, padded
from cudarun.cuda.launchers.matmul import Epilogue, matmul, matmul_stack
from cudarun.cuda.launchers.packing import Packer, round_inputs
from cudarun.cuda.launchers.tilings import Tiled
from cudarun.cuda.weights import pad_columns
from cudarun.model.formats import WEIGHT_FORMATS
from cudarun.model.formats.stored import STORED_FORMATS, SUMMED_INPUTS, interleave_formats, share_inputs
from cudarun.model.tensors import Q8_0
from tests.devices import RecordingDevice
from tests.kernels.buffers import assert_close, count_rows, get, is_poison, poisoned, put, uneven
from tests.kernels.formats import decode_inputs, encode_inputs
from tests.kernels.test_compile import BUILDS, static_shared_bytes
from tests.kernels.test_matmul import (
    DP4A,
    EXPERTS,
    SPLIT_K,
    TILED,
    TOP_K,
    Product,
    check_chosen_tilings,
    random_choices,
)
from tests.kernels.test_pack import assert_holds, embed, empty

FORMATS = {"Q8_0": WEIGHT_FORMATS["q8_0"], **STORED_FORMATS}
# Between them, a type with minimums or with scales for every 16 columns is on each side of one without.
PAIRS = ["Q4_K+Q6_K", "Q6_K+IQ4_XS", "Q8_0+Q5_K"]
KINDS = [*STORED_FORMATS, *PAIRS]


def width(kind):
    """Types with blocks of 32 can end inside a slice."""
    return 512 if "_K" in kind or "XS" in kind else 352


def as_stored(kind, rows):
    """As a checkpoint gives them."""
    _, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return rows.view(Q8_0 if kind == "Q8_0" else f"V{nbytes}")


def pack_blocks(kernels, kind, *shape, format=None, staging_bytes=1 << 20):
    """A matrix of random blocks, [rows, columns] or [experts, rows, columns], and its values."""
    (*experts, rows, columns), kinds, rng = shape, kind.split("+"), np.random.default_rng(len(kind))
    format = format or interleave_formats(FORMATS[kinds[0]], FORMATS[kinds[-1]])
    matrix, values = empty(kernels, format, rows, columns, *experts), np.empty(shape, np.float32)
    for offset, own in enumerate(kinds):
        blocks = random_blocks(rng, own, (*experts, rows // len(kinds), columns), columns**-0.5)
        sources = as_stored(own, blocks if experts else blocks[None])
        Packer(kernels, staging_bytes).fill(matrix, sources, offset, len(kinds))
        values[..., offset :: len(kinds), :] = gguf.dequantize(blocks, gguf.GGMLQuantizationType[own])
    return matrix, values


def random_product(kernels, kind, epilogue, *shape):
    matrix, values = pack_blocks(kernels, kind, *shape)
    return Product(kernels, matrix, epilogue, pad_columns(values))


@pytest.mark.parametrize("kind", KINDS)
def test_unpacked_values_equal_the_gguf_packages(kernels, kind):
    matrix, values = pack_blocks(kernels, kind, 2, 38, width(kind), staging_bytes=4096)
    assert_holds(kernels, matrix, values)


@pytest.mark.parametrize("kind", STORED_FORMATS)
def test_a_matrix_takes_the_bytes_that_it_has_in_the_file(kernels, kind):
    blocks = random_blocks(np.random.default_rng(0), kind, (128, 512), 1)
    assert empty(kernels, STORED_FORMATS[kind], 128, 512).shape.nbytes == blocks.nbytes


@pytest.mark.parametrize("kind", KINDS)
def test_dense_kernels_agree(kernels, kind):
    product = random_product(kernels, kind, Epilogue.STORE, 134, width(kind))
    for count in (1, 9, 33):
        product.check([SPLIT_K, TILED, DP4A], count, spare=count % 2)


@pytest.mark.parametrize("kind", KINDS)
def test_expert_kernels_agree(kernels, kind):
    product = random_product(kernels, kind, Epilogue.SWIGLU, EXPERTS, 128, width(kind))
    choices = random_choices(np.random.default_rng(0), 19, EXPERTS, TOP_K)
    product.check([SPLIT_K, TILED, DP4A], len(choices), choices=choices)


@pytest.mark.parametrize(("kind", "name"), [("Q4_K", "experts gate_up"), ("Q6_K", "experts down")])
def test_every_tiling_that_can_be_chosen_gives_the_same_bits(kernels, kind, name):
    check_chosen_tilings(kernels, FORMATS[kind], name, partial(random_product, kernels, kind))


@pytest.mark.parametrize("kind", KINDS)
def test_the_kernels_compile_with_nvrtc(kind):
    """The types take the versions and the architectures in turn."""
    version, architecture = BUILDS[KINDS.index(kind) % len(BUILDS)]
    recorder = RecordingDevice(architecture)
    kernels, unused = Kernels(recorder), recorder.allocate(1 << 20)
    matrix, _ = pack_blocks(kernels, kind, 128, 256)
    for tiling in (DP4A, SPLIT_K, Tiled(warp_tiles=1, group_size=8, in_bulk=True)):
        inputs = Inputs(matrix.shape.format.inputs, unused)
        matmul(kernels, unused, matrix, inputs, Rows(unused, 1), tiling=tiling)
    assert len(recorder.compiled) == 4
    for source, _, dynamic in recorder.compiled:
        assert (
            static_shared_bytes(version, architecture.target, source) + dynamic <= architecture.shared_limit
        )


@pytest.mark.parametrize("kind", STORED_FORMATS)
def test_a_damaged_scale_spoils_its_row_and_no_other(kernels, kind):
    blocks = random_blocks(np.random.default_rng(0), kind, (134, width(kind)), 1)
    blocks[7] = 0xFF  # a NaN as f16, and MXFP4's code for one
    matrix = empty(kernels, STORED_FORMATS[kind], 134, width(kind))
    Packer(kernels, blocks.nbytes).fill(matrix, [as_stored(kind, blocks)])
    format, spoiled = matrix.shape.format, np.arange(134) == 7
    encoded = encode_inputs(format, uneven(np.random.default_rng(1), 1, width(kind)))
    for tiling in (SPLIT_K, TILED, DP4A):
        output, inputs = poisoned(kernels, 4 * 256), Inputs(format.inputs, put(kernels, encoded))
        matmul(kernels, output, matrix, inputs, count_rows(kernels, 1, 1), tiling=tiling)
        assert (~np.isfinite(get(kernels, output, np.float32)[:134]) == spoiled).all()
    assert (~np.isfinite(embed(kernels, matrix, range(134))).all(1) == spoiled).all()


def test_inputs_come_with_the_sum_of_each_rounded_block(kernels):
    values, format = uneven(np.random.default_rng(0), 5, 600), STORED_FORMATS["Q4_K"]
    inputs = Inputs.allocate(kernels.device.allocate, SUMMED_INPUTS, 5, 600)
    round_inputs(kernels, inputs, put(kernels, pad_columns(values)), 600, count_rows(kernels, 5, 5))
    data = get(kernels, inputs.buffer, np.uint8, 5, input_row_bytes(SUMMED_INPUTS, 600))
    assert_close(decode_inputs(format, data, 600), pad_columns(values), np.abs(values).max() / 250)


@pytest.mark.parametrize("count", [1, 5, 40])
def test_a_stack_of_unequal_formats_fills_one_row_and_no_more(kernels, count):
    kinds, heights = ("Q4_K", "Q8_0", "Q6_K"), (136, 56, 48)
    formats = share_inputs([FORMATS[kind] for kind in kinds])
    stack, values = zip(
        *(
            pack_blocks(kernels, kind, height, 256, format=format)
            for kind, height, format in zip(kinds, heights, formats, strict=True)
        ),
        strict=True,
    )
    encoded = encode_inputs(formats[0], uneven(np.random.default_rng(0), count, 256))
    output, inputs = poisoned(kernels, count * padded(240) * 4), Inputs(SUMMED_INPUTS, put(kernels, encoded))
    matmul_stack(kernels, output, stack, inputs, count_rows(kernels, count, count))
    actual, weights = get(kernels, output, np.float32, count, -1), np.concatenate(values)
    rounded = decode_inputs(formats[0], encoded, 256)
    assert_close(actual[:, :240], rounded @ weights.T, 2e-6 * np.abs(rounded) @ np.abs(weights.T))
    assert is_poison(actual[:, 240:])
