"""The shapes of attention's thread blocks. Every choice gives the same bits."""

from functools import cache
from typing import NamedTuple

from cudarun.cuda.driver.device import Architecture
from cudarun.cuda.launchers.heads import CHUNK_PAGES, CHUNK_TOKENS, Heads
from cudarun.cuda.launchers.layout import STATIC_SHARED_BYTES
from cudarun.errors import DeviceError

_WARP_QUERIES = 16
_SPAN_TILES = CHUNK_PAGES // 2
_PREFILL_WARPS = (8, 4, 2)
_FEWEST_PREFILL_STAGES = 2
_MOST_PREFILL_STAGES = 6  # the keys and values of three spans, or two of a wide head

# Of attention_decode.cu's shared memory:
_MOST_ROW_PADDING = 32  # the 16-bit elements that follow a query head's row
_RESULT_EXTRAS = 10  # the floats that go with a head's outputs: padding, its maximum and its sum
_SOFTMAX_BYTES = 1536  # for the maxima, the sums and the barriers


class PrefillTiling(NamedTuple):
    """The shape of attention_prefill.cu's thread blocks."""

    warps: int
    stages: int
    shared_bytes: int
    item_blocks: int  # a pair of blocks reads the cache once for both

    @property
    def item_queries(self) -> int:
        return self.item_blocks * self.warps * _WARP_QUERIES


def choose_prefill_tiling(heads: Heads, architecture: Architecture) -> PrefillTiling:
    """Where the queries of a wide head would leave too few stages, a thread block takes fewer."""
    room, stage_bytes = architecture.shared_limit - STATIC_SHARED_BYTES, _SPAN_TILES * heads.key_tile_bytes
    warp_bytes = _WARP_QUERIES * heads.padded_size * 2
    warps = next(
        warps for warps in _PREFILL_WARPS if warps * warp_bytes + _FEWEST_PREFILL_STAGES * stage_bytes <= room
    )
    stages = min((room - warps * warp_bytes) // stage_bytes, _MOST_PREFILL_STAGES)
    item_blocks = 2 if heads.uses_wgmma(architecture) and heads.bands == 1 else 1
    return PrefillTiling(warps, stages, warps * warp_bytes + stages * stage_bytes, item_blocks)


class DecodeTiling(NamedTuple):
    """The shape of attention_decode.cu's thread blocks."""

    stages: int
    resident_blocks: int
    shared_bytes: int
    warps: int = 2 * CHUNK_PAGES


def _decode_bytes(heads: Heads, stages: int) -> int:
    """At least the size of the kernel's struct Shared."""
    queries = 2 * (heads.padded_size + _MOST_ROW_PADDING)
    results = 4 * (heads.size // heads.bands + _RESULT_EXTRAS)
    prepared = heads.group * max(queries, results) + 4 * heads.padded_size
    weights = heads.group * 2 * (CHUNK_TOKENS + _MOST_ROW_PADDING)
    return stages * CHUNK_TOKENS * heads.band_bytes + 2 * prepared + weights + _SOFTMAX_BYTES


@cache
def choose_decode_tiling(heads: Heads, architecture: Architecture) -> DecodeTiling:
    """A third stage would gain nothing, and take from the L1 of the kernels that start beside this one."""
    room = architecture.shared_limit - STATIC_SHARED_BYTES
    stages = 2 if _decode_bytes(heads, 2) <= room else 1
    shared_bytes = _decode_bytes(heads, stages)
    if shared_bytes > architecture.shared_limit:
        raise DeviceError(
            f"{heads.group} query heads of {heads.size} for each KV head need {shared_bytes:,} bytes of "
            f"shared memory, and this GPU has {architecture.shared_limit:,}; use kv_cache='int8'"
        )
    resident_blocks = 2 if 2 * (shared_bytes + STATIC_SHARED_BYTES) <= room and heads.bands == 1 else 1
    return DecodeTiling(stages, resident_blocks, shared_bytes)
