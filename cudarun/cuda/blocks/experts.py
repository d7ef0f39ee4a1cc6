"""A mixture of experts on a GPU."""

from cudarun.cuda.blocks.base import Builder, Cost, Workload, matmul_cost
from cudarun.cuda.launchers import one_row
from cudarun.cuda.launchers.feed_forward import FeedForward
from cudarun.cuda.launchers.layout import padded
from cudarun.cuda.launchers.matmul import Epilogue
from cudarun.cuda.launchers.residual import Mixture, Norm
from cudarun.cuda.launchers.routing import Routing, norm_and_route, score_rows
from cudarun.cuda.tables import Tables
from cudarun.cuda.weights import pad_columns
from cudarun.model.blocks.experts import ExpertsSpec


class Experts:
    def __init__(self, spec: ExpertsSpec, builder: Builder) -> None:
        hidden = builder.config.hidden_size
        self._spec, self._residual = spec, builder.residual
        gate_up = builder.matrix("experts gate_up", "gate", alternating_with="up")
        down = builder.matrix("experts down", "down")
        self._norm = builder.norm("mlp_norm", gate_up)
        # The router reads the residual stream itself, so it takes in the norm's weights.
        self._router = builder.floats(
            spec.experts * padded(hidden), lambda read: pad_columns(read("router") * read("mlp_norm"))
        )
        self.routing = builder.shared(
            spec, lambda: Routing.allocate(builder.allocate, spec.experts, spec.top_k, builder.max_rows)
        )
        bf16 = down.shape.format.bf16_expert_outputs
        epilogue = Epilogue.STORE_BF16 if bf16 else Epilogue.STORE
        self._networks = FeedForward(
            builder.kernels, gate_up, down, builder.hidden(down, spec.top_k), epilogue, routing=self.routing
        )
        outputs = builder.rows("expert outputs", hidden, spec.top_k, value_bytes=2 if bf16 else 4)
        self._mixture = Mixture(outputs, self.routing.gates, spec.top_k, builder.config.residual_scale, bf16)
        self._mixes_one_row = one_row.can_mix(self._networks, spec.top_k)

    def __call__(self, tables: Tables, next_norm: Norm) -> None:
        rows = tables.rows
        residual, renormalize = self._residual, self._spec.renormalize
        if rows.capacity == 1 and self._mixes_one_row:
            score_rows(residual, self._router, self.routing, rows)
            one_row.mix_experts(
                residual, self._norm, self._networks, self.routing, renormalize, self._mixture.scale
            )
            residual.normalize(next_norm, rows)
        else:
            norm_and_route(residual, self._norm, self._router, self.routing, rows, renormalize)
            self._networks(self._mixture.outputs, self._norm.output, rows)
            residual.normalize(next_norm, rows, adding=self._mixture)

    def costs(self, workload: Workload) -> list[Cost]:
        matmuls = [
            matmul_cost(matrix, workload, self._spec.top_k)
            for matrix in (self._networks.gate_up, self._networks.down)
        ]
        return [Cost("route", self._router.nbytes, 0), *matmuls]
