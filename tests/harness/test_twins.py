"""The twins against NumPy. On a GPU, the same tests hold the real instructions to the same answers."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.kernels.formats import as_tf32

PTX = (Path(__file__).parents[2] / "kernels/common/ptx.cuh").read_text().replace("#pragma once", "")
LANES = np.arange(32)


def per_thread(device, body, *inputs):
    """Runs `body` with each thread's rows of the inputs as int4 a, b and c, and returns its int4 d."""
    source = f"""// begin ptx.cuh\n{PTX}\n// end ptx.cuh
        extern "C" __global__ void __launch_bounds__(32) probe(int4* out, const int4* in, float half) {{
          const int i = blockIdx.x * 32 + threadIdx.x;
          const int4 a = in[3 * i], b = in[3 * i + 1], c = in[3 * i + 2];
          int4 d = c;
          {body}
          out[i] = d;
        }}"""
    words = np.zeros((len(inputs[0]), 3, 4), np.int32)
    for index, array in enumerate(inputs):
        rows = np.ascontiguousarray(array).reshape(len(words), -1).view(np.int32)
        words[:, index, : rows.shape[1]] = rows
    out, operands = device.allocate(len(words) * 16), device.allocate(words.nbytes)
    device.upload(operands, words)
    device.compile(source, "probe", 0)((len(words) // 32, 1), 32, [out, operands, 0.5], False)
    return device.download(out)().view(np.int32).reshape(-1, 4)


def fragments(matrix):
    """By lane: rows g and g + 8 of the left half of the columns, then of the right half."""
    return matrix.reshape(-1, 8, 2, 4, matrix.shape[1] // 8).transpose(1, 3, 2, 0, 4).reshape(32, -1)


def sum_fragments(matrix):
    return matrix.reshape(2, 8, 4, 2).transpose(1, 2, 0, 3).reshape(32, 4)


def test_the_int8_product_is_exact(device):
    a, b = np.split(np.random.default_rng(0).integers(-128, 128, (24, 32), np.int8), [16])
    start = np.arange(16 * 8, dtype=np.int32).reshape(16, 8) + 0x4B400000
    d = per_thread(device, "d = mma_int8(a, b.x, b.y, c);", fragments(a), fragments(b), sum_fragments(start))
    np.testing.assert_array_equal(d, sum_fragments(a.astype(int) @ b.T + start))


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_a_float_product_spreads_nan_along_its_own_row_and_column_only(device, name, dtype):
    rng = np.random.default_rng(0)
    a, b = np.split(rng.normal(size=(24, 16)).astype(dtype), [16])
    a[9, 3] = b[2, 12] = np.nan
    start = rng.normal(size=(16, 8)).astype(np.float32)
    body = f"mma_{name}(reinterpret_cast<float4&>(d), a, b.x, b.y);"
    d = per_thread(device, body, fragments(a), fragments(b), sum_fragments(start)).view(np.float32)
    np.testing.assert_allclose(d, sum_fragments(a.astype(float) @ b.astype(float).T + start), atol=1e-5)


def test_the_tf32_product_cuts_its_operands_off_after_11_bits(device):
    rng = np.random.default_rng(0)
    operands, start = rng.standard_normal((24, 8), np.float32), rng.standard_normal((16, 8), np.float32)
    body = """mma_tf32(reinterpret_cast<float4&>(d), reinterpret_cast<const float4&>(a),
        __int_as_float(b.x), __int_as_float(b.y));"""
    d = per_thread(device, body, fragments(operands[:16]), fragments(operands[16:]), sum_fragments(start))
    a, b = np.split(as_tf32(operands), [16])
    np.testing.assert_allclose(d.view(np.float32), sum_fragments(a @ b.T + start), atol=1e-5)


@np.errstate(all="ignore")
def test_f16_arithmetic_matches_numpy_on_every_value(device):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    y = np.random.default_rng(0).permutation(x)
    body = """const float2 pair = unpack_f16(a.x);
        d = {__float_as_int(pair.x), __float_as_int(pair.y),
             int(subtract_f16(a.x, b.x)), 0};"""
    d = per_thread(device, body, x.reshape(-1, 2), y.reshape(-1, 2))
    np.testing.assert_array_equal(d.view(np.float32)[:, :2].ravel(), x.astype(np.float32))
    np.testing.assert_array_equal(d.view(np.float16)[:, 4:6].ravel(), x - y)


@np.errstate(all="ignore")
def test_conversions_round_ties_to_even_and_saturate(device):
    ties = np.arange(2**20, dtype=np.uint32)[np.random.default_rng(0).random(2**20).argsort()[:32768]] << 12
    x = np.concatenate([ties, ties + 1, ties - 1]).view(np.float32)
    body = """const float x = __int_as_float(a.x);
        d = {int(pack_f16(x, half)), int(pack_bf16(x, half)), __float2int_rn(x), 0};"""
    d = per_thread(device, body, x)
    for word, dtype in enumerate([np.float16, ml_dtypes.bfloat16]):
        first, second = d.view(dtype)[:, 2 * word : 2 * word + 2].astype(np.float32).T
        np.testing.assert_array_equal(first, x.astype(dtype).astype(np.float32))
        np.testing.assert_array_equal(second, 0.5)
    np.testing.assert_array_equal(d[:, 2], np.nan_to_num(np.rint(x.astype(float))).clip(-(2**31), 2**31 - 1))


def test_subnormal_floats_flush_to_zero_in_the_kernel_only(device):
    x = np.full(32, 2.0**-126, np.float32)
    assert not per_thread(device, "d.x = __float_as_int(__int_as_float(a.x) * half);", x).any()
    assert (x * 0.5).all()


def test_shuffles_read_the_lanes_that_they_name(device):
    x = np.random.default_rng(0).integers(0, 2**31, 32, np.int32)
    body = """d = {__shfl_sync(~0u, a.x, 37), __shfl_xor_sync(~0u, a.x, 9), __shfl_up_sync(~0u, a.x, 3),
        int(__shfl_xor_sync(~0u, static_cast<long long>(a.x) << 32, 1) >> 32)};"""
    sources = [np.full(32, 5), LANES ^ 9, np.where(LANES < 3, LANES, LANES - 3), LANES ^ 1]
    np.testing.assert_array_equal(per_thread(device, body, x).T, x[np.array(sources)])


def test_votes_maxima_and_byte_operations_match_numpy(device):
    x = np.random.default_rng(0).integers(0, 2**32, 32, np.uint32)
    body = """d = {int(__ballot_sync(~0u, a.x & 1)), int(warp_max_unsigned(a.x)),
        int(__byte_perm(0, a.x, 0x4567)), dp4a(a.x, 0x01FF0280, 1 << 20)};"""
    votes, greatest, swapped, dots = per_thread(device, body, x).view(np.uint32).T
    np.testing.assert_array_equal(votes, ((x & 1) << LANES).sum())
    np.testing.assert_array_equal(greatest, x.max())
    np.testing.assert_array_equal(swapped, x.byteswap())
    np.testing.assert_array_equal(dots, x.view(np.int8).reshape(32, 4) @ np.array([-128, 2, -1, 1]) + 2**20)
