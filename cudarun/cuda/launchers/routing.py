"""The launchers that choose each row's experts."""

from dataclasses import dataclass
from typing import NamedTuple

from cudarun.cuda.driver.device import Allocate, Buffer
from cudarun.cuda.driver.launch import Constants, Kernels, ceil_div
from cudarun.cuda.launchers.layout import WARP_LANES, Rows, padded
from cudarun.cuda.launchers.residual import Norm, Residual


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

    def constants(self, renormalize: bool) -> Constants:
        """What routing.cuh needs."""
        return {
            "kExperts": self.experts,
            "kTopK": self.top_k,
            "kSharedExpert": self.has_shared,
            "kRenormalize": renormalize,
            "kBiasedScores": self.biased,
            "kScaledGates": self.scales is not None,
        }


class _RouterTiling(NamedTuple):
    warps: int
    warp_experts: int
    warp_rows: int
    row_warps: int
    depth: int  # how many steps of 128 columns a warp has in flight


# By the most rows that each is for. The last one takes any number.
_ROUTER_TILINGS = {
    8: _RouterTiling(warps=2, warp_experts=1, warp_rows=1, row_warps=1, depth=16),
    32: _RouterTiling(warps=4, warp_experts=4, warp_rows=2, row_warps=2, depth=8),
    64: _RouterTiling(warps=16, warp_experts=2, warp_rows=2, row_warps=4, depth=4),
    128: _RouterTiling(warps=4, warp_experts=4, warp_rows=4, row_warps=2, depth=16),
    512: _RouterTiling(warps=8, warp_experts=4, warp_rows=8, row_warps=2, depth=4),
    float("inf"): _RouterTiling(warps=4, warp_experts=8, warp_rows=8, row_warps=4, depth=1),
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


def norm_and_route(
    residual: Residual, norm: Norm, router: Buffer, routing: Routing, rows: Rows, renormalize: bool
) -> None:
    score_rows(residual, router, routing, rows)
    residual.kernels.launch(
        "route",
        {**residual.constants(norm), **routing.constants(renormalize)},
        (rows.capacity, 1),
        residual.threads,
        *(norm.output.buffer, routing.choices, routing.gates, routing.counts, routing.members),
        *(
            residual.buffer,
            norm.weights,
            routing.scores,
            rows.count,
            routing.capacity,
            float(residual.epsilon),
            routing.scales,
        ),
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
    warps, warp_experts, warp_rows, row_warps, depth = next(
        t for most, t in _ROUTER_TILINGS.items() if rows.capacity <= most
    )
    tiling = {
        "kWarps": warps,
        "kWarpExperts": warp_experts,
        "kWarpRows": warp_rows,
        "kRowWarps": row_warps,
        "kDepth": depth,
    }
    kernels.launch(
        "router",
        {
            "kWidth": padded(hidden),
            "kHidden": hidden,
            "kExperts": experts,
            "kBiasedScores": epsilon is not None,
            **tiling,
        },
        (
            ceil_div(experts, warps // row_warps * warp_experts),
            ceil_div(rows.capacity, row_warps * warp_rows),
        ),
        warps * WARP_LANES,
        *(scores, counts, router, residual, rows.count, float(epsilon or 0)),
        stage="route",
    )
