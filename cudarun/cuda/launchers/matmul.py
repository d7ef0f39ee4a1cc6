"""The launchers of the matmul kernels."""

from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from cudarun.cuda.driver.device import Architecture, Buffer
from cudarun.cuda.driver.launch import Constants, Kernels, ceil_div
from cudarun.cuda.launchers.layout import (
    WARP_LANES,
    Inputs,
    MatrixShape,
    PackedMatrix,
    Rows,
    Stack,
    padded,
    slices,
    struct_of,
)
from cudarun.cuda.launchers.routing import Routing
from cudarun.cuda.launchers.tilings import Tiling, Wgmma, row_blocks
from cudarun.cuda.launchers.tuning import choose_tiling
from cudarun.model.blocks.activation import Activation
from cudarun.model.formats import InputFormat


class Epilogue(IntEnum):
    STORE = 0  # float32 rows of padded(matrix rows)
    ACCUMULATE = 1  # the same, added to what is there
    SWIGLU = 2  # Inputs for the next matmul, half as wide as the matrix is tall; of any Activation
    SWIGLU_FLOATS = 3  # the same as float32 rows
    STORE_BF16 = 4
    STORE_CAPPED = 5  # as STORE, of scale * tanh(product / scale)
    STORE_F16 = 6

    @property
    def is_swiglu(self) -> bool:
        return self in (Epilogue.SWIGLU, Epilogue.SWIGLU_FLOATS)


class _StackPlace(IntEnum):
    """See matmul.cuh."""

    ALONE = 0
    FIRST = 1
    LATER = 2


class _Stacked(NamedTuple):
    place: _StackPlace
    rows: int  # of the whole stack


def count_tokens(rows: Rows, routing: Routing | None) -> int:
    return rows.capacity * (routing.top_k if routing else 1)


def matmul_constants(
    shape: MatrixShape, tiling: Tiling, epilogue: Epilogue, outputs: InputFormat, activation: Activation
) -> Constants:
    """What matmul.cuh needs."""
    return {
        "Weights": struct_of(shape.format),
        "Outputs": struct_of(outputs),
        **tiling.constants,
        "kGroupSize": tiling.group_size,
        "kResidentBlocks": tiling.resident_blocks,
        "kRows": shape.padded_rows,
        "kWrittenRows": shape.padded_rows,
        "kSlices": slices(shape.columns),
        "kExperts": shape.experts,
        "kFanOut": 1,
        "kStackPlace": _StackPlace.ALONE,
        "kEpilogue": epilogue,
        "kActivation": activation,
        "kBiased": shape.biased,
        "kOutputWidth": padded(shape.rows // 2 if epilogue.is_swiglu else shape.rows),
    }


class _Plan(NamedTuple):
    tiling: Tiling
    constants: Constants
    grid: tuple[int, int]
    shared_bytes: int


@lru_cache(maxsize=256)  # every layer of a step asks for the same few, and a short prefill waits for Python
def _plan(
    shape: MatrixShape,
    epilogue: Epilogue,
    outputs: InputFormat,
    activation: Activation,
    rows: int,
    top_k: int | None,
    tiling: Tiling | None,
    stacked: _Stacked | None,
    architecture: Architecture,
) -> _Plan:
    tokens = rows * (top_k or 1)
    tiling = tiling or choose_tiling(shape, tokens, epilogue.is_swiglu, architecture)
    groups = ceil_div(tokens, tiling.group_size)
    if top_k:  # each expert in use may end on a group of one token
        used = min(tokens, shape.experts)
        groups = used + ((tokens - used) // tiling.group_size if rows > tiling.group_size else 0)
    grid = row_blocks(tiling, shape), groups
    if isinstance(tiling, Wgmma):
        grid = min(grid[0] * groups, architecture.multiprocessors * tiling.resident_blocks), 1
    shared_bytes = tiling.shared_bytes(shape, rounds=epilogue is Epilogue.SWIGLU)
    constants = {
        **matmul_constants(shape, tiling, epilogue, outputs, activation),
        "kFanOut": top_k if top_k and epilogue.is_swiglu else 1,
        "kSharedBytes": shared_bytes,
    }
    if stacked:
        constants |= {
            "kOutputWidth": padded(stacked.rows),
            "kWrittenRows": shape.rows,
            "kStackPlace": stacked.place,
        }
    return _Plan(tiling, constants, grid, shared_bytes)


def matmul(
    kernels: Kernels,
    output: Buffer | Inputs,
    matrix: PackedMatrix,
    inputs: Inputs,
    rows: Rows,
    epilogue: Epilogue = Epilogue.STORE,
    *,
    scale: float = 1.0,
    activation: Activation = Activation.SWIGLU,
    routing: Routing | None = None,
    tiling: Tiling | None = None,
    stacked: _Stacked | None = None,
) -> None:
    """Multiplies each row by the matrix, or with `routing` by each of its experts' matrices.

    With experts there is an output row per row and rank. SwiGLU reads an input per row, and the other
    epilogues one per row and rank. `stacked` is for `matmul_stack`.
    """
    assert inputs.format == matrix.shape.format.inputs
    assert isinstance(output, Inputs) == (epilogue is Epilogue.SWIGLU)
    format, target = (output.format, output.buffer) if isinstance(output, Inputs) else (inputs.format, output)
    top_k = routing.top_k if routing else None
    plan = _plan(
        matrix.shape,
        epilogue,
        format,
        activation,
        rows.capacity,
        top_k,
        tiling,
        stacked,
        kernels.device.architecture,
    )
    kernels.launch(
        plan.tiling.kernel,
        plan.constants,
        plan.grid,
        plan.tiling.warps * WARP_LANES,
        *(target, matrix.buffer, inputs.buffer),
        *((routing.counts, routing.members, routing.capacity) if routing else (rows.count, None, 0)),
        float(scale),
        *([kernels.counter] if isinstance(plan.tiling, Wgmma) else []),
        shared_bytes=plan.shared_bytes,
        stage=matrix.name,
    )


def matmul_stack(
    kernels: Kernels, output: Buffer, stack: Stack, inputs: Inputs, rows: Rows, f16: bool = False
) -> None:
    """Stores rows of float32 or f16, as one matrix with all the stack's rows would."""
    if len(stack) == 1:
        matmul(kernels, output, stack[0], inputs, rows, Epilogue.STORE_F16 if f16 else Epilogue.STORE)
        return
    assert not f16, "int8 shares its inputs with no other format"
    stacked_rows, first = sum(matrix.shape.rows for matrix in stack), 0
    for matrix in stack:
        assert first % 2 == matrix.shape.rows % 2 == 0, "results are written in pairs"
        stacked = _Stacked(_StackPlace.LATER if first else _StackPlace.FIRST, stacked_rows)
        matmul(kernels, output.region(4 * first), matrix, inputs, rows, stacked=stacked)
        first += matrix.shape.rows
