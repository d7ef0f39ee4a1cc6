"""The launcher of the matmul kernels."""

from enum import IntEnum

from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.driver.launch import Kernels, ceil_div
from cudarun.cuda.launchers.layout import WARP_LANES, Inputs, PackedMatrix, Rows, padded, slices, struct_of
from cudarun.cuda.launchers.routing import Routing
from cudarun.cuda.launchers.tiling import Tiling, choose_tiling, row_blocks


class Epilogue(IntEnum):
    STORE = 0  # float32 rows of padded(matrix rows)
    ACCUMULATE = 1  # the same, added to what is there
    SWIGLU = 2  # Inputs for the next matmul, half as wide as the matrix is tall


def matmul(
    kernels: Kernels,
    output: Buffer | Inputs,
    matrix: PackedMatrix,
    inputs: Inputs,
    rows: Rows,
    epilogue: Epilogue = Epilogue.STORE,
    *,
    scale: float = 1.0,
    routing: Routing | None = None,
    tiling: Tiling | None = None,
) -> None:
    """Multiplies each row by the matrix, or with `routing` by each of its experts' matrices.

    With experts there is an output row per row and rank. SwiGLU reads an input per row, and the other
    epilogues one per row and rank.
    """
    shape, swiglu = matrix.shape, epilogue is Epilogue.SWIGLU
    tokens = rows.capacity * (routing.top_k if routing else 1)
    assert inputs.format == shape.format.inputs
    assert isinstance(output, Inputs) == swiglu
    rounded = output if isinstance(output, Inputs) else Inputs(inputs.format, output)
    tiling = tiling or choose_tiling(shape, tokens, swiglu, kernels.device.architecture)
    groups = ceil_div(tokens, tiling.group_size)
    if routing:  # each expert in use may end on a group of one token
        used = min(tokens, routing.experts)
        groups = used + ((tokens - used) // tiling.group_size if rows.capacity > tiling.group_size else 0)
    constants = {
        "Weights": struct_of(shape.format),
        "Outputs": struct_of(rounded.format),
        **tiling.constants,
        "kRows": shape.padded_rows,
        "kSlices": slices(shape.columns),
        "kExperts": shape.experts,
        "kFanOut": routing.top_k if routing and swiglu else 1,
        "kEpilogue": epilogue,
        "kOutputWidth": padded(shape.rows // 2 if swiglu else shape.rows),
    }
    kernels.launch(
        tiling.kernel,
        constants,
        (row_blocks(tiling, shape), groups),
        tiling.warps * WARP_LANES,
        *(rounded.buffer, matrix.buffer, inputs.buffer),
        *((routing.counts, routing.members, routing.capacity) if routing else (rows.count, None, 0)),
        float(scale),
        shared_bytes=tiling.shared_bytes(shape),
        stage=matrix.name,
    )
