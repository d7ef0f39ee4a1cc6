"""The harness catches what a GPU would punish."""

import numpy as np
import pytest

from cudarun.errors import DeviceError
from tests.harness import HarnessDevice


def build(device, body, shared_bytes=0):
    source = f'extern "C" __global__ void __launch_bounds__(1024, 1) probe(int* data, int n) {{\n{body}\n}}'
    return device.compile(source, "probe", shared_bytes)


def run(body, *, threads=64, grid=(1, 1), n=0, shared_bytes=0, overlap=False, **settings):
    """Runs `body` on 1,000 ints that count from zero, and returns them."""
    device = HarnessDevice(**settings)
    data = device.allocate(4000)
    device.upload(data, np.arange(1000, dtype=np.int32))
    build(device, body, shared_bytes)(grid, threads, [data, n], overlap)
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
