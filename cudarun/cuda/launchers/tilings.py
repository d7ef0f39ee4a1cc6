"""The matmul kernels, each with the shape of its thread blocks."""

from dataclasses import dataclass, replace
from enum import IntEnum

from cudarun.cuda.driver.device import Architecture
from cudarun.cuda.driver.launch import Constants, ceil_div, round_up
from cudarun.cuda.launchers.layout import STATIC_SHARED_BYTES, WARP_LANES, WORD_BYTES, MatrixShape, slices
from cudarun.model.formats import InputFormat
from cudarun.model.formats.base import TILE_ROWS

MMA_TOKENS = 8  # of one mma.sync
TEAM_WARPS = 4  # of one wgmma
TILE_OUTPUTS = TILE_ROWS // 2  # of SwiGLU, whose rows come in pairs
_BARRIER_BYTES = 8


def _staged_bytes(tokens: int, tiles: int) -> int:
    """Results on their way to being rounded or stored. See writer.cuh and wgmma_results.cuh."""
    return tokens * (tiles * TILE_OUTPUTS * 4 + WORD_BYTES)


def _odd_words(nbytes: int) -> int:
    """A stride that spreads rows over the banks of shared memory."""
    return nbytes | WORD_BYTES


class InputPath(IntEnum):
    """See split_k.cuh."""

    IN_PLACE = 0
    COPIED = 1
    ROUNDED = 2


@dataclass(frozen=True, kw_only=True)
class SplitK:
    """See split_k.cuh. A group of one token is gemv_dp4a.cu, and a larger one gemm_split_k.cu."""

    group_size: int
    tiles: int
    warps: int
    depth: int  # how many units a warp has in flight
    resident_blocks: int = 1
    input_path: InputPath = InputPath.IN_PLACE

    @property
    def kernel(self) -> str:
        return "gemv_dp4a" if self.group_size == 1 else "gemm_split_k"

    @property
    def tiles_at_once(self) -> int:
        return self.tiles

    @property
    def constants(self) -> Constants:
        return {
            "kTiles": self.tiles,
            "kWarps": self.warps,
            "kDepth": self.depth,
            "kInputPath": self.input_path,
        }

    def shared_bytes(self, shape: MatrixShape, rounds: bool) -> int:
        """Every unit's terms, perhaps the inputs, and if it `rounds` SwiGLU's outputs, those."""
        mmas, row_slices = ceil_div(self.group_size, MMA_TOKENS), slices(shape.columns)
        tokens, lanes = (1, WARP_LANES // 4) if self.group_size == 1 else (mmas * MMA_TOKENS, WARP_LANES)
        terms = mmas * self.tiles * row_slices * shape.format.terms * lanes * WORD_BYTES
        inputs = tokens * _odd_words(row_slices * shape.format.inputs.slice_bytes)
        shares_inputs = self.input_path != InputPath.IN_PLACE
        return terms + inputs * shares_inputs + _staged_bytes(mmas * MMA_TOKENS, self.tiles) * rounds


@dataclass(frozen=True, kw_only=True)
class Tiled:
    """See gemm_tiled.cu."""

    group_size: int
    warp_tiles: int
    stages: int = 2
    resident_blocks: int = 1
    passes: int = 1
    in_bulk: bool = False  # how Hopper copies the weights
    kernel = "gemm_tiled"
    warps = 4

    @property
    def tiles_at_once(self) -> int:
        return self.warps * self.warp_tiles

    @property
    def tiles(self) -> int:
        return self.tiles_at_once * self.passes

    @property
    def constants(self) -> Constants:
        return {
            "kWarps": self.warps,
            "kWarpTiles": self.warp_tiles,
            "kStages": self.stages,
            "kPasses": self.passes,
            "COPIES_IN_BULK": self.in_bulk,
        }

    def shared_bytes(self, shape: MatrixShape, rounds: bool) -> int:
        """SwiGLU's outputs reuse a stage."""
        inputs = self.group_size * _odd_words(shape.format.inputs.slice_bytes)
        return self.stages * (self.tiles_at_once * shape.format.unit_bytes + inputs)


@dataclass(frozen=True, kw_only=True)
class Wgmma:
    """See gemm_wgmma.cu. Its thread blocks stay, and take one job after another."""

    group_size: int
    teams: int
    warp_tiles: int
    stages: int
    resident_blocks: int = 1
    steps_at_once: int = 1
    claims_jobs: bool = False  # otherwise the blocks take them in turn
    stages_results: bool = False  # of a whole job; see wgmma_results.cuh
    kernel = "gemm_wgmma"

    @property
    def warps(self) -> int:
        return (self.teams + 1) * TEAM_WARPS

    @property
    def tiles(self) -> int:
        return self.teams * TEAM_WARPS * self.warp_tiles

    @property
    def tiles_at_once(self) -> int:
        return self.tiles

    @property
    def constants(self) -> Constants:
        return {
            "kTeams": self.teams,
            "kWarpTiles": self.warp_tiles,
            "kStages": self.stages,
            "kStepsAtOnce": self.steps_at_once,
            "kClaimsJobs": self.claims_jobs,
            "kStagesResults": self.stages_results,
        }

    def shared_bytes(self, shape: MatrixShape, rounds: bool) -> int:
        """The size of the kernel's struct Shared."""
        block_columns = shape.format.inputs.block_columns
        weights = self.tiles * shape.format.unit_bytes // 2
        tokens = self.group_size * block_columns + max(self.group_size, 16) * 4
        job = WORD_BYTES + self.group_size * 4
        jobs = ceil_div(self.stages, 2 * slices(shape.columns)) + 3
        staged_tokens = self.group_size if self.stages_results else min(self.group_size, 32) * rounds
        staged = _staged_bytes(staged_tokens, self.tiles) or WORD_BYTES
        barriers = round_up((2 * self.stages + jobs + 2) * _BARRIER_BYTES, WORD_BYTES)
        return self.stages * (weights + tokens) + jobs * job + staged + barriers


Tiling = SplitK | Tiled | Wgmma


def holds_whole_blocks(tiling: Tiling, format: InputFormat) -> bool:
    """Whether a thread block's SwiGLU outputs are whole blocks of this format, so that it can round them."""
    return tiling.tiles_at_once * TILE_OUTPUTS % format.block_columns == 0


def fits(tiling: Tiling, shape: MatrixShape, swiglu: bool, architecture: Architecture) -> bool:
    return tiling.shared_bytes(shape, swiglu) <= architecture.shared_limit - STATIC_SHARED_BYTES


def count_jobs(tiling: Tiling, shape: MatrixShape, tokens: int) -> int:
    """Of a dense matrix: a job is one thread block's rows for one group of tokens."""
    return row_blocks(tiling, shape) * ceil_div(tokens, tiling.group_size)


def row_blocks(tiling: Tiling, shape: MatrixShape) -> int:
    """How many thread blocks share the matrix's rows, for each group of tokens."""
    return shape.padded_rows // TILE_ROWS // tiling.tiles


def in_passes(tiled: Tiled, shape: MatrixShape, most_steps: int) -> Tiled:
    """A narrow matrix has few steps to a pass, so a block makes several passes to keep its pipeline full."""
    blocks = row_blocks(tiled, shape)
    passes = [
        count for count in (2, 4) if blocks % count == 0 and count * slices(shape.columns) <= most_steps
    ]
    return replace(tiled, passes=max(passes, default=1))
