"""The harness catches what a GPU would punish."""

import numpy as np
import pytest

from cudarun.cuda.driver.launch import assemble, read_sources
from cudarun.errors import DeviceError
from tests.harness import HarnessDevice


def build(device, body, shared_bytes=0, headers=""):
    source = f'extern "C" __global__ void __launch_bounds__(1024, 1) probe(int* data, int n) {{\n{body}\n}}'
    return device.compile(headers + source, "probe", shared_bytes)


def run(body, *, threads=64, grid=(1, 1), n=0, shared_bytes=0, overlap=False, headers="", **settings):
    """Runs `body` on 1,000 ints that count from zero, and returns them."""
    device = HarnessDevice(**settings)
    data = device.allocate(4000)
    device.upload(data, np.arange(1000, dtype=np.int32))
    build(device, body, shared_bytes, headers)(grid, threads, [data, n], overlap)
    device.check_guards()
    return device.download(data)().view(np.int32)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_barrier_orders_the_threads_that_have_not_returned(reverse):
    body = """
        __shared__ int slots[1024];
        if (threadIdx.x >= n) return;
        slots[threadIdx.x] = data[threadIdx.x];
        __syncthreads();
        data[threadIdx.x] = slots[n - 1 - threadIdx.x];"""
    assert run(body, threads=1024, n=900, reverse=reverse)[:900].tolist() == list(range(900))[::-1]


def test_reverse_turns_the_order_of_blocks_and_threads_around():
    body = "data[1 + atomicAdd(data, 1)] = (blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;"
    assert run(body, grid=(3, 2))[1:385].tolist() == list(range(384))
    assert run(body, grid=(3, 2), reverse=True)[1:385].tolist() == list(range(384))[::-1]


def test_shared_memory_is_poisoned_before_each_block():
    body = """
        __shared__ int fixed[2];
        if (threadIdx.x) return;
        data[blockIdx.x] = fixed[n] & dynamic_shared()->w;
        fixed[n] = dynamic_shared()->w = 0;"""
    assert run(body, grid=(3, 1), shared_bytes=16)[:3].tolist() == [-1, -1, -1]


def test_an_async_copy_lands_only_at_its_wait():
    body = """
        if (threadIdx.x) return;
        int4* tile = dynamic_shared();
        for (int i = 0; i < 2; ++i) {
          tile[i].x = 7;
          copy_async(tile + i, reinterpret_cast<int4*>(data) + 10 + i);
          commit_copies();
        }
        data[0] = tile[0].x;
        wait_for_copies<1>();
        data[1] = tile[0].x;
        data[2] = tile[1].x;
        wait_for_copies<0>();
        data[3] = tile[1].x;"""
    assert run(body, shared_bytes=32)[:4].tolist() == [-1, 40, -1, 44]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if (threadIdx.x < 7) __shfl_sync(~0u, n, 0);", "some lanes have returned"),
        ("if (threadIdx.x < 7) __any_sync(~0u, n);\n__syncthreads();", "other lanes wait in vote"),
        ("if (threadIdx.x < 32) __syncthreads();\nelse __syncthreads();", "warps wait at lines 2 and 3"),
        ("while (*static_cast<volatile int*>(data) == 0) {}", "deadlock"),
        ("*reinterpret_cast<int4*>(data) = *reinterpret_cast<int4*>(data + n + 2);", "misaligned .* probe:2"),
        ("__shared__ int slots[63]; slots[threadIdx.x] = 1; data[0] = slots[n];", "thread 63: array index"),
        ("data[0] = dynamic_shared()[n].x;", "illegal address"),
        ("data[0] = data[1024];", "illegal address"),
        ("data[1000] = 0;", "after a buffer of 4,000 bytes"),
        ("data[-1] = 0;", "before a buffer of 4,000 bytes"),
        ("__shared__ int slots[13000]; slots[n] = 1; data[0] = slots[1];", "bytes of shared memory"),
        ("undeclared();", "probe:2"),
    ],
)
def test_a_faulty_kernel_raises_and_the_next_one_runs(body, message):
    with pytest.raises(DeviceError, match=message):
        run(body, time_limit=0.2)
    assert run("data[0] = 5;")[0] == 5


def test_an_overlapping_launch_must_wait_for_the_previous_kernel():
    assert run("wait_for_previous_kernel(); data[0] = 5;", overlap=True)[0] == 5
    with pytest.raises(DeviceError, match="no thread waited"):
        run("data[0] = 5;", overlap=True)


@pytest.mark.parametrize(
    ("grid", "threads", "arguments"),
    [
        ((1, 1), 32, [None]),
        ((1, 1), 32, [None, 1.0]),
        ((1, 1), 32, [None, 2**32]),
        ((1, 1), 48, [None, 1]),
        ((1, 1), 1056, [None, 1]),
        ((0, 1), 32, [None, 1]),
        ((1, 65536), 32, [None, 1]),
    ],
)
def test_a_launch_that_does_not_fit_the_kernel_is_refused(grid, threads, arguments):
    with pytest.raises(DeviceError, match=", not "):
        build(HarnessDevice(), "")(grid, threads, arguments, False)


def test_freeing_returns_memory_and_keeps_the_evidence_of_a_stray_write():
    device = HarnessDevice(total_memory=1000)
    data = device.allocate(600)
    with pytest.raises(MemoryError):
        device.allocate(600)
    build(device, "data[-1] = 0;")((1, 1), 32, [data, 0], False)
    del data
    assert device.memory() == (1000, 1000)
    with pytest.raises(DeviceError, match="before a buffer of 600 bytes"):
        device.check_guards()


