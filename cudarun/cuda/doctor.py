"""What `cudarun doctor` finds out about the driver, CuPy, NVRTC and the GPUs."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from cudarun.cuda.cache import Pages
from cudarun.cuda.driver.compiler import nvrtc_version
from cudarun.cuda.driver.gpu import Gpu, count_gpus
from cudarun.cuda.driver.launch import Kernels
from cudarun.cuda.driver.libraries import driver_version, import_cuda, version_name
from cudarun.errors import DeviceError


def diagnose() -> list[tuple[str, str]]:
    """A label and a finding for each component. One that is missing says what to install."""
    checks: dict[str, Callable[[], str]] = {
        "Driver": _driver,
        "CuPy": lambda: str(import_cuda("cupy").__version__),
        "NVRTC": _nvrtc,
    }
    findings = [(label, _finding(check)) for label, check in checks.items()]
    return findings + [("GPU", finding) for finding in _gpus()]


def _finding(check: Callable[[], str]) -> str:
    try:
        return check()
    except (DeviceError, MemoryError) as error:
        return str(error)


def _driver() -> str:
    version = driver_version()
    return f"supports CUDA {version_name(version)}" if version else "not found"


def _nvrtc() -> str:
    """A system library may have been picked over the wheel's, so this names the file."""
    version = nvrtc_version()
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_text().splitlines():
            if "/libnvrtc.so" in line:
                return f"{version} ({line[line.index('/') :]})"
    return version


def _gpus() -> list[str]:
    """A finding for each GPU, so that one that fails hides no other."""
    try:
        count = count_gpus()
    except DeviceError as error:
        return [str(error)]
    return [_gpu(index) for index in range(count)] or ["none found"]


def _gpu(index: int) -> str:
    return f"cuda:{index} {_finding(lambda: _try_gpu(Gpu(index)))}"


def _try_gpu(gpu: Gpu) -> str:
    pages = Pages(Kernels(gpu), gpu.allocate, slots=1, pages_per_slot=1)
    pages.reserve(256)
    pages.grow(1, limit=1)
    pages.assign([(0, 0, 0)])  # compiles and runs a kernel
    gpu.synchronize()
    free, total = gpu.memory()
    major, minor = gpu.architecture.capability
    memory = f"{free / 1e9:.1f} of {total / 1e9:.1f} GB free"
    return f"{gpu.name}, sm_{major}{minor}, {memory}, runs kernels"
