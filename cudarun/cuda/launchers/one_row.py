"""The launchers for a step of one row, in which the matmuls also do the work of their neighbours.

Such a step mostly waits for one small kernel after another, so fewer kernels make it quicker.
"""

from dataclasses import replace

from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.driver.launch import Kernels
from cudarun.cuda.launchers.feed_forward import FeedForward
from cudarun.cuda.launchers.layout import WARP_LANES, MatrixShape, PackedMatrix, slices
from cudarun.cuda.launchers.matmul import Epilogue, matmul_constants
from cudarun.cuda.launchers.residual import Norm, Residual
from cudarun.cuda.launchers.routing import Routing
from cudarun.cuda.launchers.tilings import InputPath, SplitK, holds_whole_blocks, row_blocks
from cudarun.cuda.launchers.tuning import choose_one_row_tiling
from cudarun.model.formats import InputFormat

_BYPASSED = ("add_norm.cu", "route.cu", "gemv_dp4a.cu")
_MOST_UNITS = 96  # of a thread block. With more, the weights take far longer than a kernel's start.


def _tiling(kernels: Kernels, shape: MatrixShape, matrices: int = 1, mixes: bool = False) -> SplitK:
    tiling = choose_one_row_tiling(shape, matrices, mixes, kernels.device.architecture.multiprocessors)
    return replace(tiling, input_path=InputPath.ROUNDED)


def _suits(kernels: Kernels, shape: MatrixShape, matrices: int = 1, mixes: bool = False) -> bool:
    """A kernel that `kernel_dir` has replaced must have its effect on every step."""
    tiling = _tiling(kernels, shape, matrices, mixes)
    units = tiling.tiles * slices(shape.columns) * (matrices if mixes else 1)
    is_small = units <= _MOST_UNITS and (tiling.tiles <= tiling.warps or not mixes)
    return shape.format.has_dp4a and is_small and kernels.replaced.isdisjoint(_BYPASSED)


def can_project(kernels: Kernels, matrix: PackedMatrix) -> bool:
    return _suits(kernels, matrix.shape)


def can_mix(networks: FeedForward, top_k: int) -> bool:
    kernels = networks.kernels
    return _suits(kernels, networks.gate_up.shape, top_k) and _suits(
        kernels, networks.down.shape, top_k, True
    )


def project(residual: Residual, norm: Norm, matrix: PackedMatrix, output: Buffer) -> None:
    """A norm and a dense matmul."""
    _multiply_normed(residual, norm, matrix, output, Epilogue.STORE, norm.output.format)


def mix_experts(
    residual: Residual, norm: Norm, networks: FeedForward, routing: Routing, renormalize: bool, scale: float
) -> None:
    """From the router's scores to the end of the block: the norm, the routing, the experts, and their sum."""
    kernels, hidden, shape, top_k = residual.kernels, networks.hidden, networks.down.shape, routing.top_k
    is_rounded = holds_whole_blocks(_tiling(kernels, networks.gate_up.shape, top_k), hidden.rounded.format)
    rows, epilogue = (
        (hidden.rounded.buffer, Epilogue.SWIGLU) if is_rounded else (hidden.floats, Epilogue.SWIGLU_FLOATS)
    )
    _multiply_normed(
        residual, norm, networks.gate_up, rows, epilogue, hidden.rounded.format, routing, renormalize
    )

    tiling = _tiling(kernels, shape, top_k, mixes=True)
    tiling = replace(tiling, input_path=InputPath.IN_PLACE) if is_rounded else tiling
    constants = matmul_constants(shape, tiling, networks.epilogue, hidden.rounded.format)
    kernels.launch(
        "gemv_mixed",
        {**constants, "kTopK": top_k, "kRenormalize": renormalize},
        (row_blocks(tiling, shape), 1),
        tiling.warps * WARP_LANES,
        *(residual.buffer, networks.down.buffer, rows, routing.scores, routing.gates, float(scale)),
        shared_bytes=top_k * tiling.shared_bytes(shape, rounds=False),
        stage=networks.down.name,
    )


def _multiply_normed(
    residual: Residual,
    norm: Norm,
    matrix: PackedMatrix,
    output: Buffer,
    epilogue: Epilogue,
    outputs: InputFormat,
    routing: Routing | None = None,
    renormalize: bool = True,
) -> None:
    shape, top_k = matrix.shape, routing.top_k if routing else 1
    tiling = _tiling(residual.kernels, shape, top_k)
    constants = matmul_constants(shape, tiling, epilogue, outputs)
    residual.kernels.launch(
        "gemv_normed",
        {**constants, "kHidden": residual.hidden, "kTopK": top_k, "kRenormalize": renormalize},
        (row_blocks(tiling, shape), top_k),
        tiling.warps * WARP_LANES,
        *(output, matrix.buffer, residual.buffer, norm.weights),
        *((routing.scores, routing.choices, routing.gates) if routing else (None, None, None)),
        float(residual.epsilon),
        shared_bytes=tiling.shared_bytes(shape, rounds=epilogue is Epilogue.SWIGLU),
        stage=matrix.name,
    )
