"""The sizes of what attention keeps in memory. kernels/attention/kv_cache.cuh defines the order."""

from dataclasses import dataclass
from functools import cached_property

from cudarun.cuda.driver.launch import Constants, round_up
from cudarun.cuda.launchers.layout import padded
from cudarun.model.formats import InputFormat
from cudarun.model.formats.base import SLICE_COLUMNS
from cudarun.protocol import PAGE_TOKENS

CHUNK_PAGES = 4
CHUNK_TOKENS = CHUNK_PAGES * PAGE_TOKENS


@dataclass(frozen=True)
class Heads:
    """The shape of attention, and of its cache."""

    heads: int
    kv_heads: int
    size: int
    int8_cache: bool = False
    qk_norm: bool = False
    qkv_bias: bool = False

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def columns(self) -> int:
        return self.heads * self.size

    def rounds_alone(self, format: InputFormat) -> bool:
        """Whether each head can be rounded on its own: no block of the format spans two, or is padding."""
        return self.size % format.block_columns == 0 and self.columns % SLICE_COLUMNS == 0

    @property
    def partial_bytes(self) -> int:
        """One row's result over some positions: each head's outputs, maximum and sum, in float32."""
        return 4 * (self.columns + 2 * self.heads)

    @property
    def query_bytes(self) -> int:
        """One row's queries, in f16."""
        return 2 * self.heads * self.padded_size

    @property
    def qkv_columns(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.size

    @property
    def padded_size(self) -> int:
        return round_up(self.size, 32)

    @property
    def key_tile_bytes(self) -> int:
        """The keys of one KV head of one page, with an int8 cache's ranges. The values take no more."""
        return PAGE_TOKENS * (self.padded_size + 4 if self.int8_cache else 2 * self.padded_size)

    @property
    def tile_bytes(self) -> int:
        """Those and the values."""
        return self.key_tile_bytes + PAGE_TOKENS * self.size * (1 if self.int8_cache else 2)

    @cached_property
    def constants(self) -> Constants:
        return {
            "INT8_CACHE": self.int8_cache,
            "kHeads": self.heads,
            "kKvHeads": self.kv_heads,
            "HEAD_SIZE": self.size,
            "kPageTokens": PAGE_TOKENS,
            "kChunkTiles": CHUNK_PAGES,
        }

    @cached_property
    def rope_constants(self) -> Constants:
        width = padded(self.qkv_columns)
        return {**self.constants, "kQkNorm": self.qk_norm, "kQkvBias": self.qkv_bias, "kQkvWidth": width}
