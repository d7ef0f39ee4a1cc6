"""What a format has to say about itself. kernels/formats/format.cuh is the kernels' side of this."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from cudarun.model.tensors import Matrix

TILE_ROWS = 16
SLICE_COLUMNS = 256


@dataclass(frozen=True)
class InputFormat:
    """How the rows that a matrix multiplies are stored."""

    header: str  # the kernel file that defines `struct`
    struct: str
    slice_bytes: int  # of one slice of one row, with their scales
    block_columns: int  # how many adjacent columns are rounded together


@dataclass(frozen=True)
class WeightFormat:
    """How a matrix is stored."""

    name: str  # as `load` takes it, or else a GGUF type's
    header: str  # the kernel file that defines `struct`
    struct: str
    unit_bytes: int  # of one slice of one tile, with their scales
    inputs: InputFormat
    # The values with which the CPU runner multiplies, in float32.
    round: Callable[[Matrix], NDArray[np.float32]] = field(repr=False)
    keeps: tuple[str, ...] = ()  # the GGUF types that it holds as stored: of every row, or of rows in turn
    terms: int = 1  # that a unit adds to each output
    unpacks: bool = False  # whether its bits become bytes in registers, which takes more of those
    widest_group: int = 64  # with more tokens, a warp of gemm_tiled.cu that has two tiles spills registers
    has_dp4a: bool = False  # whether one token can be multiplied without the tensor cores
    has_wgmma: bool = False  # whether gemm_wgmma.cu reads it
    # These three save time in a prefill, and lose far less than 8-bit inputs do.
    f16_qkv: bool = False
    bf16_expert_outputs: bool = False
    tf32_router: bool = False  # before experts of this format
