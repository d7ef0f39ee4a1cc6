"""Barriers, bulk copies and wgmma against NumPy, on the harness or a GPU."""

import numpy as np
import pytest

from cudarun.cuda.driver.launch import assemble, read_sources
from tests.harness.test_twins import fragments, sum_fragments

SHARED_BYTES = 32768


def probe_source(body):
    text = f"""#include "ptx_hopper.cuh"
        extern "C" __global__ void __launch_bounds__(256, 1) probe(int4* out, const int4* in) {{
          const int t = threadIdx.x;
          int4* tile = aligned_shared();
          {body}
        }}"""
    return assemble({**read_sources(None), "probe.cu": text}, "probe", {})


def probe(device, body, threads, words, *inputs):
    """Runs `body` on the inputs, end to end, and returns `words` int4s that start as zeros."""
    out, operands = device.allocate(words * 16), device.allocate(sum(array.nbytes for array in inputs))
    device.upload(out, np.zeros(words * 4, np.int32))
    device.upload(operands, *map(np.ascontiguousarray, inputs))
    device.compile(probe_source(body), "probe", SHARED_BYTES)((1, 1), threads, [out, operands], False)
    return device.download(out)().view(np.int32).reshape(-1, 4)


@pytest.fixture
def hopper(device):
    if not device.architecture.has_wgmma:
        pytest.skip("needs wgmma")
    return device


