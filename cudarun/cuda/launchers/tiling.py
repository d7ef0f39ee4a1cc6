"""Chooses a matmul kernel and the shape of its thread blocks. Every choice gives the same bits.

The thresholds and costs were measured on an H200, with the matrices of Qwen3-30B-A3B and Qwen3-8B.
Another architecture gets the same candidates, less those that do not fit its shared memory.
"""

from dataclasses import dataclass, replace
from functools import cache

from cudarun.cuda.driver.device import Architecture
from cudarun.cuda.driver.launch import Constants, ceil_div
from cudarun.cuda.launchers.layout import TILE_ROWS, WARP_LANES, WORD_BYTES, MatrixShape, slices

MMA_TOKENS = 8  # the tokens of one mma.sync: a column
SWIGLU_TILES = 4  # SwiGLU rounds 32 outputs together, which come from 64 rows


@dataclass(frozen=True, kw_only=True)
class SplitK:
    """See split_k.cuh. A group of one token is the dp4a kernel."""

    group_size: int
    tiles: int
    warps: int
    depth: int  # how many units a warp has in flight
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
        """For each column of tokens: every unit's sums, then the inputs or SwiGLU's staged outputs."""
        sums = self.tiles * slices(shape.columns) * WARP_LANES * WORD_BYTES
        staged_row = self.tiles * TILE_ROWS // 2 * 4 + WORD_BYTES
        input_row = slices(shape.columns) * shape.format.inputs.slice_bytes + WORD_BYTES
        row = max(staged_row, input_row if self.shares_inputs else 0)
        return ceil_div(self.group_size, MMA_TOKENS) * (sums + MMA_TOKENS * row)


@dataclass(frozen=True, kw_only=True)
class Tiled:
    """See gemm_tiled.cu."""

    warp_tiles: int
    warp_columns: int
    stages: int = 2
    resident_blocks: int = 1
    passes: int = 1
    kernel = "gemm_tiled"
    warps = 4

    @property
    def group_size(self) -> int:
        return self.warp_columns * MMA_TOKENS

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
        return self.stages * (weights + self.group_size * (shape.format.inputs.slice_bytes + WORD_BYTES))


Tiling = SplitK | Tiled

_STATIC_SHARED_BYTES = 1024  # at most, besides a tiling's own
# For experts whose first choices do not fit. The last one fits every GPU.
_SMALLER = (Tiled(warp_tiles=2, warp_columns=4), Tiled(warp_tiles=1, warp_columns=4))
_DENSE_TILINGS = (
    # A thread block that has a multiprocessor to itself needs a deep pipeline.
    Tiled(warp_tiles=1, warp_columns=4, stages=5),
    Tiled(warp_tiles=2, warp_columns=4, stages=3),
    Tiled(warp_tiles=1, warp_columns=2, stages=3, resident_blocks=3),
    *(Tiled(warp_tiles=1, warp_columns=columns, resident_blocks=3) for columns in (4, 8)),
    *(Tiled(warp_tiles=2, warp_columns=columns, resident_blocks=2) for columns in (3, 4, 6, 8)),
)
# The costs of the tiled kernel, in units of one warp's product of a tile and a column.
_LOAD_COST = 1  # of a thread block's copies
_WAVE_COST = 6  # of the latency that the blocks of one wave share

_UNIT_REGISTERS = 40  # a lane holds an 8-bit unit in this many, and a 16-bit one in twice as many
_RESIDENT_WARPS = {1: 24, 2: 16}  # by how many times that a lane holds; with more, 8
_TALL_ROWS = 16384  # from here on, a matrix fills the GPU even with several tiles a block
_NARROW_SLICES = 16  # up to here, one round of warps covers a tile
_SMALL_OUTPUTS = 1 << 17  # up to this many results, the tiled kernel has too few blocks


@cache
def choose_tiling(shape: MatrixShape, tokens: int, swiglu: bool, architecture: Architecture) -> Tiling:
    """`tokens` counts a token once for each of its experts."""
    shared_limit = architecture.shared_limit - _STATIC_SHARED_BYTES
    multiprocessors = architecture.multiprocessors
    if shape.experts:
        ranked = [*_for_experts(shape, tokens, swiglu), *_SMALLER]
    else:
        tiled = [_shortened(tiling, shape, shared_limit) for tiling in _DENSE_TILINGS]
        tiled.sort(key=lambda tiling: _cost(tiling, shape, tokens, shared_limit, multiprocessors))
        ranked = [*_for_few_tokens(shape, tokens, swiglu, multiprocessors), *tiled]
    return next(tiling for tiling in ranked if tiling.shared_bytes(shape) <= shared_limit)


def _shortened(tiling: Tiled, shape: MatrixShape, shared_limit: int) -> Tiled:
    while tiling.stages > 2 and tiling.shared_bytes(shape) > shared_limit:
        tiling = replace(tiling, stages=tiling.stages - 1)
    return tiling


