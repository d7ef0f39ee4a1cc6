"""The launchers of the router's product."""

from typing import NamedTuple

from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.driver.launch import Kernels, ceil_div
from cudarun.cuda.launchers.layout import LINE_BYTES, WARP_LANES, WORD_BYTES, Rows, padded

_STRETCH_COLUMNS = 128


class _RouterTiling(NamedTuple):
    warps: int
    warp_experts: int
    warp_rows: int
    row_warps: int
    depth: int = 1  # how many steps of 128 columns a warp has in flight
    stages: int = 0  # or else, how many steps shared memory holds

    @property
    def block_experts(self) -> int:
        return self.warps // self.row_warps * self.warp_experts

    @property
    def block_rows(self) -> int:
        return self.row_warps * self.warp_rows


# By the most rows that each is for. The last one takes any number.
_ROUTER_TILINGS = {
    4: _RouterTiling(warps=2, warp_experts=1, warp_rows=1, row_warps=1, depth=16),
    8: _RouterTiling(warps=4, warp_experts=2, warp_rows=1, row_warps=4, depth=16),
    32: _RouterTiling(warps=4, warp_experts=4, warp_rows=2, row_warps=2, depth=8),
    64: _RouterTiling(warps=16, warp_experts=2, warp_rows=2, row_warps=4, depth=4),
    128: _RouterTiling(warps=4, warp_experts=4, warp_rows=4, row_warps=2, depth=16),
    512: _RouterTiling(warps=8, warp_experts=4, warp_rows=8, row_warps=2, stages=8),
    float("inf"): _RouterTiling(warps=4, warp_experts=16, warp_rows=8, row_warps=4, stages=3),
}


class _Tf32Tiling(NamedTuple):
    """See router_tf32.cu."""

    block_rows: int
    block_experts: int
    warps: int = 16  # at most, if they share out the stretches
    row_warps: int = 1
    stages: int = 0

    @property
    def warp_stretches(self) -> int:
        """That a warp multiplies at once."""
        return 8 if self.block_rows == self.block_experts == 1 else 1

    @property
    def warp_tiles(self) -> tuple[int, int]:
        """By rows and by experts."""
        expert_warps = self.warps // self.row_warps if self.stages else 1
        return ceil_div(self.block_rows, 16 * self.row_warps), ceil_div(self.block_experts, 8 * expert_warps)


_TF32_TILINGS = {
    1: _Tf32Tiling(block_rows=1, block_experts=1),
    8: _Tf32Tiling(block_rows=8, block_experts=4),
    32: _Tf32Tiling(block_rows=8, block_experts=8),
    128: _Tf32Tiling(block_rows=16, block_experts=8),
    1024: _Tf32Tiling(block_rows=16, block_experts=16, warps=8),
    4096: _Tf32Tiling(block_rows=32, block_experts=64, warps=4, stages=8),
    8192: _Tf32Tiling(block_rows=64, block_experts=128, warps=8, row_warps=2, stages=4),
    float("inf"): _Tf32Tiling(block_rows=128, block_experts=128, warps=8, row_warps=4, stages=3),
}


def score_experts(
    kernels: Kernels,
    scores: Buffer,
    counts: Buffer,
    router: Buffer,
    residual: Buffer,
    rows: Rows,
    experts: int,
    hidden: int,
    epsilon: float | None = None,
) -> None:
    """A float32 matmul. With `epsilon`, it normalises the rows and adds biases. See router.cu."""
    tiling = next(tiling for most, tiling in _ROUTER_TILINGS.items() if rows.capacity <= most)
    stage_bytes = (tiling.block_experts + tiling.block_rows) * WARP_LANES * WORD_BYTES
    stages = min(tiling.stages, kernels.device.architecture.shared_limit // stage_bytes)
    kernels.launch(
        "router",
        {
            "kWidth": padded(hidden),
            "kHidden": hidden,
            "kExperts": experts,
            "kBiasedScores": epsilon is not None,
            "kWarps": tiling.warps,
            "kWarpExperts": tiling.warp_experts,
            "kWarpRows": tiling.warp_rows,
            "kRowWarps": tiling.row_warps,
            "kDepth": tiling.depth,
            "kStages": stages,
        },
        (ceil_div(experts, tiling.block_experts), ceil_div(rows.capacity, tiling.block_rows)),
        tiling.warps * WARP_LANES,
        *(scores, counts, router, residual, rows.count, float(epsilon or 0)),
        shared_bytes=stages * stage_bytes,
        stage="route",
    )


def score_experts_tf32(
    kernels: Kernels,
    scores: Buffer,
    counts: Buffer,
    router: Buffer,
    residual: Buffer,
    rows: Rows,
    experts: int,
    hidden: int,
) -> None:
    """The same on the tensor cores, without biases. See router_tf32.cu."""
    tiling = next(tiling for most, tiling in _TF32_TILINGS.items() if rows.capacity <= most)
    stage_bytes = (tiling.block_experts + tiling.block_rows) * LINE_BYTES
    stages = min(tiling.stages, kernels.device.architecture.shared_limit // stage_bytes)
    stretches = padded(hidden) // _STRETCH_COLUMNS
    warps = tiling.warps if stages else min(tiling.warps, ceil_div(stretches, tiling.warp_stretches))
    row_tiles, expert_tiles = tiling.warp_tiles
    product_bytes = 4 * stretches * tiling.block_rows * tiling.block_experts
    shared_bytes = stages * stage_bytes if stages else product_bytes
    kernels.launch(
        "router_tf32",
        {
            "kWidth": padded(hidden),
            "kExperts": experts,
            "kBlockRows": tiling.block_rows,
            "kBlockExperts": tiling.block_experts,
            "kWarps": warps,
            "kRowWarps": tiling.row_warps,
            "kRowTiles": row_tiles,
            "kExpertTiles": expert_tiles,
            "kStages": stages,
            "kSharedBytes": shared_bytes,
        },
        (ceil_div(experts, tiling.block_experts), ceil_div(rows.capacity, tiling.block_rows)),
        warps * WARP_LANES,
        *(scores, counts, router, residual, rows.count),
        shared_bytes=shared_bytes,
        stage="route",
    )
