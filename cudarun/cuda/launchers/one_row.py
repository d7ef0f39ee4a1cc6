"""The launcher of a single row's experts, whose two matmuls also do the work of their neighbours.

Such a step mostly waits for one small kernel after another, so fewer kernels make it quicker.
"""

from dataclasses import replace

from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.driver.launch import Kernels
from cudarun.cuda.launchers.feed_forward import FeedForward
from cudarun.cuda.launchers.layout import WARP_LANES, MatrixShape, slices
from cudarun.cuda.launchers.matmul import Epilogue, matmul_constants
from cudarun.cuda.launchers.residual import Norm, Residual
from cudarun.cuda.launchers.routing import Routing
from cudarun.cuda.launchers.tilings import InputPath, SplitK, holds_whole_blocks, row_blocks
from cudarun.cuda.launchers.tuning import choose_one_row_tiling

# These kernels' work is done here. If `kernel_dir` replaces one, all three run, so that the edit counts.
_BYPASSED = ("add_norm.cu", "route.cu", "gemv_dp4a.cu")
_MOST_UNITS = 96  # of a thread block. With more, the weights take far longer than a kernel's start.


def _tiling(kernels: Kernels, shape: MatrixShape, top_k: int, mixes: bool = False) -> SplitK:
    tiling = choose_one_row_tiling(shape, top_k, mixes, kernels.device.architecture.multiprocessors)
    return replace(tiling, input_path=InputPath.ROUNDED)


def _suits(kernels: Kernels, shape: MatrixShape, top_k: int, mixes: bool = False) -> bool:
    tiling = _tiling(kernels, shape, top_k, mixes)
    units = tiling.tiles * slices(shape.columns) * (top_k if mixes else 1)
    is_small = units <= _MOST_UNITS and (tiling.tiles <= tiling.warps or not mixes)
    return shape.format.has_dp4a and is_small


def can_mix(networks: FeedForward, top_k: int) -> bool:
    """Whether `mix_experts` may take a step of one row."""
    kernels, gate_up, down = networks.kernels, networks.gate_up.shape, networks.down.shape
    suits = _suits(kernels, gate_up, top_k) and _suits(kernels, down, top_k, mixes=True)
    return suits and kernels.replaced.isdisjoint(_BYPASSED)


def mix_experts(
    residual: Residual,
    norm: Norm,
    networks: FeedForward,
    routing: Routing,
    scale: float,
    into: Buffer | None = None,
) -> None:
    """From the router's scores to the end of the block: the norm, the routing, the experts, and their sum.

    That is added to the residual stream, or else stored `into` a row of floats.
    """
    kernels, hidden, top_k = residual.kernels, networks.hidden, routing.top_k
    routes = routing.constants()
    shape, tiling = networks.gate_up.shape, _tiling(kernels, networks.gate_up.shape, top_k)
    is_rounded = holds_whole_blocks(tiling, hidden.rounded.format)
    rows = hidden.rounded.buffer if is_rounded else hidden.floats
    epilogue = Epilogue.SWIGLU if is_rounded else Epilogue.SWIGLU_FLOATS
    constants = matmul_constants(shape, tiling, epilogue, hidden.rounded.format, networks.activation)
    kernels.launch(
        "gemv_normed",
        {**constants, **routes, "kHidden": residual.hidden},
        (row_blocks(tiling, shape), top_k),
        tiling.warps * WARP_LANES,
        *(rows, networks.gate_up.buffer, residual.buffer, norm.weights),
        *(routing.scores, routing.choices, routing.gates, float(residual.epsilon), routing.scales),
        shared_bytes=tiling.shared_bytes(shape, rounds=is_rounded),
        stage=networks.gate_up.name,
    )

    shape, tiling = networks.down.shape, _tiling(kernels, networks.down.shape, top_k, mixes=True)
    tiling = replace(tiling, input_path=InputPath.IN_PLACE) if is_rounded else tiling
    constants = matmul_constants(shape, tiling, networks.epilogue, hidden.rounded.format, networks.activation)
    kernels.launch(
        "gemv_mixed",
        {**constants, **routes, "kStoresMixture": into is not None},
        (row_blocks(tiling, shape), 1),
        tiling.warps * WARP_LANES,
        *(into or residual.buffer, networks.down.buffer, rows, routing.scores, routing.gates, float(scale)),
        shared_bytes=top_k * tiling.shared_bytes(shape, rounds=False),
        stage=networks.down.name,
    )