def row_blocks(tiling: Tiling, shape: MatrixShape) -> int:
    """How many thread blocks share the matrix's rows, for each group of tokens."""
    return shape.padded_rows // TILE_ROWS // tiling.tiles


def _blocks(tiling: Tiling, shape: MatrixShape, tokens: int) -> int:
    return row_blocks(tiling, shape) * ceil_div(tokens, tiling.group_size)


def _cost(tiling: Tiled, shape: MatrixShape, tokens: int, shared_limit: int, multiprocessors: int) -> float:
    """The time of the busiest multiprocessor."""
    at_once = max(min(tiling.resident_blocks, shared_limit // tiling.shared_bytes(shape)), 1)
    # Blocks start wherever the previous kernel ends first, so even a few fill some multiprocessor.
    blocks = max(ceil_div(_blocks(tiling, shape, tokens), multiprocessors), at_once)
    block_cost = tiling.warp_tiles * tiling.warp_columns + _LOAD_COST
    return blocks * block_cost + ceil_div(blocks, at_once) * _WAVE_COST


def _split_k(shape: MatrixShape, *, group_size: int, tiles: int, most_warps: int, depth: int = 2) -> SplitK:
    """As many blocks share a multiprocessor as the registers for their weights allow."""
    units = tiles * slices(shape.columns)
    rounds = ceil_div(units, most_warps)
    warps = ceil_div(units, rounds)
    unit_weight = ceil_div(shape.format.unit_bytes, _UNIT_REGISTERS * 4 * WARP_LANES)
    depth = min(rounds, ceil_div(depth, unit_weight))
    return SplitK(
        group_size=MMA_TOKENS if group_size == 1 and not shape.format.has_dp4a else group_size,
        tiles=tiles,
        warps=warps,
        depth=depth,
        resident_blocks=max(_RESIDENT_WARPS.get(depth * unit_weight, 8) // warps, 1),
    )


def _for_few_tokens(shape: MatrixShape, tokens: int, swiglu: bool, multiprocessors: int) -> list[Tiling]:
    """The split-K tilings that beat the tiled kernel on a dense matrix, best first."""
    group_size = 1 if tokens == 1 else MMA_TOKENS
    if swiglu or shape.rows > _TALL_ROWS:
        tall = _split_k(shape, group_size=group_size, tiles=SWIGLU_TILES, most_warps=8)
        return [tall] if tokens <= MMA_TOKENS else []
    narrow = slices(shape.columns) <= _NARROW_SLICES
    if tokens <= MMA_TOKENS:
        # Every block reads all the tokens, so a few tokens want at most one block a multiprocessor.
        tiles = 1 if tokens == 1 or not narrow or shape.rows <= 2048 else 2 if shape.rows <= 4096 else 4
        return [_split_k(shape, group_size=group_size, tiles=tiles, most_warps=16)]
    sharing = replace(_split_k(shape, group_size=16, tiles=4, most_warps=16), shares_inputs=True)
    fills_gpu = multiprocessors // 2 < _blocks(sharing, shape, tokens) <= multiprocessors
    ranked: list[Tiling] = [sharing] if narrow and fills_gpu else []
    if shape.rows <= 4096 and tokens * shape.rows <= _SMALL_OUTPUTS:
        ranked.append(replace(_split_k(shape, group_size=32, tiles=1, most_warps=16), depth=1))
    return ranked


def _for_experts(shape: MatrixShape, tokens: int, swiglu: bool) -> list[Tiling]:
    """By how many tokens an expert has on average."""
    if tokens <= MMA_TOKENS:
        return [_split_k(shape, group_size=1, tiles=SWIGLU_TILES, most_warps=8 if swiglu else 12)]
    if tokens <= shape.experts and swiglu:
        return [_split_k(shape, group_size=MMA_TOKENS, tiles=SWIGLU_TILES, most_warps=4, depth=4)]
    if tokens <= shape.experts:
        return [_split_k(shape, group_size=MMA_TOKENS, tiles=4 if tokens <= 64 else 8, most_warps=8)]
    if tokens <= 4 * shape.experts:
        plain = _split_k(shape, group_size=MMA_TOKENS, tiles=SWIGLU_TILES if swiglu else 8, most_warps=8)
        return [replace(plain, shares_inputs=True), plain]
    # A narrow matrix has few steps to a pass, so a block makes several passes to keep its pipeline full.
    columns, most_steps = (4, 12) if tokens <= 24 * shape.experts else (8, 6)
    tiled = Tiled(warp_tiles=2, warp_columns=columns, resident_blocks=2)
    blocks = row_blocks(tiled, shape)
    passes = [
        count for count in (2, 4) if blocks % count == 0 and count * slices(shape.columns) <= most_steps
    ]
    return [replace(tiled, passes=max(passes, default=1))]
