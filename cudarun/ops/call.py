"""One call of an op: its arrays' way to and from the device."""

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.driver.gpu import Gpu
from cudarun.cuda.driver.launch import Constants, Kernels
from cudarun.cuda.launchers.layout import WARP_LANES, Inputs, Rows, padded, slices, struct_of
from cudarun.cuda.launchers.packing import round_inputs
from cudarun.errors import DeviceError, RequestError
from cudarun.model.formats import InputFormat, WeightFormat
from cudarun.ops.arguments import Arguments, Array, is_cupy

_MAX_BUFFER_BYTES = 4 << 31  # kernels count float32 elements with an int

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


@contextmanager
def calling(*arguments: object, cupy: bool = False) -> Iterator["Call"]:
    """The body of an op. It works with CuPy if any argument does."""
    with _lock:
        try:
            yield Call(sys.modules["cupy"] if cupy or any(map(is_cupy, arguments)) else np)
        except MemoryError as error:
            raise DeviceError(f"out of memory ({error}); use smaller arrays") from None


class Call(Arguments):
    def __init__(self, xp: Any) -> None:
        super().__init__(xp)
        self._buffers: list[Buffer] = []  # kept while queued kernels may use them

    @functools.cached_property
    def kernels(self) -> Kernels:
        return current_kernels()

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
