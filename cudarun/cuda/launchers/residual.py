"""The launchers of the kernels that work on the residual stream: embedding, norms and routing."""

from dataclasses import dataclass

from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.driver.launch import Constants, Kernels, ceil_div
from cudarun.cuda.launchers.matmul import Routing, Rows
from cudarun.cuda.launchers.packing import PackedMatrix
from cudarun.cuda.layout import Format, padded, slices

MAX_HIDDEN = 8192  # one block holds a row


@dataclass(frozen=True)
class Stream:
    """The residual stream, and its normalised copy that matmuls read."""

    kernels: Kernels
    format: Format
    hidden: int
    epsilon: float
    residual: Buffer  # float32 [rows, padded(hidden)]
    normalized: Buffer  # matmul input rows

    @property
    def _constants(self) -> Constants:
        return {**self.format.constants, "kHidden": self.hidden, "kSlices": slices(self.hidden)}

    @property
    def _threads(self) -> int:
        return 32 * slices(self.hidden)

    def embed(
        self, table: PackedMatrix, tokens: Buffer, slots: Buffer, last: Buffer, rows: Rows, scale: float
    ) -> None:
        # Without overlap: later kernels read the step's tables before they wait.
        self.kernels.launch(
            "embed",
            self._constants,
            (rows.capacity, 1),
            self._threads,
            *(self.residual, table.buffer, tokens, slots, last, rows.count, float(scale)),
            overlap=False,
        )

    def norm(self, weights: Buffer, rows: Rows, source_rows: Buffer | None = None) -> None:
        self._add_norm(weights, rows, 0, None, None, source_rows, 0.0)

    def combine_and_norm(
        self, outputs: Buffer, routing: Routing, scale: float, weights: Buffer, rows: Rows
    ) -> None:
        self._add_norm(weights, rows, routing.top_k, outputs, routing.gates, None, float(scale))

    def _add_norm(
        self,
        weights: Buffer,
        rows: Rows,
        top_k: int,
        outputs: Buffer | None,
        gates: Buffer | None,
        source_rows: Buffer | None,
        scale: float,
    ) -> None:
        self.kernels.launch(
            "add_norm",
            {**self._constants, "kTopK": top_k},
            (rows.capacity, 1),
            self._threads,
            *(self.normalized, self.residual, weights, outputs, gates, source_rows, rows.count),
            *(scale, float(self.epsilon)),
        )

    def norm_and_route(
        self, routing: Routing, router: Buffer, weights: Buffer, rows: Rows, renormalize: bool
    ) -> None:
        """`router` is float32 [experts, padded(hidden)], already multiplied by the norm's `weights`."""
        score_experts(
            self.kernels,
            routing.scores,
            routing.counts,
            router,
            self.residual,
            rows,
            routing.experts,
            self.hidden,
        )
        constants = {"kExperts": routing.experts, "kTopK": routing.top_k, "kRenormalize": renormalize}
        self.kernels.launch(
            "route",
            {**self._constants, **constants},
            (rows.capacity, 1),
            self._threads,
            *(self.normalized, routing.choices, routing.gates, routing.counts, routing.members),
            *(self.residual, weights, routing.scores, rows.count, routing.capacity, float(self.epsilon)),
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
) -> None:
    """A float32 matmul. See kernels/router.cu."""
    warps, warp_experts, warp_rows = _router_shape(rows.capacity)
    block = {"kWarps": warps, "kWarpExperts": warp_experts, "kWarpRows": warp_rows}
    kernels.launch(
        "router",
        {"kWidth": padded(hidden), "kExperts": experts, **block},
        (ceil_div(experts, warps * warp_experts), ceil_div(rows.capacity, warp_rows)),
        warps * 32,
        *(scores, counts, router, residual, rows.count),
        stage="route",
    )


def _router_shape(rows: int) -> tuple[int, int, int]:
    """Warps per block, and the experts and rows of each."""
    shapes = {8: (2, 1, 1), 64: (4, 2, 2), 512: (4, 2, 8)}
    return next((shape for most, shape in shapes.items() if rows <= most), (2, 8, 8))
