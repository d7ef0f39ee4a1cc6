"""The sizes of what the kernels keep in memory. kernels/format.cuh and kv_cache.cuh define the order."""

from dataclasses import dataclass
from functools import cached_property

from cudarun.cuda.driver.launch import Constants, ceil_div, round_up
from cudarun.protocol import PAGE_TOKENS

TILE_ROWS = 16
SLICE_COLUMNS = 256
ROW_PADDING = 128  # every block shape divides this


def slices(columns: int) -> int:
    return ceil_div(columns, SLICE_COLUMNS)


def padded(columns: int) -> int:
    """The stride of float32 rows."""
    return round_up(columns, SLICE_COLUMNS)


@dataclass(frozen=True)
class Format:
    """How weights and matmul inputs are stored."""

    bf16: bool
    unit_bytes: int  # of a weight tile's slice
    input_bytes: int  # of a token's slice

    @cached_property
    def constants(self) -> Constants:
        return {"BF16_WEIGHTS": self.bf16}

    def input_row_bytes(self, columns: int) -> int:
        return round_up(slices(columns) * self.input_bytes, 128)


FORMATS = {"q8_0": Format(False, 4352, 288), "bf16": Format(True, 8192, 512)}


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

    @property
    def fills_blocks(self) -> bool:
        """Whether each head can be quantised alone: no block of 32 outputs spans two, or is padding."""
        return self.size % 32 == 0 and self.columns % SLICE_COLUMNS == 0

    @property
    def qkv_columns(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.size

    @property
    def padded_size(self) -> int:
        return round_up(self.size, 32)

    @property
    def tile_bytes(self) -> int:
        """One KV head of one layer of one page."""
        elements = self.padded_size + self.size
        return PAGE_TOKENS * (elements + 4 if self.int8_cache else 2 * elements)

    @cached_property
    def constants(self) -> Constants:
        return {
            "INT8_CACHE": self.int8_cache,
            "kHeads": self.heads,
            "kKvHeads": self.kv_heads,
            "HEAD_SIZE": self.size,
        }

    @cached_property
    def rope_constants(self) -> Constants:
        width = padded(self.qkv_columns)
        return {**self.constants, "kQkNorm": self.qk_norm, "kQkvBias": self.qkv_bias, "kQkvWidth": width}
