"""Finds NVIDIA's driver and the optional CUDA packages, or says what to install."""

import contextlib
import ctypes
import functools
import importlib
import warnings
from collections.abc import Iterator
from typing import Any

from cudarun.errors import DeviceError


@functools.cache
def _driver() -> ctypes.CDLL | None:
    for library in ("libcuda.so.1", "nvcuda.dll"):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(library)
    return None


def driver_version() -> int | None:
    """The newest CUDA that the driver supports, such as 13000, or None without a driver."""
    if (driver := _driver()) is None:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def version_name(version: int) -> str:
    """12080 is "12.8"."""
    return f"{version // 1000}.{version % 1000 // 10}"


@contextlib.contextmanager
def keeping_current_gpu() -> Iterator[None]:
    """Leaves the calling thread on the GPU that it was using, if any, for its own CuPy or PyTorch."""
    driver, context = _driver(), ctypes.c_void_p()
    if driver:
        driver.cuCtxGetCurrent(ctypes.byref(context))
    try:
        yield
    finally:
        if driver and context:
            driver.cuCtxSetCurrent(context)


def install_hint() -> str:
    extra = "cuda13" if (driver_version() or 0) >= 13000 else "cuda12"
    return f"install cudarun with its {extra} extra (pip install '.[{extra}]' in a clone)"


@functools.cache
def import_cuda(name: str) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "CUDA path could not be detected")
            return importlib.import_module(name)
    except ImportError as error:
        raise DeviceError(f"{name} cannot be imported; {install_hint()}") from error