def swizzled(matrix):
    """Rows of 64 or 128 bytes as wgmma reads them."""
    words = np.ascontiguousarray(matrix).view(np.int32).reshape(len(matrix), -1, 4)
    rows, width = np.arange(len(matrix))[:, None], words.shape[1]
    return words[rows, np.arange(width) ^ (rows % 8 * width // 8)]


def team_sums(matrix):
    """By thread, then by eight columns."""
    warps = [[sum_fragments(part) for part in np.hsplit(w, w.shape[1] // 8)] for w in np.vsplit(matrix, 4)]
    return np.array(warps).transpose(0, 2, 1, 3).reshape(-1, 4)


def load(words):
    return f"for (int i = t; i < {words}; i += 128) tile[i] = in[i]; publish_to_wgmma(); __syncthreads();"


def test_conditional_stores_and_additions(device):
    x = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)
    body = """float2* pair = reinterpret_cast<float2*>(out + t);
        const float2* given = reinterpret_cast<const float2*>(in + t);
        store_if(true, pair, given[0]);
        add_if(t % 2, pair, given[1]);
        store_if(t % 3 == 0, reinterpret_cast<unsigned*>(pair + 1), in[t].z);"""
    expected = np.zeros_like(x)
    expected[:, :2], expected[::3, 2] = x[:, :2], x[::3, 2]
    expected[1::2, :2] += x[1::2, 2:]
    np.testing.assert_array_equal(probe(device, body, 32, 32, x).view(np.float32), expected)


def test_four_matrices_are_loaded_from_rows_in_any_order(device):
    rows = np.arange(32 * 4, dtype=np.int32).reshape(32, 4)
    body = "tile[t] = in[t]; __syncthreads(); out[t] = load_matrices(tile + t * 7 % 32);"
    by_matrix = rows[np.arange(32) * 7 % 32].reshape(4, 32)
    np.testing.assert_array_equal(probe(device, body, 32, 32, rows), by_matrix.T)


def test_named_barriers_hand_a_buffer_to_and_fro(device):
    x = np.arange(4 * 32 * 4, dtype=np.int32).reshape(4, 32, 4)
    body = """if (t >= 64) return;
        for (int i = 0; i < 4; ++i) {
          if (t >= 32) {
            if (i) meet_at(2, 64);
            tile[63 - t] = in[i * 32 + t - 32];
            pass_by(1, 64);
          } else {
            meet_at(1, 64);
            out[i * 32 + t] = tile[t];
            if (i < 3) pass_by(2, 64);
          }
        }"""
    np.testing.assert_array_equal(probe(device, body, 96, 128, x), x[:, ::-1].reshape(-1, 4))


@pytest.mark.parametrize(
    ("arrivals", "fill"),
    [
        (32, "copy_async(to, from); arrive_after_copies(full);"),
        (
            32,
            "for (int j = 0; j < 4; ++j) copy_scalar_async(&to->x + j, &from->x + j);"
            "arrive_after_copies(full);",
        ),
        (1, "if (t == 64) { arrive_expecting(full, 512); copy_bulk(to, from, 512, full); }"),
        (1, "copy_bulk(to, from, 16, full); __syncwarp(); if (t == 70) arrive_expecting(full, 512);"),
    ],
    ids=["async", "scalar", "bulk", "bulk by lane"],
)
def test_a_ring_of_stages_carries_every_word(device, arrivals, fill):
    if "bulk" in fill and not device.architecture.has_wgmma:
        pytest.skip("needs bulk copies")
    x = np.arange(7 * 32 * 4, dtype=np.int32).reshape(7, 1, 32, 4)
    body = f"""__shared__ Barrier barriers[4];
        if (t < 4) init_barrier(barriers + t, t < 2 ? {arrivals} : 2);
        __syncthreads();
        for (int i = 0; i < 7; ++i) {{
          Barrier *full = barriers + i % 2, *empty = full + 2;
          int4* to = tile + i % 2 * 32 + t % 32;
          if (t >= 64) {{
            const int4* from = in + i * 32 + t % 32;
            wait_for_phase(empty, i / 2 - 1);
            {fill}
          }} else {{
            wait_for_phase(full, i / 2);
            out[i * 64 + t] = *to;
            __syncwarp();
            if (t % 32 == 0) arrive(empty);
          }}
        }}"""
    np.testing.assert_array_equal(probe(device, body, 96, 7 * 64, x), x.repeat(2, 1).reshape(-1, 4))


@pytest.mark.parametrize(
    ("row_bytes", "columns"), [(64, 1), (128, 2), (64, 4), (128, 8), (64, 16), (128, 16)]
)
def test_the_int8_wgmma_is_exact(hopper, row_bytes, columns):
    rows = np.random.default_rng(0).integers(-128, 128, (64 + columns * 8, row_bytes), np.int8)
    body = f"""{load(rows.nbytes // 16)}
        const Operand a = Operand::describe<{row_bytes}>(tile, {8 * row_bytes});
        const Operand b = a.advance({64 * row_bytes});
        int4 sums[{columns}] = {{{{1, 2, 3, 4}}}};
        begin_wgmma(sums);
        for (int k = 0; k < {row_bytes}; k += 32) wgmma_int8(sums, a.advance(k), b.advance(k), k);
        commit_wgmma();
        wait_for_wgmma(sums);
        for (int i = 0; i < {columns}; ++i) out[t * {columns} + i] = sums[i];"""
    d = probe(hopper, body, 128, 128 * columns, swizzled(rows))
    np.testing.assert_array_equal(d, team_sums(rows[:64].astype(int) @ rows[64:].T))


@pytest.mark.parametrize(
    ("row_bytes", "columns", "a"), [(64, 16, "shared"), (128, 16, "own"), (64, 8, "own")]
)
def test_an_f16_wgmma_has_the_bits_of_mma_in_any_order_of_k(hopper, row_bytes, columns, a):
    rng = np.random.default_rng(0)
    shape = (64 + columns * 8, row_bytes // 2)
    rows = (rng.normal(size=shape) * 2.0 ** rng.integers(-20, 12, shape)).astype(np.float16)
    rows[:64, 17], rows[64:, 17] = -rows[:64, 16], rows[64:, 16]  # two terms cancel
    rows[5], rows[70] = 0, np.nan
    start = rng.normal(size=(64, columns * 8)).astype(np.float32)
    step = rows[:, 16:32]
    permuted = step[:, rng.permutation(16)]
    inputs = [
        swizzled(rows),
        team_sums(start),
        *[fragments(part) for part in np.vsplit(step[:64], 4) + np.vsplit(permuted[:64], 4)],
        *[np.tile(fragments(part), 2) for part in np.vsplit(permuted[64:], columns)],
    ]
    body = f"""{load(rows.nbytes // 16)}
        const float4* start = reinterpret_cast<const float4*>(in + {rows.nbytes // 16}) + t * {columns};
        const int4* words = in + {rows.nbytes // 16 + 128 * columns};
        const int4 own = words[t];
        const Operand shared = Operand::describe<{row_bytes}>(tile, {8 * row_bytes}).advance(32);
        float4 sums[{columns}];
        for (int i = 0; i < {columns}; ++i) sums[i] = start[i];
        begin_wgmma(sums);
        wgmma_f16(sums, {a}, shared.advance({64 * row_bytes}), true);
        commit_wgmma();
        wait_for_wgmma(sums);
        float4* results = reinterpret_cast<float4*>(out) + t * {columns};
        for (int i = 0; i < {columns}; ++i) {{
          const int4 b = words[256 + i * 32 + t % 32];
          float4 sum = start[i];
          mma_f16(sum, words[128 + t], b.x, b.y);
          results[i] = sums[i];
          results[{128 * columns} + i] = sum;
        }}"""
    by_team, by_warp = np.split(probe(hopper, body, 128, 256 * columns, *inputs), 2)
    np.testing.assert_array_equal(by_team, by_warp)
    left, right = np.split(step.astype(float), [64])
    expected = team_sums(left @ right.T + start)
    bound = team_sums((abs(left) @ abs(right).T + abs(start)) * 2.0**-19 * left.any(1)[:, None])
    np.testing.assert_array_equal(np.isnan(by_team.view(np.float32)), np.isnan(expected))
    assert not (abs(by_team.view(np.float32) - expected) > bound).any()
