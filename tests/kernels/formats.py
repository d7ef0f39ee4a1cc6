"""Each format's rounding and layout, stated again in NumPy."""

import ml_dtypes
import numpy as np

from cudarun.cuda.launchers.layout import input_row_bytes, padded
from cudarun.cuda.weights import pad_columns
from cudarun.model.formats.q8_0 import quantize_q8_0
from cudarun.model.tensors import to_float32
from tests.kernels.buffers import assert_close


def in_blocks(values, columns):
    return values.reshape(*values.shape[:-1], -1, columns)


def block_range(values, columns):
    """For each element, the largest magnitude in its block."""
    return np.repeat(np.abs(in_blocks(values, columns)).max(-1), columns, -1)


def rotate(values):
    """Each 128 columns times the Hadamard matrix, added up in the kernels' order."""
    for distance in (1, 2, 4, 8, 16, 32, 64):
        low, high = np.moveaxis(values.reshape(-1, 2, distance), 1, 0)
        values = np.stack([low + high, low - high], 1).reshape(values.shape)
    return values


def to_levels(values, columns):
    """Signed bytes, and a float32 scale for each block."""
    blocks = in_blocks(values, columns)
    scales = np.abs(blocks).max(-1) / np.float32(127)
    levels = np.rint(blocks / np.where(scales, scales, 1)[..., None]).astype(np.int8)
    return levels.reshape(values.shape), scales


class Bf16:
    def store(self, weights):
        return weights.astype(ml_dtypes.bfloat16).astype(np.float32)

    def encode(self, values):
        return [values.astype(ml_dtypes.bfloat16)]

    def decode(self, data, width):
        return data[:, : 2 * width].copy().view(ml_dtypes.bfloat16).astype(np.float32).astype(np.float64)

    def check(self, actual, expected, tolerance):
        assert_close(actual, expected, tolerance + (np.abs(expected) + tolerance) / 256)


class Q8:
    def store(self, weights):
        return to_float32(quantize_q8_0(weights))

    def encode(self, values):
        levels, scales = to_levels(values, 32)
        return [self._swap_blocks_and_lanes(levels), scales]

    def decode(self, data, width):
        scales = data[:, width : width + width // 8].copy().view(np.float32).astype(np.float64)
        return self._swap_blocks_and_lanes(data[:, :width].view(np.int8)) * np.repeat(scales, 32, 1)

    def check(self, actual, expected, tolerance):
        assert_close(
            actual, expected, tolerance + block_range(np.abs(expected) + tolerance, 32) / 254 * 1.001
        )

    def _swap_blocks_and_lanes(self, values):
        """Between the natural order of a row and that of inputs_q8.cuh."""
        return values.reshape(len(values), -1, 4, 4, 8).swapaxes(2, 3).reshape(len(values), -1)


class Summed(Q8):
    """Q8_0's inputs, with each block's sum as two bf16."""

    def encode(self, values):
        levels, scales = to_levels(values, 32)
        sums = in_blocks(levels, 32).sum(-1).astype(np.float32) * scales
        rounded = sums.astype(ml_dtypes.bfloat16)
        parts = np.stack([rounded, (sums - rounded).astype(ml_dtypes.bfloat16)], -1).view(np.float32)[..., 0]
        both = np.stack([in_blocks(scales, 8), in_blocks(parts, 8)], -2)
        return [self._swap_blocks_and_lanes(levels), both.reshape(len(values), -1)]

    def decode(self, data, width):
        """It also checks the sums."""
        scales, parts = np.moveaxis(data[:, width : width + width // 4].reshape(len(data), -1, 2, 32), 2, 0)
        values = super().decode(np.hstack([data[:, :width], scales.reshape(len(data), -1)]), width)
        sums = parts.copy().view(ml_dtypes.bfloat16).astype(np.float64).reshape(len(data), -1, 2).sum(-1)
        np.testing.assert_allclose(sums, in_blocks(values, 32).sum(-1), rtol=2**-16, atol=1e-30)
        return values


class Int8:
    def store(self, weights):
        rotated = rotate(weights)
        exact = block_range(rotated, 128) / np.float32(127 * 128)
        scales = ((exact.view(np.uint32) + 0xFFFF) >> 16 << 16).view(np.float32)
        inverses = np.float32(1) / np.where(scales, scales * 128, np.float32(1))
        return rotate(np.rint(rotated.astype(np.float64) * inverses).astype(np.float32) * scales)

    def encode(self, values):
        levels, scales = to_levels(rotate(values), 128)
        return [levels, np.pad(in_blocks(scales, 2), [(0, 0), (0, 0), (0, 2)]).reshape(len(values), -1)]

    def decode(self, data, width):
        words = in_blocks(data[:, width : width + width // 16].copy().view(np.float32), 4)
        scales = words[..., :2].reshape(len(data), -1).astype(np.float64)
        return rotate(data[:, :width].view(np.int8) * np.repeat(scales, 128, 1)) / 128

    def check(self, actual, expected, tolerance):
        """The rounding is to the nearest after the rotation, which sums each block's errors."""
        tolerance = np.repeat(in_blocks(tolerance + 4e-7 * np.abs(expected), 128).sum(-1), 128, -1)
        half_step = (block_range(rotate(expected), 128) + tolerance) / 254 * 1.001
        assert_close(rotate(actual), rotate(expected), tolerance + half_step)


# By the format of the inputs.
REFERENCES = {"Bf16Inputs": Bf16(), "Q8Inputs": Q8(), "SummedInputs": Summed(), "Int8Inputs": Int8()}


def as_stored(format, weights):
    """The weights after their rounding, with their padding. A rotated format's is not quite zero."""
    return REFERENCES[format.inputs.struct].store(pad_columns(weights))


def encode_inputs(format, values):
    """The bytes of matmul input rows."""
    data = np.hstack(
        [array.view(np.uint8) for array in REFERENCES[format.inputs.struct].encode(pad_columns(values))]
    )
    return np.pad(data, [(0, 0), (0, input_row_bytes(format.inputs, values.shape[1]) - data.shape[1])])


def decode_inputs(format, data, columns):
    """The float64 values of matmul input rows, with their padding."""
    return REFERENCES[format.inputs.struct].decode(data, padded(columns))


def assert_inputs_close(format, data, expected, tolerance):
    """The rows are `expected`, give or take `tolerance`, padded with zeros and rounded to the nearest."""
    actual = decode_inputs(format, data, expected.shape[1])
    tolerance = pad_columns(np.broadcast_to(tolerance, expected.shape))
    REFERENCES[format.inputs.struct].check(actual, pad_columns(expected), tolerance)


def as_tf32(values):
    """What the tensor cores read of float32 values, in float64."""
    return (values.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32).astype(np.float64)
