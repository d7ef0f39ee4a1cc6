"""Chooses a matmul kernel and the shape of its thread blocks. Every choice gives the same bits.

The thresholds and costs were measured on an H200, with the matrices of Qwen3-30B-A3B, Qwen3-8B and
Qwen3.5-35B-A3B. Another architecture gets the same candidates, less those that do not fit its shared
memory. On Hopper, a format that has wgmma takes those of tuning_hopper.py for all but a few tokens, and
the stored GGUF types have those of tuning_stored.py.
"""

from dataclasses import replace
from functools import cache

from cudarun.cuda.driver.device import Architecture
from cudarun.cuda.driver.launch import ceil_div
from cudarun.cuda.launchers.layout import STATIC_SHARED_BYTES, WARP_LANES, MatrixShape, slices
from cudarun.cuda.launchers.tilings import (
    MMA_TOKENS,
    TILE_OUTPUTS,
    InputPath,
    SplitK,
    Tiled,
    Tiling,
    count_jobs,
    fits,
    in_passes,
)
from cudarun.cuda.launchers.tuning_hopper import choose_wgmma
from cudarun.cuda.launchers.tuning_stored import beats_split_k, for_stored_dense, for_stored_experts
from cudarun.model.formats import InputFormat
from cudarun.model.formats.base import TILE_ROWS

SWIGLU_TILES = 4  # with this many, a thread block can round Q8_0's blocks of 32 outputs itself
# Every thread block of a down matmul may round its tokens again, which pays only up to this many.
MOST_ROUNDED_TOKENS = 64
_UNCROWDED_TOKENS = 32  # up to here, so few experts are in use that their thread blocks can be large
# For the gate and up matrices of 5 to 8 rows of the 30B shape. With so few experts in use, large thread
# blocks whose warps take two units each end sooner than many small ones.
_TWO_ROUNDS = SplitK(
    group_size=MMA_TOKENS, tiles=4, warps=16, depth=1, resident_blocks=2, input_path=InputPath.COPIED
)
_TWO_ROUNDS_TOKENS, _TWO_ROUNDS_SLICES = range(33, 65), 8
# For experts whose first choices do not fit. The last one fits every GPU.
_SMALLER = (Tiled(warp_tiles=2, group_size=32), Tiled(warp_tiles=1, group_size=32))
_DENSE_TILINGS = (
    # A thread block that has a multiprocessor to itself needs a deep pipeline.
    Tiled(warp_tiles=1, group_size=32, stages=5),
    Tiled(warp_tiles=2, group_size=32, stages=3),
    Tiled(warp_tiles=1, group_size=16, stages=3, resident_blocks=3),
    *(Tiled(warp_tiles=1, group_size=size, resident_blocks=3) for size in (32, 64)),
    *(Tiled(warp_tiles=2, group_size=size, resident_blocks=2) for size in (24, 32, 48, 64)),
)
# The costs of the tiled kernel, in units of one warp's product of a tile and 8 tokens.
_LOAD_COST = 1  # of a thread block's copies
_WAVE_COST = 6  # of the latency that the blocks of one wave share

_UNIT_REGISTERS = 40  # a lane holds an 8-bit unit in this many, and a 16-bit one in twice as many
_RESIDENT_WARPS = {1: 24, 2: 16}  # by how many times that a lane holds; with more, 8
_SHORT_ROWS = 2048  # up to here, a matrix has no more tiles than an H200 has multiprocessors
_TALL_ROWS = 16384  # from here on, a matrix fills the GPU even with several tiles a block
_PAIRED_ROWS = 10240  # and from here on with two, for one token
_NARROW_SLICES = 16  # up to here, one round of warps covers a tile
_FEW_EXPERT_TOKENS = 4  # up to this average, an expert's tokens nearly always fit one mma
_SMALL_OUTPUTS = 1 << 17  # up to this many results, the tiled kernel has too few blocks


@cache
def choose_tiling(shape: MatrixShape, tokens: int, swiglu: bool, architecture: Architecture) -> Tiling:
    """`tokens` counts a token once for each of its experts."""
    shared_limit = architecture.shared_limit - STATIC_SHARED_BYTES
    multiprocessors = architecture.multiprocessors
    ranked: list[Tiling]
    if architecture.has_wgmma and shape.format.has_wgmma and not _suits_split_k(shape, tokens):
        ranked = [choose_wgmma(shape, tokens, swiglu, multiprocessors), *_SMALLER]
    elif shape.experts:
        ranked = [*_for_experts(shape, tokens, swiglu), *_SMALLER]
    else:
        ranked = _for_dense(shape, tokens, swiglu, shared_limit, multiprocessors)
    return next(tiling for tiling in ranked if fits(tiling, shape, swiglu, architecture))


