"""Chooses a matmul kernel and its block shape. Every choice gives the same bits.

The thresholds and costs were measured on an H200, with the matrices of Qwen3-30B-A3B and Qwen3-8B.
"""

from dataclasses import dataclass, replace
from functools import cache

from cudarun.cuda.driver.launch import Constants, ceil_div
from cudarun.cuda.launchers.packing import MatrixShape
from cudarun.cuda.layout import TILE_ROWS, slices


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

    warp_tiles: int
    warp_columns: int
    stages: int = 2
    resident_blocks: int = 1
    passes: int = 1
    kernel = "gemm_tiled"
    warps = 4

    @property
    def group_size(self) -> int:
        return self.warp_columns * 8

    @property
    def tiles(self) -> int:
        return self.warps * self.warp_tiles * self.passes

    @property
    def constants(self) -> Constants:
        return {
            "kWarps": self.warps,
            "kWarpTiles": self.warp_tiles,
            "kWarpColumns": self.warp_columns,
            "kStages": self.stages,
            "kPasses": self.passes,
            "kResidentBlocks": self.resident_blocks,
        }

    def shared_bytes(self, shape: MatrixShape) -> int:
        weights = self.warps * self.warp_tiles * shape.format.unit_bytes
        return self.stages * (weights + self.group_size * (shape.format.input_bytes + 16))


Tiling = SplitK | Tiled

_STATIC_SHARED_BYTES = 1024  # at most, besides a tiling's own
_SMALLER = (Tiled(2, 4), Tiled(1, 4))  # the last fits every GPU
# A block that has a multiprocessor to itself needs a deep pipeline.
_DENSE_TILINGS = (
    *(Tiled(1, 4, 5, 1), Tiled(2, 4, 3, 1)),
    *(Tiled(1, 2, 3, 3), Tiled(1, 4, 2, 3), Tiled(1, 8, 2, 3)),
    *(Tiled(2, columns, 2, 2) for columns in (3, 4, 6, 8)),
)


@cache
def choose_tiling(
    shape: MatrixShape, tokens: int, swiglu: bool, shared_limit: int, multiprocessors: int
) -> Tiling:
    """`tokens` counts a token once for each of its experts."""
    shared_limit -= _STATIC_SHARED_BYTES
    if shape.experts:
        ranked = [*_for_experts(shape, tokens, swiglu), *_SMALLER]
    else:
        tiled = [_shortened(tiling, shape, shared_limit) for tiling in _DENSE_TILINGS]
        tiled.sort(key=lambda tiling: _cost(tiling, shape, tokens, shared_limit, multiprocessors))
        ranked = [*_for_few_tokens(shape, tokens, swiglu, multiprocessors), *tiled]
    return next(t for t in ranked if t.shared_bytes(shape) <= shared_limit)


def _shortened(tiling: Tiled, shape: MatrixShape, shared_limit: int) -> Tiled:
    while tiling.stages > 2 and tiling.shared_bytes(shape) > shared_limit:
        tiling = replace(tiling, stages=tiling.stages - 1)
    return tiling


def row_blocks(tiling: Tiling, shape: MatrixShape) -> int:
    """How many blocks share the matrix's rows, for each group of tokens."""
    return shape.padded_rows // TILE_ROWS // tiling.tiles


def _blocks(tiling: Tiling, shape: MatrixShape, tokens: int) -> int:
    return row_blocks(tiling, shape) * ceil_div(tokens, tiling.group_size)


def _cost(tiling: Tiled, shape: MatrixShape, tokens: int, shared_limit: int, multiprocessors: int) -> float:
    """The time of the busiest multiprocessor: each block's products and loads, and each wave's latency."""
    at_once = max(min(tiling.resident_blocks, shared_limit // tiling.shared_bytes(shape)), 1)
    # Blocks start wherever the previous kernel ends first, so even a few fill some multiprocessor.
    blocks = max(ceil_div(_blocks(tiling, shape, tokens), multiprocessors), at_once)
    work = tiling.warp_tiles * tiling.warp_columns + 1
    return blocks * work + 6 * ceil_div(blocks, at_once)


def _split_k(shape: MatrixShape, group_size: int, tiles: int, most_warps: int, depth: int = 2) -> SplitK:
    """As many blocks share a multiprocessor as the registers for their weights allow."""
    units = tiles * slices(shape.columns)
    rounds = ceil_div(units, most_warps)
    warps = ceil_div(units, rounds)
    depth = min(rounds, ceil_div(depth, 2) if shape.format.bf16 else depth)
    resident_warps = {1: 24, 2: 16}.get(depth * 2 if shape.format.bf16 else depth, 8)
    group_size = 8 if group_size == 1 and shape.format.bf16 else group_size
    return SplitK(group_size, tiles, warps, depth, max(resident_warps // warps, 1))


def _for_few_tokens(shape: MatrixShape, tokens: int, swiglu: bool, multiprocessors: int) -> list[Tiling]:
    """The split-K tilings that beat the tiled kernel on a dense matrix, best first."""
    group_size = 1 if tokens == 1 else 8
    if swiglu or shape.rows > 16384:
        return [_split_k(shape, group_size, 4, 8)] if tokens <= 8 else []
    narrow = slices(shape.columns) <= 16
    if tokens <= 8:
        # Every block reads all the tokens, so a few tokens want at most one block a multiprocessor.
        tiles = 1 if tokens == 1 or not narrow or shape.rows <= 2048 else 2 if shape.rows <= 4096 else 4
        return [_split_k(shape, group_size, tiles, 16)]
    sharing = replace(_split_k(shape, 16, 4, 16), shares_inputs=True)
    fills_gpu = multiprocessors // 2 < _blocks(sharing, shape, tokens) <= multiprocessors
    ranked: list[Tiling] = [sharing] if narrow and fills_gpu else []
    if shape.rows <= 4096 and tokens * shape.rows <= 1 << 17:
        ranked.append(replace(_split_k(shape, 32, 1, 16), depth=1))
    return ranked


def _for_experts(shape: MatrixShape, tokens: int, swiglu: bool) -> list[Tiling]:
    if tokens <= 8:
        return [_split_k(shape, 1, 4, 8 if swiglu else 12)]
    if tokens <= shape.experts:
        return [_split_k(shape, 8, 4, 4, 4) if swiglu else _split_k(shape, 8, 4 if tokens <= 64 else 8, 8)]
    if tokens <= 4 * shape.experts:
        plain = _split_k(shape, 8, 4 if swiglu else 8, 8)
        return [replace(plain, shares_inputs=True), plain]
    columns, most_steps = (4, 12) if tokens <= 24 * shape.experts else (8, 6)
    tiled = Tiled(2, columns, 2, 2)
    blocks = row_blocks(tiled, shape)
    passes = [n for n in (2, 4) if blocks % n == 0 and n * slices(shape.columns) <= most_steps]
    return [replace(tiled, passes=max(passes, default=1))]
