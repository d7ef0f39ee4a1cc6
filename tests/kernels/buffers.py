"""Moves arrays to and from the device, and compares them."""

import ml_dtypes
import numpy as np

from cudarun.cuda.launchers.layout import MatrixShape, PackedMatrix, Rows, input_row_bytes, padded
from cudarun.cuda.launchers.packing import Packer
from cudarun.cuda.weights import pad_columns
from cudarun.errors import DeviceError
from cudarun.model.formats.q8_0 import quantize_q8_0
from cudarun.model.tensors import to_float32
from tests.harness.memory import GUARD

POISON = 0xFF  # in every byte: NaN as any float, and -1 as an integer


class GuardedDevice:
    """Puts guard bytes on both sides of another device's buffers."""

    _PATTERN = np.frombuffer(GUARD * 512, np.uint8)

    def __init__(self, device):
        self._device, self._guards = device, []

    def __getattr__(self, name):
        return getattr(self._device, name)

    def allocate(self, nbytes):
        size = len(self._PATTERN)
        whole = self._device.allocate(nbytes + 2 * size)
        for guard in (whole.region(0, size), whole.region(size + nbytes)):
            self._device.upload(guard, self._PATTERN)
            self._guards.append((nbytes, guard))
        return whole.region(size, nbytes)

    def check_guards(self):
        guards, self._guards = self._guards, []
        for nbytes, guard in guards:
            if (self._device.download(guard)() != self._PATTERN).any():
                raise DeviceError(f"guard bytes were overwritten beside a buffer of {nbytes:,} bytes")


def put(kernels, values, dtype=None):
    values = np.asarray(values, dtype)
    buffer = kernels.device.allocate(values.nbytes)
    kernels.device.upload(buffer, values)
    return buffer


def get(kernels, buffer, dtype, *shape):
    return kernels.device.download(buffer)().view(dtype).reshape(shape or -1)


def poisoned(kernels, nbytes):
    return put(kernels, np.full(nbytes, POISON, np.uint8))


def is_poison(values):
    return (np.ascontiguousarray(values).view(np.uint8) == POISON).all()


def put_rows(kernels, values, capacity):
    """The rows of `values`, then poison up to `capacity` rows."""
    buffer = poisoned(kernels, capacity * values[0].nbytes)
    kernels.device.upload(buffer, values)
    return buffer


def count_rows(kernels, count, capacity):
    return Rows(put(kernels, [count], np.int32), capacity)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def uneven(rng, *shape):
    """Random values whose rows, and whose blocks of 32 columns, all differ in size."""
    sizes = np.exp(normal(rng, *shape[:-1], -(-shape[-1] // 32)) / 2)
    return normal(rng, *shape) * np.repeat(sizes, 32, -1)[..., : shape[-1]]


def assert_close(actual, expected, tolerance):
    """Element by element. NaN fails."""
    assert actual.shape == expected.shape
    wrong = ~(np.abs(actual - expected) <= tolerance)
    first = np.unravel_index(wrong.argmax(), wrong.shape)
    assert not wrong.any(), f"{wrong.sum()} wrong; at {first}, {actual[first]} is not {expected[first]}"


def as_stored(format, weights):
    """The weights after their rounding to the format."""
    if format.name == "bf16":
        return weights.astype(ml_dtypes.bfloat16).astype(np.float32)
    return to_float32(quantize_q8_0(weights))[..., : weights.shape[-1]]


def pack(kernels, format, weights):
    """Packs float32 [rows, columns], or [experts, rows, columns]."""
    shape = MatrixShape(format, *weights.shape[-2:], *weights.shape[:-2])
    matrix = PackedMatrix("test", shape, kernels.device.allocate(shape.nbytes))
    Packer(kernels, weights.nbytes).fill(matrix, weights if shape.experts else [weights])
    return matrix


def _swap_blocks_and_lanes(values):
    """Between the natural order of a Q8_0 input row and that of inputs_q8.cuh."""
    return values.reshape(len(values), -1, 4, 4, 8).swapaxes(2, 3).reshape(len(values), -1)


def encode_inputs(format, values):
    """The bytes of matmul input rows."""
    count, stride = len(values), input_row_bytes(format.inputs, values.shape[1])
    values = pad_columns(values)
    if format.name == "bf16":
        parts = [values.astype(ml_dtypes.bfloat16)]
    else:
        blocks = values.reshape(count, -1, 32)
        scales = np.abs(blocks).max(-1) / np.float32(127)
        levels = np.rint(blocks / np.where(scales, scales, 1)[..., None]).astype(np.int8)
        parts = [_swap_blocks_and_lanes(levels), scales]
    data = np.hstack([part.view(np.uint8) for part in parts])
    return np.pad(data, [(0, 0), (0, stride - data.shape[1])])


def decode_inputs(format, data, columns):
    """The float64 values of matmul input rows, with their padding."""
    width = padded(columns)
    if format.name == "bf16":
        return data[:, : 2 * width].copy().view(ml_dtypes.bfloat16).astype(np.float32).astype(np.float64)
    scales = data[:, width : width + width // 8].copy().view(np.float32).astype(np.float64)
    return _swap_blocks_and_lanes(data[:, :width].view(np.int8)) * np.repeat(scales, 32, 1)


def assert_inputs_close(format, data, expected, tolerance):
    """The rows are `expected`, give or take `tolerance`, rounded to the nearest. Their padding is zero."""
    actual = decode_inputs(format, data, expected.shape[1])
    tolerance = pad_columns(np.broadcast_to(tolerance, expected.shape))
    expected = pad_columns(expected)
    size = np.abs(expected) + tolerance
    if format.name == "bf16":
        half_step = size / 256
    else:
        half_step = np.repeat(size.reshape(len(size), -1, 32).max(-1), 32, 1) / 254 * 1.001
    assert_close(actual, expected, tolerance + half_step)
