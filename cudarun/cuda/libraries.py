"""Finds NVIDIA's driver and the optional CUDA packages, or says what to install."""

import ctypes
import importlib
import warnings
from typing import Any

from cudarun.errors import DeviceError


def driver_version() -> int | None:
    """The newest CUDA that the driver supports, such as 13000, or None without a driver."""
    for library in ("libcuda.so.1", "nvcuda.dll"):
        try:
            version = ctypes.c_int()
            ctypes.CDLL(library).cuDriverGetVersion(ctypes.byref(version))
        except OSError:
            continue
        return version.value
    return None


def install_hint() -> str:
    extra = "cuda13" if (driver_version() or 0) >= 13000 else "cuda12"
    return f"install cudarun with its {extra} extra (pip install '.[{extra}]' in a clone)"


def import_cuda(name: str) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "CUDA path could not be detected")
            return importlib.import_module(name)
    except ImportError as error:
        raise DeviceError(f"{name} cannot be imported; {install_hint()}") from error
