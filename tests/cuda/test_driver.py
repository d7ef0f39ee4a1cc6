"""What is said of a machine's driver, NVRTC and GPUs, which are all stubs here."""

import subprocess
import sys
import warnings
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

import cudarun
from cudarun import DeviceError, loading
from cudarun.cuda import doctor, graphs
from cudarun.cuda.driver import gpu, libraries
from cudarun.cuda.tables import StepSize
from tests.docs import ROOT

GB = 10**9
CARDS = {
    "GTX 1080": (6, 1),
    "H100": (9, 0),
    "GB10": (12, 1),  # shares the host's memory
}


@pytest.fixture
def machine(monkeypatch):
    """Installs stubs for some cards, and returns the stub of the driver's bindings."""

    def install(*cards, driver=13000, nvrtc=(13, 0)):
        def set_version(version):
            version._obj.value = driver

        def properties(index):
            major, minor = CARDS[cards[index]]
            sizes = {"multiProcessorCount": 1, "sharedMemPerBlockOptin": 1}
            integrated = cards[index] == "GB10"
            return {
                "name": cards[index].encode(),
                "major": major,
                "minor": minor,
                "integrated": integrated,
            } | sizes

        cupy, bindings = MagicMock(__version__="13.6"), MagicMock()
        cupy.cuda.runtime = SimpleNamespace(
            getDeviceCount=lambda: len(cards),
            getDeviceProperties=properties,
            setDevice=lambda index: None,
            memGetInfo=lambda: (5 * GB, 128 * GB),
        )
        cupy.cuda.PinnedMemoryPool().malloc = bytearray
        bindings.cuLaunchKernelEx.return_value = (bindings.CUresult.CUDA_SUCCESS,)
        compiler = SimpleNamespace(
            nvrtcVersion=lambda: (0, *nvrtc),
            nvrtcGetSupportedArchs=lambda: (0, [80, 90, 120] + [121] * (nvrtc >= (12, 9))),
        )
        modules = {"cupy": cupy, "cuda.bindings.driver": bindings, "cuda.bindings.nvrtc": compiler}
        for name, module in modules.items():
            monkeypatch.setitem(sys.modules, name, module)
        monkeypatch.setattr(libraries, "_driver", lambda: MagicMock(cuDriverGetVersion=set_version))
        monkeypatch.setattr(gpu, "cubin_file", MagicMock())
        monkeypatch.setattr(gpu, "_STAGE_BYTES", 256)
        return bindings

    libraries.import_cuda.cache_clear()
    loading._warn_once.cache_clear()
    yield install
    libraries.import_cuda.cache_clear()


@pytest.mark.parametrize(
    ("cards", "versions", "cure"),
    [
        (["H100"], {"driver": 12080}, r"supports CUDA 12\.8.*CUDA 13.*cuda12 extra"),
        (["H100"], {"driver": 11080, "nvrtc": (12, 8)}, r"supports CUDA 11\.8.*update the driver$"),
        (["GB10"], {"nvrtc": (12, 8)}, r"NVRTC 12\.8 cannot compile for GB10 \(sm_121\).*upgrade"),
        (["GTX 1080", "H100"], {}, r"GTX 1080 is too old.*device='cuda:1'"),
        (["GTX 1080"], {}, r"GTX 1080 is too old.*\(Ampere\)$"),
    ],
)
def test_the_cure_comes_before_any_download(machine, monkeypatch, cards, versions, cure):
    machine(*cards, **versions)
    monkeypatch.setattr(loading, "open_checkpoint", MagicMock(side_effect=InterruptedError))
    with pytest.raises(DeviceError, match=cure):
        cudarun.load("a/b", device="cuda")
    with pytest.warns(UserWarning, match=cure), pytest.raises(InterruptedError):
        cudarun.load("a/b")


def test_doctor_reports_a_good_card_beside_an_old_one(machine, monkeypatch):
    machine("GTX 1080", "H100")
    monkeypatch.setattr(doctor, "_try_gpu", lambda found: f"{found.name} runs kernels")
    old, good = [finding for label, finding in doctor.diagnose() if label == "GPU"]
    assert old.startswith("cuda:0 GTX 1080 is too old")
    assert good == "cuda:1 H100 runs kernels"


@pytest.mark.parametrize(("card", "free"), [("GB10", 100 * GB), ("H100", 5 * GB)])
def test_only_a_gpu_that_shares_the_hosts_memory_counts_the_page_cache_as_free(
    machine, monkeypatch, card, free
):
    machine(card)
    monkeypatch.setattr(gpu, "free_host_bytes", lambda: 100 * GB)
    assert gpu.Gpu().memory() == (free, 128 * GB)


@pytest.mark.parametrize(("driver", "attributes"), [(12020, 0), (12030, 1), (13000, 1)])
def test_launches_overlap_only_on_a_driver_that_can_capture_them(machine, driver, attributes):
    bindings = machine("H100", driver=driver, nvrtc=(12, 8))
    gpu.Gpu().compile("", "kernel", 0)((1, 1), 32, [], True)
    assert bindings.cuLaunchKernelEx.call_args.args[0].numAttrs == attributes


def test_a_capture_that_always_fails_gets_one_warning_and_is_then_tried_rarely(monkeypatch):
    monkeypatch.setattr(graphs, "_STEPS_PER_RETRY", 50)
    model, cache = MagicMock(), graphs.Graphs(StepSize(1, 1), layer_bytes=0)
    model.kernels.graph.side_effect = DeviceError("not supported")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(99):
            cache.run(model, "tables", "capacity")
    assert ["cannot be captured" in str(warning.message) for warning in caught] == [True]
    assert (model.kernels.graph.call_count, model.forward.call_count) == (8 + 1, 99 + 8 + 1)
    model.kernels.graph.side_effect = None
    cache.run(model, "tables", "capacity")
    model.kernels.graph.return_value.assert_called_once()


def test_recorded_kernels_compile_even_after_the_main_thread_has_ended():
    script = """
import threading
from cudarun.cuda.driver.launch import Kernels
from tests.devices import H200, RecordingDevice

def record(kernels):
    threading.main_thread().join()
    with kernels.recording() as launches:
        for threads in (32, 64, 32):
            kernels.launch("scatter", {"kThreads": threads}, (1, 1), threads)
    print(len(launches), len(kernels.device.compiled))

threading.Thread(target=record, args=[Kernels(RecordingDevice(H200))]).start()
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert done.stdout == "3 2\n", done.stderr
