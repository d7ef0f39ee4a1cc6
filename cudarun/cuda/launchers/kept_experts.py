"""Keeps every layer's choices of experts through a step, for the host to read after it."""

from collections.abc import Callable

import numpy as np

from cudarun.cuda.driver.device import Allocate
from cudarun.cuda.driver.launch import Kernels, ceil_div
from cudarun.cuda.launchers.layout import Rows
from cudarun.cuda.launchers.routing import Routing
from cudarun.model.config import ModelConfig
from cudarun.protocol import NO_EXPERT, Experts

_THREADS = 256


class KeptExperts:
    def __init__(self, kernels: Kernels, allocate: Allocate, config: ModelConfig, max_rows: int) -> None:
        self._kernels, self._top_ks = kernels, np.array(config.experts_per_token)
        self._shape = layers, ranks = config.routing_shape
        self._row_bytes = layers * ranks * np.dtype(np.int16).itemsize
        self._buffer = allocate(max_rows * self._row_bytes)

    def keep(self, layer: int, routing: Routing, rows: Rows) -> None:
        top_k, (layers, ranks) = routing.top_k - routing.has_shared, self._shape
        self._kernels.launch(
            "keep_experts",
            {
                "kChoices": routing.top_k,
                "kTopK": top_k,
                "kLayers": layers,
                "kRanks": ranks,
                "kThreads": _THREADS,
            },
            (ceil_div(rows.capacity * top_k, _THREADS), 1),
            _THREADS,
            *(self._buffer, routing.choices, rows.count, layer),
            stage="route",
        )

    def download(self, rows: int) -> Callable[[], Experts]:
        """Queues the copy, and returns a function that waits for it."""
        data = self._kernels.device.download(self._buffer.region(0, rows * self._row_bytes))

        def collect() -> Experts:
            experts = data().view(np.int16).reshape(rows, *self._shape)
            experts[:, np.arange(self._shape[1]) >= self._top_ks[:, None]] = NO_EXPERT
            return experts

        return collect
