"""The sizes of what attention keeps in memory. kernels/attention/kv_cache.cuh defines the order."""

from dataclasses import dataclass
from functools import cached_property

from cudarun.cuda.driver.device import Architecture
from cudarun.cuda.driver.launch import Constants, ceil_div, round_up
from cudarun.cuda.launchers.layout import padded
from cudarun.model.formats import InputFormat
from cudarun.model.formats.base import SLICE_COLUMNS
from cudarun.protocol import PAGE_TOKENS

CHUNK_PAGES = 4
CHUNK_TOKENS = CHUNK_PAGES * PAGE_TOKENS
_WIDEST_BAND = 128


def heads_round_alone(heads: int, size: int, format: InputFormat) -> bool:
    """Whether each head can be rounded on its own: no block of the format spans two, or is padding."""
    return size % format.block_columns == 0 and heads * size % SLICE_COLUMNS == 0


@dataclass(frozen=True)
class Heads:
    """The shape of attention, and of its cache."""

    heads: int
    kv_heads: int
    size: int
    int8_cache: bool = False
    qk_norm: bool = False
    qkv_bias: bool = False
    output_gate: bool = False
    unturned: int = 0  # how many of a head's last dimensions RoPE leaves alone
    still_pairs: int = 0  # how many of the last pairs among the others have a frequency of zero
    window: int | None = None
    sinks: bool = False
    values_from_keys: bool = False
    value_norm: bool = False
    f16_qkv: bool = False  # otherwise the QKV matmul gives float32

    def __post_init__(self) -> None:
        assert not (self.output_gate and self.qkv_bias), "the kernels add no bias to a gate"

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def columns(self) -> int:
        return self.heads * self.size

    def rounds_alone(self, format: InputFormat) -> bool:
        return heads_round_alone(self.heads, self.size, format)

    def uses_wgmma(self, architecture: Architecture) -> bool:
        """Whether prefill multiplies with wgmma. The cache is then in the order that wgmma reads."""
        return architecture.has_wgmma and not self.int8_cache and self.size % 64 == 0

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
        return ((1 + self.output_gate) * self.heads + (2 - self.values_from_keys) * self.kv_heads) * self.size

    @property
    def angles(self) -> int:
        """For each position, in RoPE's table."""
        return (self.size - self.unturned) // 2 - self.still_pairs

    @property
    def parameters(self) -> int:
        """The floats that qkv_row.cuh describes."""
        return 2 * self.size + self.sinks * self.heads + self.qkv_columns

    def most_chunks(self, context: int) -> int:
        """That a row sees."""
        chunks = ceil_div(context, CHUNK_TOKENS)
        return min(chunks, ceil_div(self.window - 1, CHUNK_TOKENS) + 1) if self.window else chunks

    @property
    def padded_size(self) -> int:
        return round_up(self.size, 32)

    @property
    def bands(self) -> int:
        """The kernels take a wide head in this many ranges of dimensions."""
        return ceil_div(self.size, _WIDEST_BAND)

    @property
    def band_bytes(self) -> int:
        """One band of one cached key, with its padding."""
        return self.padded_size // self.bands * (1 if self.int8_cache else 2)

    @property
    def key_tile_bytes(self) -> int:
        """A band of one KV head's keys in one page, with an int8 cache's ranges. Values take no more."""
        return PAGE_TOKENS * (self.band_bytes + (4 if self.int8_cache else 0))

    @property
    def tile_bytes(self) -> int:
        """Every band of those, and the values."""
        return self.bands * self.key_tile_bytes + PAGE_TOKENS * self.size * (1 if self.int8_cache else 2)

    @cached_property
    def constants(self) -> Constants:
        return {
            "INT8_CACHE": self.int8_cache,
            "F16_QKV": self.f16_qkv,
            "kHeads": self.heads,
            "kKvHeads": self.kv_heads,
            "HEAD_SIZE": self.size,
            "kBands": self.bands,
            "kOutputGate": self.output_gate,
            "kQkvWidth": padded(self.qkv_columns),
            "kPageTokens": PAGE_TOKENS,
            "kChunkTiles": CHUNK_PAGES,
            "kWindow": self.window or 0,
            "kSinks": self.sinks,
        }

    @cached_property
    def rope_constants(self) -> Constants:
        return {
            **self.constants,
            "kQkNorm": self.qk_norm,
            "kQkvBias": self.qkv_bias,
            "kValuesFromKeys": self.values_from_keys,
            "kValueNorm": self.value_norm,
            "kTurnedPairs": (self.size - self.unturned) // 2,
            "kAngles": self.angles,
        }
