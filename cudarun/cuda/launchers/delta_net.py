"""The launcher of Gated DeltaNet. kernels/recurrent/delta.cuh defines its layouts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.driver.launch import Constants, Kernels, ceil_div
from cudarun.cuda.launchers.delta_plan import PASSAGE_ROWS, DeltaWork
from cudarun.cuda.launchers.layout import WARP_LANES, WORD_BYTES, Inputs, padded, slices, struct_of
from cudarun.cuda.launchers.work_lists import WorkList
from cudarun.model.blocks.delta_net import UNIT_EPSILON, DeltaNetSpec
from cudarun.protocol import Floats

PROJECTIONS = ("delta_qkv", "delta_gate", "beta", "alpha")  # side by side in a projected row
_TAIL_CHANNELS = 128  # of one piece of the state
_COLUMN_LANES = 8
LOG_ROWS = 3  # so a memory is stored in one decode step of four

# The shapes of thread blocks change no bit. They were measured on an H200.
_CONVOLVE_THREADS = 128
_THREAD_CHANNELS = 4
_NORM_WARPS = 8
_DECODE_THREADS = 256
_DECODE_RESIDENT_BLOCKS = 2  # so that one's loads overlap the other's stores
_PREFILL_BLOCK_COLUMNS = 32  # a lone prompt of 32 heads of 128 then fills an H200
_PREFILL_LANE_COLUMNS = 2
_PREFILL_TILING = {"kStageRows": 16, "kBatchRows": 8}
_PREFILL_RESIDENT_BLOCKS = 4  # unless each has a multiprocessor, and its registers, to itself
_MOST_OVERLAPPED_PASSAGES = 4


def projected_columns(spec: DeltaNetSpec) -> int:
    return spec.channels + spec.value_columns + 2 * spec.value_heads


def parameter_count(spec: DeltaNetSpec) -> int:
    return spec.taps * spec.channels + spec.value_size + 2 * spec.value_heads


def log_bytes(spec: DeltaNetSpec) -> int:
    """The size of delta.cuh's Log."""
    return WORD_BYTES + LOG_ROWS * (4 * (spec.key_size + spec.value_size) + WORD_BYTES)


def join_parameters(read: Callable[[str], Floats]) -> Floats:
    """delta.cuh's Parameters, from the block's tensors by name."""
    tensors = read("convolution").T.ravel(), read("head_norm"), read("alpha_bias"), read("decay_rate")
    return np.concatenate(tensors)


@dataclass(frozen=True)
class DeltaState:
    """Where one layer's state lies: tables of addresses, by slot."""

    memories: Buffer
    logs: Buffer
    tails: Buffer

    @classmethod
    def reserve(cls, spec: DeltaNetSpec, reserve: Callable[[int, int], Buffer]) -> "DeltaState":
        """`reserve` takes how many pieces a sequence has, and the bytes of each."""
        return cls(
            memories=reserve(spec.value_heads, 4 * spec.key_size * spec.value_size),
            logs=reserve(spec.value_heads, log_bytes(spec)),
            tails=reserve(ceil_div(spec.channels, _TAIL_CHANNELS), 4 * spec.taps * _TAIL_CHANNELS),
        )


@dataclass(frozen=True)
class DeltaLauncher:
    """One layer's Gated DeltaNet, from its projected rows to the inputs of its output matmul."""

    kernels: Kernels
    spec: DeltaNetSpec
    epsilon: float
    parameters: Buffer
    state: DeltaState
    convolved: Buffer  # float32 [rows, channels]
    rates: Buffer  # float32 [rows, value heads, 2]

    def __call__(self, output: Inputs, projected: Buffer, work: DeltaWork) -> None:
        if work.runs.length.capacity:
            self._convolve(projected, work.passages)
            self._prefill(work)
            self._normalize(output, projected, work.passages)
        if work.single_rows.length.capacity:
            self._decode(output, projected, work.single_rows)

    @cached_property
    def _constants(self) -> Constants:
        spec = self.spec
        beta_column = spec.channels + spec.value_columns
        return {
            "kKeyHeads": spec.key_heads,
            "kValueHeads": spec.value_heads,
            "kKeySize": spec.key_size,
            "kValueSize": spec.value_size,
            "kTaps": spec.taps,
            "kTiledHeads": spec.tiled_heads,
            "kProjectedWidth": padded(projected_columns(spec)),
            "kGateColumn": spec.channels,
            "kBetaColumn": beta_column,
            "kAlphaColumn": beta_column + spec.value_heads,
            "kTailChannels": _TAIL_CHANNELS,
            "kPassageRows": PASSAGE_ROWS,
            "kLogRows": LOG_ROWS,
            "kLogBytes": log_bytes(spec),
        }

    def _convolve(self, projected: Buffer, passages: WorkList) -> None:
        self.kernels.launch(
            "delta_convolve",
            {**self._constants, "kThreads": _CONVOLVE_THREADS},
            (passages.length.capacity, ceil_div(self.spec.channels, _CONVOLVE_THREADS * _THREAD_CHANNELS)),
            _CONVOLVE_THREADS,
            *(self.convolved, self.rates, self.state.tails, projected, self.parameters),
            *(passages.entries, passages.length.count, UNIT_EPSILON),
        )

    def _prefill(self, work: DeltaWork) -> None:
        runs = work.runs
        columns = {"kBlockColumns": _PREFILL_BLOCK_COLUMNS, "kLaneColumns": _PREFILL_LANE_COLUMNS}
        grid = self.spec.value_columns // _PREFILL_BLOCK_COLUMNS, runs.length.capacity
        are_few = grid[0] * grid[1] <= self.kernels.device.architecture.multiprocessors
        resident = {"kResidentBlocks": 1 if are_few else _PREFILL_RESIDENT_BLOCKS}
        self.kernels.launch(
            "delta_prefill",
            {**self._constants, **columns, **_PREFILL_TILING, **resident},
            grid,
            _PREFILL_BLOCK_COLUMNS // _PREFILL_LANE_COLUMNS * _COLUMN_LANES,
            *(self.convolved, self.state.memories, self.state.logs, self.rates),
            *(runs.entries, runs.length.count),
            # An early start would crowd a few long runs onto the multiprocessors that come free first.
            overlap=work.passages.length.capacity <= _MOST_OVERLAPPED_PASSAGES,
        )

    def _normalize(self, output: Inputs, projected: Buffer, passages: WorkList) -> None:
        self.kernels.launch(
            "delta_norm",
            {**self._constants, "Inputs": struct_of(output.format), "kWarps": _NORM_WARPS},
            (passages.length.capacity, slices(self.spec.value_columns)),
            _NORM_WARPS * WARP_LANES,
            *(output.buffer, self.state.logs, self.convolved, projected, self.parameters),
            *(passages.entries, passages.length.count, float(self.epsilon)),
        )

    def _decode(self, output: Inputs, projected: Buffer, rows: WorkList) -> None:
        self.kernels.launch(
            "delta_decode",
            {
                **self._constants,
                "Inputs": struct_of(output.format),
                "kLaneColumns": self.spec.value_size * _COLUMN_LANES // _DECODE_THREADS,
                "kResidentBlocks": _DECODE_RESIDENT_BLOCKS,
            },
            (self.spec.value_heads, rows.length.capacity),
            _DECODE_THREADS,
            *(output.buffer, self.state.memories, self.state.logs, self.state.tails, projected),
            *(self.parameters, rows.entries, rows.length.count, UNIT_EPSILON, float(self.epsilon)),
        )
