"""What every op shares: checks of its arrays, and their way to and from the device."""

import functools
import math
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cudarun.checks import check_choice
from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.driver.gpu import Gpu
from cudarun.cuda.driver.launch import Constants, Kernels
from cudarun.cuda.launchers.layout import WARP_LANES, Inputs, Rows, padded, slices, struct_of
from cudarun.cuda.launchers.packing import round_inputs
from cudarun.errors import DeviceError, RequestError
from cudarun.model.formats import WEIGHT_FORMATS, InputFormat, WeightFormat
from cudarun.model.limits import (
    MAX_EXPERTS,
    MAX_GPU_HIDDEN,
    MAX_HEAD_SIZE,
    MAX_VOCAB,
    MAX_WIDTH,
    WIDE_HEAD_SIZE,
)

Array = Any  # of NumPy or of CuPy

_FLOATS = ("float32", "float64", "float16", "bfloat16")
_MAX_TOKENS = 1 << 14  # a grid has 65,535 rows of blocks
_MAX_BUFFER_BYTES = 4 << 31  # kernels count float32 elements with an int
# By the name of an axis. Any other may have MAX_WIDTH.
_AXIS_LIMITS = {
    "tokens": _MAX_TOKENS,
    "batch": _MAX_TOKENS,
    "hidden": MAX_GPU_HIDDEN,
    "experts": MAX_EXPERTS,
    "heads": MAX_WIDTH // MAX_HEAD_SIZE,
    "head_size": WIDE_HEAD_SIZE,
    "classes": MAX_VOCAB,
}

_lock = threading.Lock()  # the ops of a GPU share one queue


@functools.cache
def _gpu_kernels(index: int) -> Kernels:
    kernels = Kernels(Gpu(index))
    kernels.overlap = False  # overlapped kernels count on the model's order of launches
    return kernels


def current_kernels() -> Kernels:
    index = 0
    if cupy := sys.modules.get("cupy"):
        with suppress(RuntimeError):  # Gpu gives the reason and the cure
            index = cupy.cuda.runtime.getDevice()
    return _gpu_kernels(index)


