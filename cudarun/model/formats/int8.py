"""int8 in blocks of 128 columns, each rotated by a Hadamard matrix before it is rounded.

One scale for 128 columns is what lets the tensor cores run at speed, and the rotation spreads outliers
so that it loses less than Q8_0's scale for every 32. kernels/formats/format_int8.cuh has the details.
"""

import numpy as np
from numpy.typing import NDArray

from cudarun.model.formats.base import SLICE_COLUMNS, TILE_ROWS, InputFormat, WeightFormat
from cudarun.model.tensors import Matrix, to_float32

BLOCK_COLUMNS = 128
_CHUNK_VALUES = 1 << 18  # temporaries of this size stay in the CPU's cache

_INDICES = np.arange(BLOCK_COLUMNS)
HADAMARD = np.where(np.bitwise_count(_INDICES[:, None] & _INDICES) % 2, -1, 1).astype(np.float32)


def round_to_rotated_int8(matrix: Matrix) -> NDArray[np.float32]:
    """Rotates, rounds and rotates back. The GPU's butterfly adds in another order, so a few steps differ."""
    values = to_float32(matrix)
    rows, columns = values.shape
    rounded = np.empty((rows, columns), np.float32)
    step = max(1, _CHUNK_VALUES // columns)
    for first in range(0, rows, step):
        padded = np.pad(values[first : first + step], [(0, 0), (0, -columns % BLOCK_COLUMNS)])
        with np.errstate(all="ignore"):  # a block that is not finite stays so
            blocks = _round_blocks(padded.reshape(-1, BLOCK_COLUMNS) @ HADAMARD) @ HADAMARD
        rounded[first : first + step] = blocks.reshape(padded.shape)[:, :columns]
    return rounded


def _round_blocks(rotated: NDArray[np.float32]) -> NDArray[np.float32]:
    """The result is also divided by 128, which undoes the growth of rotating twice."""
    exact = np.abs(rotated).max(axis=-1, keepdims=True) / np.float32(127 * BLOCK_COLUMNS)
    scale = ((exact.view(np.uint32) + 0xFFFF) & 0xFFFF0000).view(np.float32)  # the next bf16 up
    rounded: NDArray[np.float32] = np.rint(rotated / np.where(scale > 0, scale * BLOCK_COLUMNS, 1)) * scale
    return rounded


INT8_INPUTS = InputFormat(
    header="inputs_int8.cuh",
    struct="Int8Inputs",
    slice_bytes=SLICE_COLUMNS + 16,  # two float32 scales, padded to a word
    block_columns=BLOCK_COLUMNS,
)
INT8_WEIGHTS = WeightFormat(
    name="int8",
    header="format_int8.cuh",
    struct="Int8Weights",
    unit_bytes=TILE_ROWS * (SLICE_COLUMNS + 2 * 2),
    inputs=INT8_INPUTS,
    round=round_to_rotated_int8,
    terms=2,
    has_dp4a=True,
    has_wgmma=True,
    f16_qkv=True,
    bf16_expert_outputs=True,
    tf32_router=True,
)