def test_a_graph_runs_only_when_replayed_and_only_on_live_buffers():
    device = HarnessDevice()
    arguments = [device.allocate(4), 1]
    kernel = build(device, "atomicAdd(data, n);")
    replay = device.capture(lambda: kernel((1, 1), 32, arguments, False))
    replay()
    replay()
    assert device.download(arguments[0])().view(np.int32)[0] == 64
    arguments.clear()
    with pytest.raises(DeviceError, match="freed"):
        replay()


HOPPER_HEADERS = assemble({**read_sources(None), "probe.cu": '#include "ptx_hopper.cuh"'}, "probe", {})
HOPPER_PRELUDE = """
    __shared__ Barrier full, empty;
    const int t = threadIdx.x;
    int4* tile = aligned_shared();
    for (int i = t; i < 512; i += blockDim.x) tile[i] = {0x01010101, 0x01010101, 0x01010101, 0x01010101};
    if (t == 0) init_barrier(&full, 1), init_barrier(&empty, 4);
    __syncthreads();
    const Operand a = Operand::describe<64>(tile, 512);
    int4 sums[1] = {}, later[1] = {};
    const auto start = [](int4 (&to)[1], Operand from) {
      begin_wgmma(to);
      wgmma_int8(to, from, from, true);
      commit_wgmma();
    };"""


def run_hopper(body, *, threads=160, **settings):
    """As `run`, with two barriers and an operand of ones, whose product is 32."""
    return run(HOPPER_PRELUDE + body, threads=threads, shared_bytes=8208, headers=HOPPER_HEADERS, **settings)


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_only_hopper_has_wgmma(capability):
    body = "data[1] = size_t(aligned_shared()) % 1024;\n#ifdef HAS_WGMMA\ndata[0] = 1;\n#endif"
    found = run(body, headers=HOPPER_HEADERS, shared_bytes=48, capability=capability)
    assert found[:2].tolist() == [capability == (9, 0), 0]


@pytest.mark.parametrize(
    "copy",
    [
        "arrive_expecting(&full, 16), copy_bulk(tile, data + 40, 16, &full)",
        "copy_scalar_async(tile, data + 40), arrive_after_copies(&full)",
    ],
)
def test_a_counted_copy_lands_only_at_the_wait_for_its_phase(copy):
    body = f"""if (t == 0) {copy}, data[0] = tile->x;
        wait_for_phase(&full, 0);
        data[1] = tile->x;"""
    assert run_hopper(body)[:2].tolist() == [-1, 40]


def test_sums_are_poison_until_a_wait_covers_them():
    body = """start(sums, a), start(later, a);
        data[0] = sums->x;
        wait_for_wgmma<1>(sums);
        data[1] = sums->x, data[2] = later->x;
        wait_for_wgmma(later);
        data[3] = later->x;"""
    assert run_hopper(body, threads=128)[:4].tolist() == [-1, 32, -1, 32]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("early", [False, True])
def test_releasing_a_stage_before_the_wait_spoils_the_sums(early, reverse):
    body = """if (t >= 128) {
          wait_for_phase(&empty, 0);
          for (int i = t - 128; i < 256; i += 32) tile[i].x = 0;
          return;
        }
        begin_wgmma(sums);
        wgmma_int8(sums, a, a.advance(4096), true);
        commit_wgmma();
        if (n && t % 32 == 0) arrive(&empty);
        wait_for_wgmma(sums);
        if (!n && t % 32 == 0) arrive(&empty);
        data[t] = sums->x;"""
    assert (run_hopper(body, n=int(early), reverse=reverse)[:128] == 32).all() != early


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if (t < 32) wait_for_phase(&empty, 0);", "warp 0 waits .* lacks 4 of 4 .*\n  warp 1 has returned"),
        (
            "if (t < 32) meet_at(3, 64); else __syncthreads();",
            "barrier 3, which has 32 of 64.*\n.*__syncthreads",
        ),
        ("if (t == 0) arrive_expecting(&full, 32); wait_for_phase(&full, 0);", "deadlock\n.* 32 bytes"),
        ("if (t < 5) arrive(&empty);", "too many arrivals"),
        ("if (t < 2) arrive_expecting(&full, 16);", "too many arrivals"),
        ("if (t < 32) pass_by(1, 64), pass_by(1, 64);", "too many arrivals"),
        ("arrive(reinterpret_cast<Barrier*>(tile));", "not initialised"),
        ("wait_for_phase(&full, t);", "different arguments"),
        ("copy_bulk(tile, data + 1, 16, &full);", "misaligned address"),
        ("copy_bulk(tile, data, 24, &full);", "misaligned size"),
        ("copy_bulk(tile + 512, data, 32, &full);", "stays within"),
        ("if (t == 0) copy_bulk(tile, data, 16, &full);", "no wait for the copy_bulk"),
        ("tile[513].x = 0;", "past the end"),
        ("if (t < 128) start(sums, a.advance(64));", "misaligned run"),
        ("if (t < 128) start(sums, a.advance(8192));", "outside shared memory"),
        ("if (t >= 32) start(sums, a), wait_for_wgmma(sums);", "whole team"),
        ("if (t < 96) start(sums, a), wait_for_wgmma(sums);", "warp 3 misses"),
        ("if (t < 128) start(sums, a.advance(t / 32 * 512)), wait_for_wgmma(sums);", "team differ"),
        ("if (t < 128) start(sums, a), sums->x = 0, wait_for_wgmma(sums);", "written before its wait"),
        ("if (t < 128) start(sums, a);", "no wait covers"),
        ("if (t < 128) wgmma_int8(sums, a, a, false);", "no begin_wgmma"),
        ("shrink_registers<40>(); grow_registers<232>();", "whole team"),
    ],
)
def test_a_misuse_of_barriers_copies_or_wgmma_raises(body, message, reverse):
    with pytest.raises(DeviceError, match=message):
        run_hopper(body, reverse=reverse)
