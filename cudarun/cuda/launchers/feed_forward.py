"""The launcher of a gated network: two matmuls, and the rounding of the rows between them."""

from dataclasses import dataclass, replace

from cudarun.cuda.driver.device import Allocate, Buffer
from cudarun.cuda.driver.launch import Kernels
from cudarun.cuda.launchers.layout import Inputs, PackedMatrix, Rows, padded
from cudarun.cuda.launchers.matmul import Epilogue, count_tokens, matmul
from cudarun.cuda.launchers.packing import round_inputs
from cudarun.cuda.launchers.routing import Routing
from cudarun.cuda.launchers.tilings import InputPath, SplitK, Tiling, fits, holds_whole_blocks
from cudarun.cuda.launchers.tuning import MOST_ROUNDED_TOKENS, choose_tiling, may_leave_unrounded
from cudarun.model.blocks.activation import Activation
from cudarun.model.formats import InputFormat
from cudarun.model.limits import MAX_EXPERTS_PER_TOKEN


@dataclass(frozen=True)
class Hidden:
    """The rows between SwiGLU and the down matmul."""

    rounded: Inputs
    floats: Buffer  # for when SwiGLU's thread blocks hold less than a block of the format
    width: int

    @classmethod
    def allocate(
        cls,
        allocate: Allocate,
        format: InputFormat,
        rows: int,
        width: int,
        made_from: InputFormat | None = None,
    ) -> "Hidden":
        """`made_from` is the format that SwiGLU's matmul reads, which may be another."""
        # A step of one row may leave any format unrounded.
        float_rows = (
            rows
            if any(map(may_leave_unrounded, (format, made_from or format)))
            else min(rows, MAX_EXPERTS_PER_TOKEN)
        )
        floats = allocate(float_rows * padded(width) * 4)
        return cls(Inputs.allocate(allocate, format, rows, width), floats, width)


def _multiply_gate_up(
    kernels: Kernels,
    hidden: Hidden,
    gate_up: PackedMatrix,
    inputs: Inputs,
    rows: Rows,
    routing: Routing | None,
    activation: Activation,
    tiling: Tiling | None = None,
) -> bool:
    """Returns whether the result is in `hidden.rounded`. If not, it is in `hidden.floats`."""
    tiling = tiling or choose_tiling(
        gate_up.shape, count_tokens(rows, routing), True, kernels.device.architecture
    )
    is_rounded = holds_whole_blocks(tiling, hidden.rounded.format)
    matmul(
        kernels,
        hidden.rounded if is_rounded else hidden.floats,
        gate_up,
        inputs,
        rows,
        Epilogue.SWIGLU if is_rounded else Epilogue.SWIGLU_FLOATS,
        activation=activation,
        routing=routing,
        tiling=tiling,
    )
    return is_rounded


def swiglu(
    kernels: Kernels,
    hidden: Hidden,
    gate_up: PackedMatrix,
    inputs: Inputs,
    rows: Rows,
    routing: Routing | None = None,
    *,
    activation: Activation = Activation.SWIGLU,
    tiling: Tiling | None = None,
) -> None:
    """Leaves the result in `hidden.rounded`."""
    if not _multiply_gate_up(kernels, hidden, gate_up, inputs, rows, routing, activation, tiling):
        fan_out = routing.top_k if routing else 1
        round_inputs(kernels, hidden.rounded, hidden.floats, hidden.width, rows, fan_out)


@dataclass(frozen=True)
class FeedForward:
    """A gated network, dense or by expert. Whichever kernel rounds its hidden rows gives the same bits."""

    kernels: Kernels
    gate_up: PackedMatrix
    down: PackedMatrix
    hidden: Hidden
    epilogue: Epilogue
    scale: float = 1.0
    routing: Routing | None = None
    activation: Activation = Activation.SWIGLU

    def __call__(self, output: Buffer, inputs: Inputs, rows: Rows) -> None:
        kernels, hidden, routing = self.kernels, self.hidden, self.routing
        down_inputs, down_tiling = hidden.rounded, None
        rounding = self._rounding_tiling(rows)
        if rounding is None:
            swiglu(kernels, hidden, self.gate_up, inputs, rows, routing, activation=self.activation)
        elif not _multiply_gate_up(kernels, hidden, self.gate_up, inputs, rows, routing, self.activation):
            down_inputs, down_tiling = replace(hidden.rounded, buffer=hidden.floats), rounding
        matmul(
            kernels,
            output,
            self.down,
            down_inputs,
            rows,
            self.epilogue,
            scale=self.scale,
            routing=routing,
            tiling=down_tiling,
        )

    def _rounding_tiling(self, rows: Rows) -> Tiling | None:
        """The down matmul's tiling, made to round its own inputs, if it can and the tokens are few."""
        architecture, tokens = self.kernels.device.architecture, count_tokens(rows, self.routing)
        if tokens > (MOST_ROUNDED_TOKENS if self.routing else 1):
            return None
        tiling = choose_tiling(self.down.shape, tokens, False, architecture)
        if not isinstance(tiling, SplitK):
            return None
        rounding = replace(tiling, input_path=InputPath.ROUNDED)
        return rounding if fits(rounding, self.down.shape, False, architecture) else None
