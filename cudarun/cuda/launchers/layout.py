"""The sizes of rows and matrices on the device. kernels/formats/format.cuh defines their order."""

from dataclasses import dataclass
from functools import cache

from cudarun.cuda.driver.device import Allocate, Buffer
from cudarun.cuda.driver.launch import Struct, ceil_div, round_up
from cudarun.model.formats import InputFormat, WeightFormat
from cudarun.model.formats.base import SLICE_COLUMNS, TILE_ROWS

WARP_LANES = 32
WORD_BYTES = 16  # what one lane loads at a time
LINE_BYTES = 128
ADDRESS_BYTES = 8
STATIC_SHARED_BYTES = 1024  # at most, in a kernel that has dynamic shared memory too
_ROW_PADDING = 128  # the rows of every tiling divide this, or twice it if the format has wgmma


def slices(columns: int) -> int:
    return ceil_div(columns, SLICE_COLUMNS)


def padded(columns: int) -> int:
    """The stride of float32 rows."""
    return round_up(columns, SLICE_COLUMNS)


def input_row_bytes(format: InputFormat, columns: int) -> int:
    return round_up(slices(columns) * format.slice_bytes, LINE_BYTES)


@cache
def struct_of(format: InputFormat | WeightFormat) -> Struct:
    """The format as kernels know it."""
    if isinstance(format, WeightFormat):
        members = {"kUnitWords": format.unit_bytes // WORD_BYTES, "kTerms": format.terms}
    else:
        members = {"kSliceWords": format.slice_bytes // WORD_BYTES, "kBlockColumns": format.block_columns}
    return Struct(format.header, format.struct, tuple(members.items()))


@dataclass(frozen=True)
class Rows:
    """How many rows a kernel works on. Only the capacity shapes a launch, so a graph serves any count."""

    count: Buffer  # int32
    capacity: int


@dataclass(frozen=True)
class Inputs:
    """Rows that are rounded and laid out as a matmul reads them. Their padding is zero."""

    format: InputFormat
    buffer: Buffer

    @classmethod
    def allocate(cls, allocate: Allocate, format: InputFormat, rows: int, columns: int) -> "Inputs":
        return cls(format, allocate(rows * input_row_bytes(format, columns)))


@dataclass(frozen=True)
class MatrixShape:
    format: WeightFormat
    rows: int
    columns: int
    experts: int = 0  # none for a dense matrix
    biased: bool = False  # float32 [experts, padded_rows] follow the weights

    @property
    def padded_rows(self) -> int:
        return round_up(self.rows, _ROW_PADDING * (2 if self.format.has_wgmma else 1))

    @property
    def bias_bytes(self) -> int:
        return 4 * max(self.experts, 1) * self.padded_rows * self.biased

    @property
    def nbytes(self) -> int:
        units = max(self.experts, 1) * self.padded_rows // TILE_ROWS * slices(self.columns)
        return units * self.format.unit_bytes + self.bias_bytes


@dataclass(frozen=True)
class PackedMatrix:
    name: str  # of its stage in a profile
    shape: MatrixShape
    buffer: Buffer  # zeroed before it is filled


# Matrices that multiply the same inputs, and whose results lie side by side in one row.
Stack = tuple[PackedMatrix, ...]
