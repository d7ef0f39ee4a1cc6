"""A tensor as it lies in a mapped file."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Gives the float32 values of a range of rows: of one expert, if the tensor stacks several.
Decoder = Callable[[int | None, slice], NDArray[np.float32]]

_CHUNK_VALUES = 1 << 20
_MAX_FLOAT32_VALUES = 1 << 28  # a larger matrix is decoded to float16, to bound host memory


@dataclass(frozen=True)
class StoredTensor:
    """Rows are rows in every format, so experts and fused halves are slices of `array`."""

    file: Path
    shape: tuple[int, ...]
    array: NDArray[Any]  # as `shape`, but the last axis counts blocks in a block format
    decode: Decoder | None = None  # for all but floats and Q8_0
    block_type: str | None = None  # GGUF's name for a type that has a decoder
    # Copies a range of rows as a GGUF would store them, if `array` does not hold them so.
    gather: Callable[[int | None, slice], NDArray[Any]] | None = None

    def rows(
        self, start: int, count: int, expert: int | None = None, as_stored: bool = False
    ) -> NDArray[Any]:
        """A view of the file, where that will do. A format with a decoder is decoded, unless `as_stored`."""
        if self.decode is None or as_stored:
            span = slice(start, start + count)
            if self.gather:
                return self.gather(expert, span)
            return (self.array if expert is None else self.array[expert])[span]
        columns = self.shape[-1]
        dtype = np.float32 if count * columns <= _MAX_FLOAT32_VALUES else np.float16
        values = np.empty((count, columns), dtype)
        step = max(1, _CHUNK_VALUES // columns)
        for first in range(0, count, step):
            last = min(first + step, count)
            values[first:last] = self.decode(expert, slice(start + first, start + last))
        return values


Tensors = dict[str, StoredTensor]  # by their names in the files
