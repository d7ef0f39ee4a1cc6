"""The launcher of the matmul kernels."""

from dataclasses import dataclass
from enum import IntEnum

from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.driver.launch import Kernels, ceil_div
from cudarun.cuda.launchers.packing import PackedMatrix
from cudarun.cuda.launchers.tiling import Tiling, choose_tiling, row_blocks
from cudarun.cuda.layout import padded, slices


@dataclass(frozen=True)
class Rows:
    """How many rows a kernel works on. Only the capacity shapes a launch, so a graph serves any count."""

    count: Buffer  # int32
    capacity: int


@dataclass(frozen=True)
class Routing:
    """Which experts each row uses, and which rows use each expert. See kernels/route.cu."""

    experts: int
    top_k: int
    capacity: int
    scores: Buffer
    choices: Buffer
    gates: Buffer
    counts: Buffer
    members: Buffer

    @staticmethod
    def sizes(experts: int, top_k: int, capacity: int) -> list[int]:
        """The bytes of each buffer."""
        by_expert, by_rank = 4 * capacity * experts, 4 * capacity * top_k
        return [by_expert, by_rank, by_rank, 4 * experts, by_expert]


class Epilogue(IntEnum):
    STORE = 0  # float32 rows of padded(matrix rows)
    ACCUMULATE = 1  # the same, added to what is there
    SWIGLU = 2  # input rows for the next matmul, half as wide as the matrix is tall


def matmul(
    kernels: Kernels,
    output: Buffer,
    matrix: PackedMatrix,
    inputs: Buffer,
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
    device = kernels.device
    tiling = tiling or choose_tiling(shape, tokens, swiglu, device.shared_limit, device.multiprocessors)
    groups = ceil_div(tokens, tiling.group_size)
    if routing:  # each expert in use may end on a group of one token
        used = min(tokens, routing.experts)
        groups = used + ((tokens - used) // tiling.group_size if rows.capacity > tiling.group_size else 0)
    constants = {
        **shape.format.constants,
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
        tiling.warps * 32,
        *(output, matrix.buffer, inputs),
        *((routing.counts, routing.members, routing.capacity) if routing else (rows.count, None, 0)),
        float(scale),
        shared_bytes=tiling.shared_bytes(shape),
        stage=matrix.name,
    )
