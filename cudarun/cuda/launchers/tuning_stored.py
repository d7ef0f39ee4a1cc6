"""The tilings of the stored GGUF types, as measured on an H200 with Q4_K and Q6_K.

Unpacking leaves split-K no registers for units in flight, so the tiled kernel wins even with few tokens.
It then needs more warps on a multiprocessor than the usual tilings give it.
"""

from dataclasses import replace

from cudarun.cuda.launchers.layout import MatrixShape, slices
from cudarun.cuda.launchers.tilings import MMA_TOKENS, Tiled, in_passes

_OF_8 = Tiled(warp_tiles=1, group_size=8, stages=4, resident_blocks=4)
_OF_16 = Tiled(warp_tiles=1, group_size=16, stages=4, resident_blocks=3)
_TALL = Tiled(warp_tiles=2, group_size=16, stages=3, resident_blocks=3)
# For 32 tokens, these are about the heights at which _OF_16, and then _TALL, give each multiprocessor two
# thread blocks or more.
_MIDDLE_ROWS, _TALL_ROWS = 8192, 24576
_HEAD_ROWS = 100_000  # only a vocabulary has more


def _is_heavy(shape: MatrixShape) -> bool:
    """Whether unpacking takes as many registers as Q6_K's."""
    return shape.format.widest_group <= 32


def beats_split_k(shape: MatrixShape, tokens: int) -> bool:
    """Of a dense matrix."""
    return tokens <= MMA_TOKENS and shape.rows > _HEAD_ROWS and slices(shape.columns) > 8


def for_stored_dense(shape: MatrixShape, tokens: int) -> Tiled | None:
    """None where the usual tilings are better."""
    if tokens <= MMA_TOKENS:
        return _OF_8
    if tokens > 32 or shape.rows > _HEAD_ROWS:
        return None
    if shape.rows > _TALL_ROWS:
        return _TALL
    if shape.rows > _MIDDLE_ROWS or slices(shape.columns) <= 8:
        return _OF_16
    return None if _is_heavy(shape) else _OF_8


def for_stored_experts(shape: MatrixShape, tokens: int, swiglu: bool) -> Tiled:
    """By how many tokens an expert has on average."""
    average = tokens / shape.experts
    if average <= 10:
        return replace(_for_few_expert_tokens(shape, average, swiglu), in_bulk=True)
    if average <= 24:
        return in_passes(Tiled(warp_tiles=2, group_size=32, resident_blocks=2), shape, 12)
    if swiglu or _is_heavy(shape):
        return Tiled(warp_tiles=1, group_size=64, resident_blocks=3)
    return Tiled(warp_tiles=2, group_size=48, resident_blocks=2)


def _for_few_expert_tokens(shape: MatrixShape, average: float, swiglu: bool) -> Tiled:
    is_narrow = slices(shape.columns) <= 4
    crowded = replace(_OF_8, stages=3, resident_blocks=5)
    if average <= 2 and is_narrow and not swiglu:
        return in_passes(crowded, shape, 8)
    if average <= 2 and swiglu and slices(shape.columns) <= 8:
        return crowded
    if average <= 4:
        return replace(_OF_8, stages=2, resident_blocks=7) if is_narrow and _is_heavy(shape) else _OF_8
    return _TALL if swiglu else in_passes(replace(_OF_16, resident_blocks=4), shape, 6)
