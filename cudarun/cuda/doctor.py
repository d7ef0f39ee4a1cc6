"""What `cudarun doctor` finds out about the driver, CuPy, NVRTC and the GPUs."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from cudarun.cuda.cache import Pages
from cudarun.cuda.driver.compiler import nvrtc_version
from cudarun.cuda.driver.gpu import Gpu
from cudarun.cuda.driver.launch import Kernels
from cudarun.cuda.driver.libraries import driver_version, import_cuda
from cudarun.errors import DeviceError


def diagnose() -> list[tuple[str, str]]:
    """A label and a finding for each component. One that is missing says what to install."""
    checks: dict[str, Callable[[], str]] = {
        "Driver": _driver,
        "CuPy": lambda: str(import_cuda("cupy").__version__),
        "NVRTC": _nvrtc,
        "GPU": _gpus,
    }
    findings = []
    for label, check in checks.items():
        try:
            findings.append((label, check()))
        except DeviceError as error:
            findings.append((label, str(error)))
    return findings


def _driver() -> str:
    version = driver_version()
    return f"supports CUDA {version // 1000}.{version % 1000 // 10}" if version else "not found"


def _nvrtc() -> str:
    """A system library may have been picked over the wheel's, so this names the file."""
    version = nvrtc_version()
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_text().splitlines():
            if "/libnvrtc.so" in line:
                return f"{version} ({line[line.index('/') :]})"
    return version


def _gpus() -> str:
    count = Gpu().cupy.cuda.runtime.getDeviceCount()
    return "; ".join(_try_gpu(Gpu(index)) for index in range(count))


def _try_gpu(gpu: Gpu) -> str:
    pages = Pages(Kernels(gpu), gpu.allocate, slots=1, pages_per_slot=1)
    pages.reserve(256)
    pages.grow(1, limit=1)
    pages.assign([(0, 0, 0)])  # compiles and runs a kernel
    gpu.synchronize()
    free, total = gpu.memory()
    major, minor = gpu.architecture.capability
    memory = f"{free / 1e9:.1f} of {total / 1e9:.1f} GB free"
    return f"cuda:{gpu.index} {gpu.name}, sm_{major}{minor}, {memory}, runs kernels"
