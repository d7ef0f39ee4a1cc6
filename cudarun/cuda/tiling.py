"""Chooses a matmul kernel and its block shape. Every choice gives the same bits.

The thresholds were measured on an H200 with Qwen3-30B-A3B's matrices.
"""

from dataclasses import dataclass, replace
from functools import cache

from cudarun.cuda.kernels import Constants, ceil_div
from cudarun.cuda.layout import TILE_ROWS, slices
from cudarun.cuda.packing import MatrixShape


@dataclass(frozen=True)
class SplitK:
    """See kernels/split_k.cuh. A group of one token is the dp4a kernel."""

    group_size: int
    tiles: int
    warps: int
    depth: int
    resident_blocks: int = 1
    shares_inputs: bool = False

    @property
    def kernel(self) -> str:
        return "gemv_dp4a" if self.group_size == 1 else "gemm_split_k"

    @property
    def constants(self) -> Constants:
        return {
            "kGroupSize": self.group_size,
            "kTiles": self.tiles,
            "kWarps": self.warps,
            "kDepth": self.depth,
            "kSharesInputs": self.shares_inputs,
            "kResidentBlocks": self.resident_blocks,
        }

    def shared_bytes(self, shape: MatrixShape) -> int:
        sums = self.tiles * slices(shape.columns) * 512
        staged = 8 * (self.tiles * 8 + 4) * 4
        inputs = 8 * (slices(shape.columns) * shape.format.input_bytes + 16) * self.shares_inputs
        return ceil_div(self.group_size, 8) * (sums + max(staged, inputs))


@dataclass(frozen=True)
class Tiled:
    """See kernels/gemm_tiled.cu."""

    row_warps: int
    token_warps: int
    warp_tiles: int
    warp_columns: int
    stages: int = 2
    resident_blocks: int = 1
    passes: int = 1
    kernel = "gemm_tiled"

    @property
    def group_size(self) -> int:
        return self.token_warps * self.warp_columns * 8

    @property
    def tiles(self) -> int:
        return self.row_warps * self.warp_tiles * self.passes

    @property
    def warps(self) -> int:
        return self.row_warps * self.token_warps

    @property
    def constants(self) -> Constants:
        return {
            "kRowWarps": self.row_warps,
            "kTokenWarps": self.token_warps,
            "kWarpTiles": self.warp_tiles,
            "kWarpColumns": self.warp_columns,
            "kStages": self.stages,
            "kPasses": self.passes,
            "kResidentBlocks": self.resident_blocks,
        }

    def shared_bytes(self, shape: MatrixShape) -> int:
        weights = self.row_warps * self.warp_tiles * shape.format.unit_bytes
        return self.stages * (weights + self.group_size * (shape.format.input_bytes + 16))


Tiling = SplitK | Tiled

# Where the best needs more shared memory than there is. The last fits every GPU.
_SMALLER = (Tiled(4, 1, 2, 4), Tiled(4, 1, 1, 4))


@cache
def choose_tiling(shape: MatrixShape, tokens: int, swiglu: bool, shared_limit: int) -> Tiling:
    """`tokens` counts a token once for each of its experts."""
    best = _for_experts(shape, tokens, swiglu) if shape.experts else _for_dense(shape, tokens, swiglu)
    while isinstance(best, Tiled) and best.stages > 2 and best.shared_bytes(shape) > shared_limit:
        best = replace(best, stages=best.stages - 1)
    return next(tiling for tiling in (best, *_SMALLER) if tiling.shared_bytes(shape) <= shared_limit)


def _split_k(shape: MatrixShape, group_size: int, tiles: int, most_warps: int, depth: int = 2) -> SplitK:
    """As many blocks share a multiprocessor as the registers for their weights allow."""
    units = tiles * slices(shape.columns)
    rounds = ceil_div(units, most_warps)
    warps = ceil_div(units, rounds)
    depth = min(rounds, ceil_div(depth, 2) if shape.format.bf16 else depth)
    resident_warps = {1: 24, 2: 16}.get(depth * 2 if shape.format.bf16 else depth, 8)
    group_size = 8 if group_size == 1 and shape.format.bf16 else group_size
    return SplitK(group_size, tiles, warps, depth, max(resident_warps // warps, 1))


def _for_dense(shape: MatrixShape, tokens: int, swiglu: bool) -> Tiling:
    tall = swiglu or shape.rows > 16384
    outputs = tokens * shape.rows
    if tokens <= 8 or (not tall and outputs <= 1 << 17):
        group_size = 1 if tokens == 1 else 8 if tokens <= 8 else 32
        if tall:
            return _split_k(shape, group_size, 4, 8)
        # Every block reads all the tokens, so a few tokens want at most one block a multiprocessor.
        shares_inputs = group_size == 8 and slices(shape.columns) <= 16 and shape.rows > 2048
        return _split_k(shape, group_size, (2 if shape.rows <= 4096 else 4) if shares_inputs else 1, 16)
    # While there are fewer blocks than multiprocessors, deep pipelines keep each on its own.
    if outputs <= 1 << 18:
        return Tiled(4, 1, 1, 4, 5, 1)
    if outputs <= 1 << 19:
        return Tiled(4, 1, 2, 4, 3, 1)
    if outputs <= 1 << 20 and tokens > 32:
        return Tiled(4, 2, 2, 4, 3, 1)
    if outputs < 1 << 21:
        return Tiled(4, 1, 1, 4, 3, 2)
    return Tiled(4, 1, 2, 4 if tokens <= 32 else 8, 2, 2)


def _for_experts(shape: MatrixShape, tokens: int, swiglu: bool) -> Tiling:
    if tokens <= 8:
        return _split_k(shape, 1, 4, 8 if swiglu else 12)
    if tokens <= 4 * shape.experts:
        return _split_k(shape, 8, 4, 4, 4) if swiglu else _split_k(shape, 8, 4 if tokens <= 64 else 8, 8)
    tiled = Tiled(4, 1, 2, 4 if tokens <= 32 * shape.experts else 8 if swiglu else 6, 2, 2)
    blocks = shape.padded_rows // TILE_ROWS // tiled.tiles
    passes = max(n for n in (1, 2, 4) if blocks % n == 0 and (n == 1 or n * slices(shape.columns) <= 12))
    return replace(tiled, passes=passes)
