"""A mixture of experts on a GPU.

A shared expert whose width and formats are the others' joins their matrices as one more expert, which
every row has as its last choice. It then costs no launch. Any other is a dense network beside them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from cudarun.cuda.blocks.base import Builder, Cost, Workload, matmul_cost
from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.launchers import one_row
from cudarun.cuda.launchers.feed_forward import FeedForward
from cudarun.cuda.launchers.layout import Rows, padded
from cudarun.cuda.launchers.matmul import Epilogue
from cudarun.cuda.launchers.residual import Mixture, Norm
from cudarun.cuda.launchers.routing import Routing, norm_and_route, score_rows
from cudarun.cuda.tables import Tables
from cudarun.cuda.weights import ReadFloats, pad_columns, shared_name
from cudarun.model.blocks.experts import ExpertsSpec
from cudarun.model.limits import MAX_EXPERTS_PER_TOKEN
from cudarun.protocol import Floats


class RoutedExperts:
    """The router, the norm of the experts' rows, and their matmuls.

    `router` reads the residual stream itself, so it includes the weights of the norm before it.
    """

    def __init__(
        self,
        spec: ExpertsSpec,
        builder: Builder,
        norm: str,
        router: Callable[[ReadFloats], Floats],
        *,
        with_shared: bool = False,
        scales: Buffer | None = None,
    ) -> None:
        self._residual = builder.residual
        experts, top_k = spec.experts + with_shared, spec.top_k + with_shared
        gate_up = builder.matrix("experts gate_up", "gate", alternating_with="up", with_shared=with_shared)
        down = builder.matrix("experts down", "down", with_shared=with_shared)
        self._norm = builder.norm(norm, gate_up)
        self._router = _router(builder, experts, router, spec.biases)
        routing = _routing(builder, experts, top_k, with_shared)
        self.routing = replace(
            routing,
            renormalize=spec.renormalize,
            biased=spec.biases,
            scales=scales,
            tf32=gate_up.shape.format.tf32_router and not spec.biases,
        )
        bf16 = down.shape.format.bf16_expert_outputs
        self._networks = FeedForward(
            builder.kernels,
            gate_up,
            down,
            builder.hidden(gate_up, down, top_k),
            Epilogue.STORE_BF16 if bf16 else Epilogue.STORE,
            routing=self.routing,
            activation=spec.activation,
        )
        outputs = builder.rows(
            "expert outputs", builder.config.hidden_size, top_k, value_bytes=2 if bf16 else 4
        )
        self._mixture = Mixture(outputs, self.routing.gates, top_k, builder.config.residual_scale, bf16)
        self._mixes_one_row = one_row.can_mix(self._networks, top_k)

    def __call__(self, rows: Rows, one_row_into: Buffer | None = None) -> Mixture | None:
        """Returns the experts' outputs, unless the kernels of a single row have summed them already.

        Their sum has then joined the residual stream, or is in `one_row_into`.
        """
        residual, routing = self._residual, self.routing
        if rows.capacity == 1 and self._mixes_one_row:
            score_rows(residual, self._router, routing, rows)
            one_row.mix_experts(
                residual, self._norm, self._networks, routing, self._mixture.scale, one_row_into
            )
            return None
        norm_and_route(residual, self._norm, self._router, routing, rows, self._networks.gate_up.buffer)
        self._networks(self._mixture.outputs, self._norm.output, rows)
        return self._mixture

    def costs(self, workload: Workload) -> list[Cost]:
        workload = replace(workload, experts=workload.experts + self.routing.has_shared)
        matmuls = [
            matmul_cost(matrix, workload, self.routing.top_k)
            for matrix in (self._networks.gate_up, self._networks.down)
        ]
        return [Cost("route", self._router.nbytes, 0), *matmuls]


class Experts:
    def __init__(self, spec: ExpertsSpec, builder: Builder) -> None:
        self._residual = builder.residual
        joined = _shared_expert_can_join(spec, builder)
        router = partial(_after_mlp_norm, ["router", "shared_router"] if joined else ["router"])
        self._experts = RoutedExperts(spec, builder, "mlp_norm", router, with_shared=joined)
        self.routing = self._experts.routing
        self._separate = _SeparateExpert(builder) if spec.shared_width and not joined else None

    def __call__(self, tables: Tables, next_norm: Norm) -> None:
        rows = tables.rows
        pending = [self._separate(rows)] if self._separate else []
        if routed := self._experts(rows):
            pending.insert(0, routed)  # a single row, too, adds these first
        for mixture in pending:
            self._residual.normalize(next_norm, rows, adding=mixture)
        if not pending:
            self._residual.normalize(next_norm, rows)

    def costs(self, workload: Workload) -> list[Cost]:
        return [*self._experts.costs(workload), *(self._separate.costs(workload) if self._separate else [])]


class _SeparateExpert:
    """A shared expert on its own. It gets its gate by being routed as a layer's only expert."""

    def __init__(self, builder: Builder) -> None:
        gate_up = builder.matrix("shared gate_up", "shared_gate", alternating_with="shared_up")
        down = builder.matrix("shared down", "shared_down")
        self._residual = builder.residual
        self._norm = builder.norm("mlp_norm", gate_up)
        self._router = _router(builder, 1, partial(_after_mlp_norm, ["shared_router"]))
        self._routing = replace(_routing(builder, experts=1, top_k=1, has_shared=True), renormalize=False)
        self._network = FeedForward(
            builder.kernels, gate_up, down, builder.hidden(gate_up, down), Epilogue.STORE
        )
        outputs = builder.rows("shared outputs", builder.config.hidden_size)
        self._mixture = Mixture(outputs, self._routing.gates, 1, builder.config.residual_scale)

    def __call__(self, rows: Rows) -> Mixture:
        """Leaves the residual stream as it is, for the other experts to read."""
        norm_and_route(self._residual, self._norm, self._router, self._routing, rows)
        self._network(self._mixture.outputs, self._norm.output, rows)
        return self._mixture

    def costs(self, workload: Workload) -> list[Cost]:
        matmuls = [matmul_cost(matrix, workload) for matrix in (self._network.gate_up, self._network.down)]
        return [Cost("route", self._router.nbytes, 0), *matmuls]


def _shared_expert_can_join(spec: ExpertsSpec, builder: Builder) -> bool:
    if spec.shared_width != spec.width or spec.top_k == MAX_EXPERTS_PER_TOKEN:
        return False
    format_of, layer = builder.options.format_of, builder.layer
    return all(
        format_of(name, layer) == format_of(shared_name(name), layer) for name in ("gate", "up", "down")
    )


def _after_mlp_norm(names: list[str], read: ReadFloats) -> Floats:
    return np.vstack([read(name) for name in names]) * read("mlp_norm")


def _router(
    builder: Builder, experts: int, weights: Callable[[ReadFloats], Floats], biased: bool = False
) -> Buffer:
    def values(read: ReadFloats) -> Floats:
        return np.concatenate(
            [pad_columns(weights(read)).ravel(), *([read("router_bias")] if biased else [])]
        )

    return builder.floats(experts * (padded(builder.config.hidden_size) + biased), values)


def _routing(builder: Builder, experts: int, top_k: int, has_shared: bool) -> Routing:
    return builder.shared(
        ("routing", experts, top_k, has_shared),
        lambda: Routing.allocate(builder.allocate, experts, top_k, builder.max_rows, has_shared),
    )
