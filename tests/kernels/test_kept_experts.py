"""keep_experts.cu."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np

from cudarun.cuda.launchers.kept_experts import KeptExperts
from cudarun.cuda.launchers.routing import Routing
from cudarun.protocol import NO_EXPERT
from tests.kernels.buffers import count_rows, poisoned, put


def test_a_long_step_keeps_every_rows_choices_in_layers_of_unequal_top_k(kernels):
    count, capacity, experts, top_ks = 140, 143, 37, [3, 0, 2]
    rng, allocate = np.random.default_rng(0), partial(poisoned, kernels)
    config = SimpleNamespace(experts_per_token=top_ks, routing_shape=(3, 3))
    kept = KeptExperts(kernels, allocate, config, capacity)
    expected = np.full((capacity, *config.routing_shape), NO_EXPERT)
    for layer in np.flatnonzero(top_ks).tolist():
        top_k = top_ks[layer]
        choices = rng.integers(0, experts, (capacity, top_k), np.int32)
        routing = replace(Routing.allocate(allocate, experts, top_k, capacity), choices=put(kernels, choices))
        kept.keep(layer, routing, count_rows(kernels, count, capacity))
        expected[:count, layer, :top_k] = choices[:count]
    np.testing.assert_array_equal(kept.download(capacity)(), expected)