def _for_dense(
    shape: MatrixShape, tokens: int, swiglu: bool, shared_limit: int, multiprocessors: int
) -> list[Tiling]:
    tiled = [
        _shortened(tiling, shape, shared_limit)
        for tiling in _DENSE_TILINGS
        if tiling.warp_tiles == 1 or tiling.group_size <= shape.format.widest_group
    ]
    tiled.sort(key=lambda tiling: _cost(tiling, shape, tokens, shared_limit, multiprocessors))
    ranked = _for_few_tokens(shape, tokens, swiglu, multiprocessors)
    if shape.format.unpacks and (own := for_stored_dense(shape, tokens)):
        ranked.insert(0 if beats_split_k(shape, tokens) else len(ranked), own)
    return [*ranked, *tiled]


def _suits_split_k(shape: MatrixShape, tokens: int) -> bool:
    """Whether it beats wgmma, whose thread blocks take their steps one after another."""
    if shape.experts:
        return tokens <= max(_FEW_EXPERT_TOKENS * shape.experts, MMA_TOKENS)
    is_small = slices(shape.columns) <= _NARROW_SLICES and shape.rows <= _SHORT_ROWS
    return tokens <= (32 if is_small else MMA_TOKENS)


def may_leave_unrounded(format: InputFormat) -> bool:
    """Whether some of SwiGLU's tilings hold less than a block of this format."""
    return format.block_columns > SWIGLU_TILES * TILE_OUTPUTS


def _shortened(tiling: Tiled, shape: MatrixShape, shared_limit: int) -> Tiled:
    while tiling.stages > 2 and tiling.shared_bytes(shape, False) > shared_limit:
        tiling = replace(tiling, stages=tiling.stages - 1)
    return tiling