def is_cupy(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def to_host(array: Array) -> NDArray[Any]:
    return np.ascontiguousarray(array.get() if is_cupy(array) else array)


def check_format(format: str) -> WeightFormat:
    return WEIGHT_FORMATS[check_choice("format", format, WEIGHT_FORMATS)]


@contextmanager
def calling(*arguments: object, cupy: bool = False) -> Iterator["Call"]:
    """The body of an op. It works with CuPy if any argument does."""
    with _lock:
        try:
            yield Call(sys.modules["cupy"] if cupy or any(map(is_cupy, arguments)) else np)
        except MemoryError as error:
            raise DeviceError(f"out of memory ({error}); use smaller arrays") from None


class Call:
    """Axes of the same name must have the same size throughout a call."""

    def __init__(self, xp: Any) -> None:
        self.xp = xp
        self._sizes: dict[str, tuple[int, str]] = {}  # each with the argument that set it
        self._leading: tuple[int, ...] = (-1,)
        self._buffers: list[Buffer] = []  # kept while queued kernels may use them

    @functools.cached_property
    def kernels(self) -> Kernels:
        return current_kernels()

    def check_shape(self, name: str, shape: tuple[int, ...], *axes: str) -> None:
        wrong = f"{name} must be [{', '.join(axes)}]"
        if len(shape) != len(axes):
            raise RequestError(f"{wrong}, not {list(shape)}")
        for axis, size in zip(axes, shape, strict=True):
            expected, source = self._sizes.setdefault(axis, (size, name))
            if size != expected:
                raise RequestError(f"{wrong} with {axis} = {expected:,} as in {source}, not {list(shape)}")
            limit = _AXIS_LIMITS.get(axis, MAX_WIDTH)
            if not 1 <= size <= limit:
                raise RequestError(f"{wrong} with {axis} from 1 to {limit:,}, not {list(shape)}")

    def floats(self, name: str, value: object, *axes: str) -> Array:
        """A checked argument as float32, where it is. A first axis of "..." flattens into "tokens"."""
        array = self._array(name, value)
        if array.dtype.name not in _FLOATS:
            raise RequestError(f"{name} must hold floats, not {array.dtype}; use .astype('float32')")
        if axes[0] == "...":
            axes = ("tokens", axes[1])
            if array.ndim:
                self._leading = array.shape[:-1]
                array = array.reshape(math.prod(self._leading), array.shape[-1])
        self.check_shape(name, array.shape, *axes)
        return array.astype(np.float32, copy=False)

    def integers(self, name: str, value: object, axis: str, low: int, high: int) -> NDArray[np.int32]:
        """A checked vector, on the host."""
        array = self._array(name, value)
        if array.dtype.kind not in "iu":
            raise RequestError(f"{name} must hold integers, not {array.dtype}")
        self.check_shape(name, array.shape, axis)
        array = to_host(array)
        if array.min() < low or array.max() > high:
            raise RequestError(f"{name} must be from {low} to {high:,}, not {array.min()} to {array.max()}")
        return np.asarray(array, np.int32)

    def _array(self, name: str, value: Array) -> Array:
        if isinstance(value, np.ndarray):
            return np.asarray(value)
        if not is_cupy(value):
            raise RequestError(f"{name} must be a NumPy or CuPy array, not a {type(value).__name__}")
        if (index := value.device.id) != self.xp.cuda.runtime.getDevice():
            raise RequestError(
                f"{name} is not on the current GPU; call under `with cupy.cuda.Device({index})`"
            )
        return value

    def allocate(self, nbytes: int) -> Buffer:
        if nbytes >= _MAX_BUFFER_BYTES:
            raise RequestError(
                f"this call needs a buffer of {nbytes / 2**30:,.1f} GiB; the limit is "
                f"{_MAX_BUFFER_BYTES >> 30} GiB, so split the arrays"
            )
        self._buffers.append(self.kernels.device.allocate(nbytes))
        return self._buffers[-1]

    def allocate_floats(self, count: int) -> Buffer:
        return self.allocate(count * np.dtype(np.float32).itemsize)

    def put(self, array: Array) -> Buffer:
        """A copy on the device, which kernels may overwrite."""
        device, buffer = self.kernels.device, self.allocate(array.nbytes)
        if is_cupy(array):
            self._copy(buffer, self._memory_of(self.xp.ascontiguousarray(array)))
        else:
            device.upload(buffer, array)
        return buffer

    def get(self, buffer: Buffer, dtype: DTypeLike, *shape: int) -> Array:
        if self.xp is np:
            return self.kernels.device.download(buffer)().view(dtype).reshape(shape)
        array = self.xp.empty(buffer.nbytes // np.dtype(dtype).itemsize, dtype)
        self._copy(self._memory_of(array), buffer)
        return array.reshape(shape)

    @staticmethod
    def _memory_of(array: Array) -> Buffer:
        return Buffer(array.data.ptr, array.nbytes, array)

    def _copy(self, destination: Buffer, source: Buffer) -> None:
        """The device's stream and the caller's are not ordered, so each copy waits for both."""
        self.xp.cuda.get_current_stream().synchronize()
        self.kernels.device.copy(destination, source)
        self.kernels.device.synchronize()

    def rows(self, count: int) -> Rows:
        return Rows(self.put(np.array([count], np.int32)), count)

    def put_rows(self, *matrices: Array) -> Buffer:
        """Matrices side by side, as float32 rows padded to whole slices."""
        width = padded(sum(matrix.shape[1] for matrix in matrices))
        rows, first = self.xp.zeros((len(matrices[0]), width), np.float32), 0
        for matrix in matrices:
            rows[:, first : first + matrix.shape[1]] = self.xp.asarray(matrix)
            first += matrix.shape[1]
        return self.put(rows)

    def get_rows(self, buffer: Buffer, columns: int) -> Array:
        return self.result(self.get(buffer, np.float32, -1, padded(columns))[:, :columns])

    def result(self, rows: Array) -> Array:
        """Gives rows the leading axes of the argument that was flattened."""
        return self.xp.ascontiguousarray(rows).reshape(*self._leading, rows.shape[-1])

    def get_unpacked(
        self, kernel: str, format: InputFormat | WeightFormat, packed: Buffer, rows: int, columns: int
    ) -> Array:
        """The float32 values of packed inputs or weights. `kernel` is "unpack_inputs" or "unpack"."""
        values = self.allocate_floats(rows * padded(columns))
        constants: Constants = {"Format": struct_of(format), "kSlices": slices(columns)}
        self.kernels.launch(kernel, constants, (rows, slices(columns)), WARP_LANES, values, packed)
        return self.get_rows(values, columns)

    def put_inputs(self, format: InputFormat, x: Array) -> Inputs:
        inputs = Inputs.allocate(self.allocate, format, *x.shape)
        round_inputs(self.kernels, inputs, self.put_rows(x), x.shape[1], self.rows(len(x)))
        return inputs

    def get_inputs(self, inputs: Inputs, rows: int, columns: int) -> Array:
        return self.get_unpacked("unpack_inputs", inputs.format, inputs.buffer, rows, columns)
