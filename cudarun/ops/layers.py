"""RMSNorm, softmax, routing and a layer of experts."""

from dataclasses import replace

import numpy as np

from cudarun.checks import check_flag, check_integer, check_number
from cudarun.cuda.launchers.feed_forward import FeedForward, Hidden
from cudarun.cuda.launchers.layout import WARP_LANES, Inputs, padded
from cudarun.cuda.launchers.matmul import Epilogue
from cudarun.cuda.launchers.residual import Mixture, Norm, Residual
from cudarun.cuda.launchers.routing import Routing, norm_and_route
from cudarun.keywords import checking_keywords
from cudarun.model.formats import WeightFormat
from cudarun.model.limits import MAX_EXPERTS_PER_TOKEN
from cudarun.ops.arguments import Array, check_format
from cudarun.ops.call import Call, calling
from cudarun.ops.matrices import pack

_SOFTMAX_WARPS = 8


class _NormedRows:
    """The rows of x as a residual stream on the device, with a norm."""

    def __init__(
        self, call: Call, x: Array, norm: Array | None, epsilon: float, format: WeightFormat
    ) -> None:
        x = call.floats("x", x, "...", "hidden")
        tokens, hidden = x.shape
        norm = np.ones(hidden, np.float32) if norm is None else call.floats("norm", norm, "hidden")
        self.residual = Residual(
            call.kernels, hidden, check_number("epsilon", epsilon, 0, 1), call.put_rows(x)
        )
        self.norm = Norm(
            call.put_rows(norm[None]), Inputs.allocate(call.allocate, format.inputs, tokens, hidden)
        )
        self.count = call.rows(tokens)
        self._call, self._norm_array = call, norm

    def route(self, router: Array, top_k: int, renormalize: bool) -> Routing:
        call = self._call
        router = call.floats("router", router, "experts", "hidden")
        experts, renormalize = len(router), check_flag("renormalize", renormalize)
        top_k = check_integer("top_k", top_k, 1, min(experts, MAX_EXPERTS_PER_TOKEN))
        routing = Routing.allocate(call.allocate, experts, top_k, self.count.capacity)
        routing = replace(routing, renormalize=renormalize)
        scaled = call.put_rows(call.xp.asarray(router) * call.xp.asarray(self._norm_array))
        norm_and_route(self.residual, self.norm, scaled, routing, self.count)
        return routing


@checking_keywords()
def rms_norm(x: Array, norm: Array | None = None, *, epsilon: float = 1e-6, format: str = "q8_0") -> Array:
    """x / sqrt(mean(x * x) + epsilon) * norm over the last axis, rounded as `round_activations` does."""
    with calling(x, norm) as call:
        rows = _NormedRows(call, x, norm, epsilon, check_format(format))
        rows.residual.normalize(rows.norm, rows.count)
        return call.get_inputs(rows.norm.output, rows.count.capacity, rows.residual.hidden)


@checking_keywords()
def softmax(x: Array) -> Array:
    """Over the last axis, in float32, with the GPU's approximate base-2 exponential."""
    with calling(x) as call:
        x = call.floats("x", x, "...", "classes")
        values = call.put(x)
        call.kernels.launch(
            "softmax",
            {"kWarps": _SOFTMAX_WARPS},
            (len(x), 1),
            _SOFTMAX_WARPS * WARP_LANES,
            values,
            x.shape[1],
        )
        return call.result(call.get(values, np.float32, *x.shape))


@checking_keywords()
def route(
    x: Array,
    router: Array,
    top_k: int,
    *,
    norm: Array | None = None,
    epsilon: float = 1e-6,
    renormalize: bool = True,
) -> tuple[Array, Array]:
    """The experts and gates [..., top_k] of x [..., hidden], the best first, ties to the lower index.

    The scores are the unrounded RMSNorm of x times the router [experts, hidden], in float32. The gates
    are their softmax over the chosen experts, or without `renormalize` over all.
    """
    with calling(x, router, norm) as call:
        routing = _NormedRows(call, x, norm, epsilon, check_format("q8_0")).route(router, top_k, renormalize)
        experts = call.get(routing.choices, np.int32, -1, routing.top_k)
        return call.result(experts), call.result(call.get(routing.gates, np.float32, -1, routing.top_k))


@checking_keywords()
def moe(
    x: Array,
    router: Array,
    gate: Array,
    up: Array,
    down: Array,
    top_k: int,
    *,
    norm: Array | None = None,
    epsilon: float = 1e-6,
    renormalize: bool = True,
    format: str = "q8_0",
) -> Array:
    """A whole layer: x plus the gated outputs of the experts that `route` picks, in float32.

    `gate` and `up` are [experts, width, hidden] and `down` is [experts, hidden, width]. An expert is
    `rms_norm`, `swiglu` and `matmul`, and rounds as they do.
    """
    with calling(x, router, gate, up, down, norm) as call:
        weights = check_format(format)
        rows = _NormedRows(call, x, norm, epsilon, weights)
        routing, residual, count = rows.route(router, top_k, renormalize), rows.residual, rows.count
        gate = call.floats("gate", gate, "experts", "width", "hidden")
        up = call.floats("up", up, "experts", "width", "hidden")
        down = call.floats("down", down, "experts", "hidden", "width")
        gate_up, down = pack(call, weights, gate, up), pack(call, weights, down)

        pairs, bf16 = count.capacity * routing.top_k, weights.bf16_expert_outputs
        hidden = Hidden.allocate(call.allocate, weights.inputs, pairs, gate.shape[1])
        outputs = call.allocate(pairs * padded(residual.hidden) * (2 if bf16 else 4))
        epilogue = Epilogue.STORE_BF16 if bf16 else Epilogue.STORE
        FeedForward(call.kernels, gate_up, down, hidden, epilogue, routing=routing)(
            outputs, rows.norm.output, count
        )
        residual.normalize(rows.norm, count, adding=Mixture(outputs, routing.gates, routing.top_k, 1.0, bf16))
        return call.get_rows(residual.buffer, residual.hidden)