def _cost(tiling: Tiled, shape: MatrixShape, tokens: int, shared_limit: int, multiprocessors: int) -> float:
    """The time of the busiest multiprocessor."""
    at_once = max(min(tiling.resident_blocks, shared_limit // tiling.shared_bytes(shape, False)), 1)
    # Blocks start wherever the previous kernel ends first, so even a few fill some multiprocessor.
    blocks = max(ceil_div(count_jobs(tiling, shape, tokens), multiprocessors), at_once)
    block_cost = tiling.warp_tiles * tiling.group_size // MMA_TOKENS + _LOAD_COST
    return blocks * block_cost + ceil_div(blocks, at_once) * _WAVE_COST


def _split_k(shape: MatrixShape, *, group_size: int, tiles: int, most_warps: int, depth: int = 2) -> SplitK:
    """As many blocks share a multiprocessor as the registers for their weights allow."""
    units = tiles * slices(shape.columns)
    rounds = ceil_div(units, most_warps)
    warps = ceil_div(units, rounds)
    unit_weight = ceil_div(shape.format.unit_bytes, _UNIT_REGISTERS * 4 * WARP_LANES)
    if shape.format.unpacks and group_size > MMA_TOKENS:
        unit_weight += 1  # it stays unpacked for several products
    depth = min(rounds, ceil_div(depth, unit_weight))
    return SplitK(
        group_size=MMA_TOKENS if group_size == 1 and not shape.format.has_dp4a else group_size,
        tiles=tiles,
        warps=warps,
        depth=depth,
        resident_blocks=max(_RESIDENT_WARPS.get(depth * unit_weight, 8) // warps, 1),
    )


@cache
def choose_one_row_tiling(shape: MatrixShape, top_k: int, mixes: bool, multiprocessors: int) -> SplitK:
    """For a row's experts. A thread block takes one of them or, if it `mixes`, all.

    Every block has the same work to do before it can multiply, so they should all run at once.
    """
    total, across = shape.padded_rows // TILE_ROWS, 1 if mixes else top_k
    # Experts load only once the routing is known. Smaller blocks then let the next kernel start sooner.
    resident_blocks = 2 if across > 1 else 1
    fewest = min(ceil_div(total * across, multiprocessors * resident_blocks), total)
    tiles = next(tiles for tiles in range(fewest, total + 1) if total % tiles == 0)
    units = tiles * slices(shape.columns) * (top_k if mixes else 1)
    warps = (
        units if mixes and units <= _RESIDENT_WARPS[1] else min(units, _RESIDENT_WARPS[2] // resident_blocks)
    )
    depth = min(ceil_div(units, warps), 2)
    crowded = _RESIDENT_WARPS[1] // resident_blocks
    if shape.format.unpacks and not mixes and units == 2 * crowded:
        warps, depth = crowded, 1  # unpacking gains from more warps, if they still all take two rounds
    return SplitK(group_size=1, tiles=tiles, warps=warps, depth=depth, resident_blocks=resident_blocks)


def _for_few_tokens(shape: MatrixShape, tokens: int, swiglu: bool, multiprocessors: int) -> list[Tiling]:
    """The split-K tilings that beat the tiled kernel on a dense matrix, best first."""
    group_size = 1 if tokens == 1 else MMA_TOKENS
    if swiglu or shape.rows > _TALL_ROWS:
        tall = _split_k(shape, group_size=group_size, tiles=SWIGLU_TILES, most_warps=8)
        return [tall] if tokens <= MMA_TOKENS else []
    narrow = slices(shape.columns) <= _NARROW_SLICES
    if tokens == 1 and shape.rows > _PAIRED_ROWS and slices(shape.columns) <= 8:
        return [replace(_split_k(shape, group_size=group_size, tiles=2, most_warps=16), resident_blocks=2)]
    if tokens <= MMA_TOKENS:
        # Every block reads all the tokens, so a few tokens want at most one block a multiprocessor.
        if tokens == 1 or not narrow or shape.rows <= _SHORT_ROWS:
            tiles = 1
        else:
            tiles = 2 if shape.rows <= 2 * _SHORT_ROWS else 4
        return [_split_k(shape, group_size=group_size, tiles=tiles, most_warps=16)]
    if tokens * shape.rows <= _SMALL_OUTPUTS // 8:
        return [_split_k(shape, group_size=MMA_TOKENS, tiles=1, most_warps=16)]
    sharing = replace(_split_k(shape, group_size=16, tiles=4, most_warps=16), input_path=InputPath.COPIED)
    waves = 2 if shape.format.unpacks and shape.rows <= _SHORT_ROWS else 1
    fills_gpu = multiprocessors // 2 < count_jobs(sharing, shape, tokens) <= waves * multiprocessors
    ranked: list[Tiling] = [sharing] if narrow and fills_gpu else []
    if shape.rows <= 2 * _SHORT_ROWS and tokens * shape.rows <= _SMALL_OUTPUTS:
        ranked.append(replace(_split_k(shape, group_size=32, tiles=1, most_warps=16), depth=1))
    return ranked


def _for_experts(shape: MatrixShape, tokens: int, swiglu: bool) -> list[Tiling]:
    """By how many tokens an expert has on average."""
    if tokens <= MMA_TOKENS:
        return [_split_k(shape, group_size=1, tiles=SWIGLU_TILES, most_warps=8 if swiglu else 12)]
    if shape.format.unpacks:
        return [for_stored_experts(shape, tokens, swiglu)]
    if may_leave_unrounded(shape.format.inputs) and tokens <= _FEW_EXPERT_TOKENS * shape.experts:
        return _for_unrounded_experts(shape, tokens, swiglu)
    if tokens <= shape.experts and swiglu:
        return [_split_k(shape, group_size=MMA_TOKENS, tiles=SWIGLU_TILES, most_warps=4, depth=4)]
    if tokens <= shape.experts:
        return [_split_k(shape, group_size=MMA_TOKENS, tiles=4 if tokens <= 64 else 8, most_warps=8)]
    if tokens <= _FEW_EXPERT_TOKENS * shape.experts:
        plain = _split_k(shape, group_size=MMA_TOKENS, tiles=SWIGLU_TILES if swiglu else 8, most_warps=8)
        return [replace(plain, input_path=InputPath.COPIED), plain]
    group_size, most_steps = (32, 12) if tokens <= 24 * shape.experts else (shape.format.widest_group, 6)
    return [in_passes(Tiled(warp_tiles=2, group_size=group_size, resident_blocks=2), shape, most_steps)]


def _for_unrounded_experts(shape: MatrixShape, tokens: int, swiglu: bool) -> list[Tiling]:
    """SwiGLU's blocks need not round, so all can be small, and many share a multiprocessor."""
    tiles = 2 if swiglu else 4
    small = _split_k(shape, group_size=MMA_TOKENS, tiles=tiles, most_warps=8)
    warps = min(small.warps, tiles * slices(shape.columns) // 2)  # so that each has two units or more
    crowded = replace(
        small, warps=warps, depth=1, resident_blocks=32 // max(warps, 4), input_path=InputPath.COPIED
    )
    if swiglu and tokens in _TWO_ROUNDS_TOKENS and slices(shape.columns) == _TWO_ROUNDS_SLICES:
        return [_TWO_ROUNDS, small]
    if tokens > shape.experts // 2 or (tokens > _UNCROWDED_TOKENS and not swiglu):
        return [crowded, small]
    return [small if swiglu else _split_k(shape, group_size=MMA_TOKENS, tiles=8, most_warps=8)]
