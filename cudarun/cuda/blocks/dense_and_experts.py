"""A dense network beside a mixture of experts, on a GPU."""

import numpy as np

from cudarun.cuda.blocks.base import Builder, Cost, Workload
from cudarun.cuda.blocks.dense import DenseNetwork
from cudarun.cuda.blocks.experts import RoutedExperts
from cudarun.cuda.blocks.post_norms import PostNorms
from cudarun.cuda.launchers.layout import padded
from cudarun.cuda.launchers.residual import Mixture, Norm
from cudarun.cuda.tables import Tables
from cudarun.cuda.weights import ReadFloats
from cudarun.model.blocks.dense_and_experts import DenseAndExpertsSpec
from cudarun.protocol import Floats


class DenseAndExperts:
    def __init__(self, spec: DenseAndExpertsSpec, builder: Builder) -> None:
        hidden = builder.config.hidden_size

        def router(read: ReadFloats) -> Floats:
            return read("router") * read("router_norm") * np.float32(hidden**-0.5)

        scales = builder.floats(padded(spec.experts), lambda read: read("expert_scales"))
        self._dense = DenseNetwork(builder, spec.activation, post_norm=True, prefix="dense_")
        self._experts = RoutedExperts(spec, builder, "experts_norm", router, scales=scales)
        self.routing = self._experts.routing
        self._post_norms = PostNorms(builder, ["dense_post_norm", "experts_post_norm"])
        one_row = builder.shared("one row's experts", lambda: builder.allocate(4 * padded(hidden)))
        self._one_row = Mixture(one_row, gates=None, top_k=1, scale=1.0)

    def __call__(self, tables: Tables, next_norm: Norm) -> None:
        rows = tables.rows
        self._post_norms.end_mixer(self._dense.norm, rows)
        self._dense(rows)
        mixture = self._experts(rows, one_row_into=self._one_row.outputs)
        self._post_norms.end_mlp(next_norm, rows, beside=mixture or self._one_row)

    def costs(self, workload: Workload) -> list[Cost]:
        return [*self._dense.costs(workload), *self._experts.costs(workload)]
