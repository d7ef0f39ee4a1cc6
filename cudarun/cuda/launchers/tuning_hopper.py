"""The tilings of gemm_wgmma.cu, as measured on Hopper with the matrices of Qwen3-30B-A3B."""

from dataclasses import replace

from cudarun.cuda.driver.launch import ceil_div
from cudarun.cuda.launchers.layout import MatrixShape, slices
from cudarun.cuda.launchers.tilings import Wgmma, count_jobs, holds_whole_blocks

_WIDEST = Wgmma(group_size=128, teams=2, warp_tiles=2, stages=3, claims_jobs=True, stages_results=True)

# Microseconds for one step of one job. Small jobs are less efficient, but share the work more evenly.
_DENSE_STEP_TIMES = {
    Wgmma(group_size=16, teams=1, warp_tiles=1, stages=16, steps_at_once=4): 0.15,
    Wgmma(group_size=32, teams=1, warp_tiles=1, stages=12, steps_at_once=4): 0.19,
    Wgmma(group_size=16, teams=2, warp_tiles=1, stages=10, steps_at_once=4): 0.22,
    Wgmma(group_size=64, teams=1, warp_tiles=1, stages=8, steps_at_once=2): 0.24,
    Wgmma(group_size=64, teams=1, warp_tiles=1, stages=4, steps_at_once=2, resident_blocks=2): 0.38,
    Wgmma(group_size=32, teams=2, warp_tiles=2, stages=4, steps_at_once=2): 0.42,
    Wgmma(group_size=128, teams=2, warp_tiles=1, stages=6): 0.70,
    Wgmma(group_size=64, teams=2, warp_tiles=2, stages=4): 0.76,
    _WIDEST: 1.2,
}
_UNROUNDED_SWIGLU_COST = 1.15  # a factor, for the kernel that then has to round the outputs

# By the most tokens that an expert has on average. Few experts should need a second group.
_EXPERT_TILINGS = {
    10: Wgmma(group_size=16, teams=2, warp_tiles=2, stages=5),
    24: Wgmma(group_size=32, teams=2, warp_tiles=2, stages=4, steps_at_once=2),
    float("inf"): _WIDEST,
}


def choose_wgmma(shape: MatrixShape, tokens: int, swiglu: bool, multiprocessors: int) -> Wgmma:
    def time(tiling: Wgmma) -> float:
        rounds_later = swiglu and not holds_whole_blocks(tiling, shape.format.inputs)
        waves = ceil_div(count_jobs(tiling, shape, tokens), multiprocessors * tiling.resident_blocks)
        return waves * _DENSE_STEP_TIMES[tiling] * (_UNROUNDED_SWIGLU_COST if rounds_later else 1)

    if shape.experts:
        return next(tiling for most, tiling in _EXPERT_TILINGS.items() if tokens <= most * shape.experts)
    # Two blocks on a multiprocessor pay only if their groups are full.
    best = min((t for t in _DENSE_STEP_TIMES if t.resident_blocks == 1 or t.group_size <= tokens), key=time)
    steps = 2 * slices(shape.columns)
    return best if steps % best.steps_at_once == 0 else replace(best, steps_at_once=2)
