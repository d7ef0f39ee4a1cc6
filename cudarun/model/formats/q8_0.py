"""llama.cpp's Q8_0: int8 with a scale for every 32 columns, for weights and for their inputs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudarun.model.formats.base import SLICE_COLUMNS, TILE_ROWS, InputFormat, WeightFormat
from cudarun.model.tensors import Q8_0, Q8_BLOCK, Matrix, RandomMatrix, to_float32

_CHUNK_VALUES = 1 << 16  # temporaries of this size stay in the CPU's cache
_JUST_UNDER_HALF = np.nextafter(np.float32(0.5), np.float32(0))


def quantize_q8_0(values: NDArray[Any]) -> NDArray[Any]:
    """Floats [..., columns] to Q8_0 [..., columns / 32], with the bits that llama.cpp gives.

    A partial last block is padded with zeros. A block that is not finite gets a scale that is not.
    """
    columns = values.shape[-1]
    rows = values.reshape(-1, columns)
    result = np.empty((len(rows), -(-columns // Q8_BLOCK)), Q8_0)
    step = max(1, _CHUNK_VALUES // columns)
    for start in range(0, len(rows), step):
        out = result[start : start + step]
        blocks = np.zeros((*out.shape, Q8_BLOCK), np.float32)
        blocks.reshape(len(out), -1)[:, :columns] = rows[start : start + step]
        scale = np.abs(blocks).max(axis=-1) / np.float32(127)
        with np.errstate(all="ignore"):
            blocks *= np.where(scale == 0, scale, 1 / scale)[..., None]
            # The cast truncates, so this rounds halves away from zero, as C's roundf does.
            out["values"] = blocks + np.copysign(_JUST_UNDER_HALF, blocks)
            out["scale"] = scale
    return result.reshape(*values.shape[:-1], -1)


def round_to_q8_0(matrix: Matrix) -> NDArray[np.float32]:
    values = to_float32(matrix)
    if not isinstance(matrix, RandomMatrix) and matrix.dtype == Q8_0:
        return values
    return np.ascontiguousarray(to_float32(quantize_q8_0(values))[:, : values.shape[1]])


Q8_INPUTS = InputFormat(
    header="inputs_q8.cuh", struct="Q8Inputs", slice_bytes=SLICE_COLUMNS + 8 * 4, block_columns=Q8_BLOCK
)
Q8_WEIGHTS = WeightFormat(
    name="q8_0",
    header="format_q8.cuh",
    struct="Q8Weights",
    unit_bytes=TILE_ROWS * (SLICE_COLUMNS + 8 * 2),
    inputs=Q8_INPUTS,
    keeps=("Q8_0",),
    has_dp4a=True,
    round=round_to_q8_0,
)
