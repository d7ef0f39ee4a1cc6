"""The launchers that choose each row's experts."""

from dataclasses import dataclass
from typing import NamedTuple

from cudarun.cuda.driver.device import Allocate, Buffer
from cudarun.cuda.driver.launch import Constants, Kernels, ceil_div
from cudarun.cuda.launchers.layout import WARP_LANES, WORD_BYTES, Rows, padded
from cudarun.cuda.launchers.residual import Norm, Residual

# Of the weights that route.cu brings to L2. With a stride that is no power of two, the matmul's thread blocks
# come to their patches at different moments.
_PATCH_BYTES, _PATCH_STRIDE = 4096, 33920
# How many patches pay on an H200, by the most tokens that an expert has on average. With more tokens, the
# matmul does not wait for memory.
_PATCHES = {3: 6000, 16: 3000}
_FEWEST_TOKENS = 2  # below this average, many experts are not used


@dataclass(frozen=True)
class Routing:
    """Which experts each row uses, and which rows use each expert. See route.cu."""

    experts: int
    top_k: int
    capacity: int
    scores: Buffer
    choices: Buffer
    gates: Buffer
    counts: Buffer
    members: Buffer
    has_shared: bool = False  # the last expert is every row's last choice; `experts` and `top_k` count it
    renormalize: bool = True  # otherwise the gates are the softmax over all experts
    biased: bool = False  # float32 [experts] follow the router's weights
    scales: Buffer | None = None  # float32 [padded(experts)], which multiply the gates

    @classmethod
    def allocate(
        cls, allocate: Allocate, experts: int, top_k: int, capacity: int, has_shared: bool = False
    ) -> "Routing":
        by_expert, by_rank = 4 * capacity * experts, 4 * capacity * top_k
        sizes = by_expert, by_rank, by_rank, 4 * experts, by_expert
        scores, choices, gates, counts, members = map(allocate, sizes)
        return cls(experts, top_k, capacity, scores, choices, gates, counts, members, has_shared)

    def constants(self) -> Constants:
        """What routing.cuh needs."""
        return {
            "kExperts": self.experts,
            "kTopK": self.top_k,
            "kSharedExpert": self.has_shared,
            "kRenormalize": self.renormalize,
            "kBiasedScores": self.biased,
            "kScaledGates": self.scales is not None,
        }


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


def score_rows(residual: Residual, router: Buffer, routing: Routing, rows: Rows) -> None:
    """`router` is float32 [experts, padded(hidden)], already multiplied by the norm's weights."""
    operands = routing.scores, routing.counts, router, residual.buffer
    score_experts(
        residual.kernels,
        *operands,
        rows,
        routing.experts,
        residual.hidden,
        residual.epsilon if routing.biased else None,
    )


def _count_patches(weights: Buffer | None, routing: Routing, rows: Rows) -> int:
    """How many patches of the weights to bring to L2."""
    average = rows.capacity * routing.top_k / routing.experts
    if weights is None or average < _FEWEST_TOKENS:
        return 0
    patches = next((patches for most, patches in _PATCHES.items() if average <= most), 0)
    return min(weights.nbytes // _PATCH_STRIDE, patches)


def norm_and_route(
    residual: Residual,
    norm: Norm,
    router: Buffer,
    routing: Routing,
    rows: Rows,
    expert_weights: Buffer | None = None,
) -> None:
    """`expert_weights` are what the next kernel reads, some of which this one may bring to L2."""
    score_rows(residual, router, routing, rows)
    residual.kernels.launch(
        "route",
        {
            **residual.constants(norm),
            **routing.constants(),
            "kPatchBytes": _PATCH_BYTES,
            "kPatchStride": _PATCH_STRIDE,
        },
        (rows.capacity, 1),
        residual.threads,
        *(norm.output.buffer, routing.choices, routing.gates, routing.counts, routing.members),
        *(residual.buffer, norm.weights, routing.scores, rows.count, routing.capacity),
        *(float(residual.epsilon), routing.scales),
        *(expert_weights, _count_patches(expert_weights, routing, rows)),
    )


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
