"""The launchers that choose each row's experts."""

from dataclasses import dataclass

from cudarun.cuda.driver.device import Allocate, Buffer
from cudarun.cuda.driver.launch import Constants
from cudarun.cuda.launchers.layout import Rows
from cudarun.cuda.launchers.residual import Norm, Residual
from cudarun.cuda.launchers.router import score_experts, score_experts_tf32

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
    tf32: bool = False  # whether the router multiplies on the tensor cores, which takes no biases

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


def score_rows(residual: Residual, router: Buffer, routing: Routing, rows: Rows) -> None:
    """`router` is float32 [experts, padded(hidden)], already multiplied by the norm's weights."""
    buffers = routing.scores, routing.counts, router, residual.buffer
    sizes = rows, routing.experts, residual.hidden
    replaced = residual.kernels.replaced
    if routing.tf32 and ("router.cu" not in replaced or "router_tf32.cu" in replaced):  # so that edits count
        score_experts_tf32(residual.kernels, *buffers, *sizes)
    else:
        score_experts(residual.kernels, *buffers, *sizes, residual.epsilon if routing.biased else None)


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
