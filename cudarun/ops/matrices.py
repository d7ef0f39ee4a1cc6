"""Quantisation, and the products of rows and matrices."""

from dataclasses import replace

import numpy as np

from cudarun.checks import check_choice
from cudarun.cuda.driver.launch import Kernels
from cudarun.cuda.launchers import feed_forward
from cudarun.cuda.launchers.layout import MatrixShape, PackedMatrix, padded
from cudarun.cuda.launchers.matmul import matmul as launch_matmul
from cudarun.cuda.launchers.packing import Packer
from cudarun.cuda.launchers.router import score_experts
from cudarun.cuda.launchers.tilings import Tiling
from cudarun.cuda.launchers.tuning import choose_tiling
from cudarun.errors import RequestError
from cudarun.keywords import checking_keywords
from cudarun.model.formats import WeightFormat
from cudarun.ops.arguments import Array, check_format, to_host
from cudarun.ops.call import Call, calling

_STAGING_BYTES = 16 << 20
# Each choice's kernel, and a token count at which the model picks it.
_KERNELS = {
    "dp4a": ("gemv_dp4a", 1),
    "mma": ("gemm_split_k", 8),
    "mma_tiled": ("gemm_tiled", 4096),
    "wgmma": ("gemm_wgmma", 4096),
}
_WITHOUT_WGMMA = (8, 0)  # a compute capability on which many tokens take gemm_tiled in every format


class Quantized:
    """A matrix on the GPU, packed as the model keeps it. `quantize` makes one."""

    def __init__(self, packed: PackedMatrix, format: str, kernels: Kernels, cupy: bool) -> None:
        self.shape = (packed.shape.rows, packed.shape.columns)
        self.format = format
        self.nbytes = packed.buffer.nbytes  # with padding
        self._packed, self._kernels, self._cupy = packed, kernels, cupy

    def __repr__(self) -> str:
        return f"<Quantized {self.format} {list(self.shape)}, {self.nbytes:,} bytes>"

    def _checked_for(self, call: Call) -> PackedMatrix:
        call.check_shape("matrix", self.shape, "rows", "columns")
        if call.kernels is not self._kernels:
            raise RequestError("matrix was quantised on another GPU; quantize it on the current one")
        return self._packed


def pack(call: Call, format: WeightFormat, *matrices: Array) -> PackedMatrix:
    """Interleaves the rows of matrices, or of stacks of experts, through the loader's own path."""
    *experts, rows, columns = matrices[0].shape
    shape = MatrixShape(format, rows * len(matrices), columns, *experts)
    packed = PackedMatrix("matrix", shape, call.allocate(shape.nbytes))
    packer = Packer(call.kernels, _STAGING_BYTES)
    for offset, matrix in enumerate(matrices):
        packer.fill(packed, to_host(matrix).reshape(-1, rows, columns), offset, len(matrices))
    call.kernels.device.synchronize()
    return packed


@checking_keywords()
def quantize(matrix: Array, format: str = "q8_0") -> Quantized:
    """Packs a matrix [rows, columns]. Q8_0 has llama.cpp's bits; bf16 rounds to nearest, ties to even."""
    with calling(matrix) as call:
        packed = pack(call, check_format(format), call.floats("matrix", matrix, "rows", "columns"))
        return Quantized(packed, format, call.kernels, call.xp is not np)


@checking_keywords()
def dequantize(matrix: Quantized) -> Array:
    """The values of a quantised matrix, as float32, in the kind of array that it came from."""
    if not isinstance(matrix, Quantized):
        raise RequestError(f"matrix must be a result of quantize, not a {type(matrix).__name__}")
    with calling(cupy=matrix._cupy) as call:
        packed = matrix._checked_for(call)
        return call.get_unpacked("unpack", packed.shape.format, packed.buffer, *matrix.shape)


@checking_keywords()
def round_activations(x: Array, format: str = "q8_0") -> Array:
    """x [..., columns] as a matmul sees it: rounded as the inputs of a matrix in this format."""
    with calling(x) as call:
        x, weights = call.floats("x", x, "...", "columns"), check_format(format)
        return call.get_inputs(call.put_inputs(weights.inputs, x), *x.shape)


@checking_keywords()
def matmul(x: Array, matrix: Quantized | Array, kernel: str = "auto") -> Array:
    """x [..., columns] times the transpose of a matrix [rows, columns], summed in float32.

    A quantised matrix meets `round_activations(x)`, in the `kernel` "dp4a" (not for bf16), "mma",
    "mma_tiled" or "wgmma" (int8 on Hopper); all give the same bits. A plain array is multiplied in
    float32, by the router's kernel.
    """
    check_choice("kernel", kernel, ("auto", *_KERNELS))
    with calling(x, matrix) as call:
        x = call.floats("x", x, "...", "columns")
        if not isinstance(matrix, Quantized):
            if kernel != "auto":
                raise RequestError(f"kernel={kernel!r} needs a matrix from quantize, not a plain array")
            return _float32_matmul(call, x, call.floats("matrix", matrix, "rows", "columns"))
        packed = matrix._checked_for(call)
        shape, tiling = packed.shape, _tiling(call, matrix, kernel)
        output = call.allocate_floats(len(x) * padded(shape.rows))
        inputs = call.put_inputs(shape.format.inputs, x)
        launch_matmul(call.kernels, output, packed, inputs, call.rows(len(x)), tiling=tiling)
        return call.get_rows(output, shape.rows)


def _tiling(call: Call, matrix: Quantized, kernel: str) -> Tiling | None:
    if kernel == "auto":
        return None
    name, tokens = _KERNELS[kernel]
    architecture = call.kernels.device.architecture
    if kernel != "wgmma":
        architecture = replace(architecture, capability=_WITHOUT_WGMMA)
    tiling = choose_tiling(matrix._packed.shape, tokens, False, architecture)
    if tiling.kernel != name:
        raise RequestError(
            f"kernel={kernel!r} cannot multiply a {matrix.format} matrix of {list(matrix.shape)} "
            f"on {call.kernels.device.name}; use 'auto'"
        )
    return tiling


def _float32_matmul(call: Call, x: Array, matrix: Array) -> Array:
    tokens, (rows, columns) = len(x), matrix.shape
    output, counts = call.allocate_floats(tokens * rows), call.allocate(rows * 4)
    operands = call.put_rows(matrix), call.put_rows(x)
    score_experts(call.kernels, output, counts, *operands, call.rows(tokens), rows, columns)
    return call.result(call.get(output, np.float32, tokens, rows))


@checking_keywords()
def swiglu(x: Array, gate: Array, up: Array, *, format: str = "q8_0") -> Array:
    """silu(x @ gate.T) * (x @ up.T), for x [..., columns] and matrices [width, columns].

    It is one matmul, whose epilogue rounds the result as `round_activations` does.
    """
    with calling(x, gate, up) as call:
        x, weights = call.floats("x", x, "...", "columns"), check_format(format)
        gate, up = call.floats("gate", gate, "width", "columns"), call.floats("up", up, "width", "columns")
        output = feed_forward.Hidden.allocate(call.allocate, weights.inputs, len(x), len(gate))
        matrix, inputs = pack(call, weights, gate, up), call.put_inputs(weights.inputs, x)
        feed_forward.swiglu(call.kernels, output, matrix, inputs, call.rows(len(x)))
        return call.get_inputs(output.rounded, len(x), len(gate))
