"""Reads other libraries' tensors where they lie, through DLPack.

NumPy's and CuPy's own importers do not take bfloat16 in every version that cudarun supports.
"""

import ctypes
import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from cudarun.errors import RequestError

_HOST_MEMORY = (1, 3)  # DLPack's device types: pageable, and pinned
_GPU_MEMORY = (2, 13)  # plain, and managed
_FLOAT, _BFLOAT = 2, 4  # its type codes
_DTYPES: dict[tuple[int, int], np.dtype[Any]] = {
    (_BFLOAT, 16): np.dtype(ml_dtypes.bfloat16),
    (_FLOAT, 16): np.dtype(np.float16),
    (_FLOAT, 32): np.dtype(np.float32),
    (_FLOAT, 64): np.dtype(np.float64),
}


class _Description(ctypes.Structure):
    """DLTensor, with which a capsule's contents begin."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("axes", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),  # in elements; null if the tensor is contiguous
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Reader(NamedTuple):
    """The GPU, and the stream on it, that will read a tensor."""

    gpu: int
    stream: int


@dataclass(frozen=True)
class GpuTensor:
    """Contiguous floats in a GPU's memory."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: object  # keeps the memory alive

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Tensor = NDArray[Any] | GpuTensor


@dataclass(frozen=True)
class _HostMemory:
    """What NumPy makes a view of. The view keeps it, and so its owner, alive."""

    __array_interface__: dict[str, Any]
    owner: object


def view_tensor(name: str, value: Any, reader: Reader | None) -> Tensor:
    """The floats of `value`, without a copy. With no `reader`, they must be on the host.

    The reader's stream is made to wait for the work that the calling thread has queued on the tensor.
    """
    if isinstance(value, np.ndarray):
        if value.dtype not in _DTYPES.values():
            raise _not_floats(name, value)
        return np.asarray(value)
    capsule, on_gpu = _export(name, value, reader)
    # The capsule is never marked as used, so it releases the tensor itself when it is dropped.
    described = _Description.from_address(_capsule_address(capsule, b"dltensor"))
    dtype = _DTYPES.get((described.type_code, described.bits))
    if dtype is None or described.lanes != 1:
        raise _not_floats(name, value)
    if not described.data:
        raise RequestError(f"{name} has no memory of its own; if it is sharded, gather it first")
    address, shape = described.data + described.byte_offset, tuple(described.shape[: described.axes])
    strides = tuple(described.strides[: described.axes]) if described.strides else None
    if on_gpu:
        if strides and not _is_contiguous(shape, strides):
            raise RequestError(f"{name} is on a GPU and is not contiguous; pass a contiguous copy")
        return GpuTensor(address, shape, dtype, capsule)
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": shape,
        "typestr": f"=u{dtype.itemsize}",
        "strides": tuple(stride * dtype.itemsize for stride in strides) if strides else None,
    }
    return np.asarray(_HostMemory(interface, capsule)).view(dtype)


def same_memory(first: Tensor, second: Tensor) -> bool:
    """Whether both are the same view of one tensor."""

    def place(tensor: Tensor) -> tuple[object, ...]:
        start = tensor.address if isinstance(tensor, GpuTensor) else (tensor.ctypes.data, tensor.strides)
        return start, tensor.shape, tensor.dtype

    return place(first) == place(second)


def _export(name: str, value: Any, reader: Reader | None) -> tuple[object, bool]:
    """A capsule, and whether its memory is the GPU's."""
    if not hasattr(value, "__dlpack__"):
        raise RequestError(f"{name} must be a NumPy array or a DLPack tensor, not a {type(value).__name__}")
    try:
        if getattr(value, "requires_grad", False):  # PyTorch does not export a parameter as it is
            value = value.detach()
        kind, index = value.__dlpack_device__()
        if kind in _HOST_MEMORY:
            return value.__dlpack__(), False
        if kind in _GPU_MEMORY and reader and index == reader.gpu:
            return value.__dlpack__(stream=reader.stream), True
    except Exception as error:
        raise RequestError(f"{name} cannot be read through DLPack: {error}") from error
    there = f"GPU {index}" if kind in _GPU_MEMORY else f"a device of DLPack's type {int(kind)}"
    here = f"GPU {reader.gpu}" if reader else "the CPU"
    raise RequestError(f"{name} is on {there} and the model is on {here}; move the tensor there")


@functools.lru_cache  # thousands of experts have the same shape
def _is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return all(size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))


def _not_floats(name: str, value: object) -> RequestError:
    wanted = ", ".join(dtype.name for dtype in _DTYPES.values())
    return RequestError(f"{name} has type {getattr(value, 'dtype', 'unknown')}; it must be one of {wanted}")
