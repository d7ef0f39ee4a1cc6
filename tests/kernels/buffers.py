"""Moves arrays to and from the device, and compares them."""

import numpy as np

from cudarun.cuda.launchers.layout import MatrixShape, PackedMatrix, Rows
from cudarun.cuda.launchers.packing import Packer
from cudarun.errors import DeviceError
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


def pack(kernels, format, weights):
    """Packs float32 [rows, columns], or [experts, rows, columns]."""
    shape = MatrixShape(format, *weights.shape[-2:], *weights.shape[:-2])
    matrix = PackedMatrix("test", shape, kernels.device.allocate(shape.nbytes))
    Packer(kernels, weights.nbytes).fill(matrix, weights if shape.experts else [weights])
    return matrix
