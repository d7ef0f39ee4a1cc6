"""Moves checkpoint matrices to the device, in the order that the matmul kernels read, and rounds inputs."""

from collections.abc import Iterable, Iterator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.driver.launch import Kernels, ceil_div
from cudarun.cuda.launchers.layout import WARP_LANES, Inputs, PackedMatrix, Rows, slices, struct_of
from cudarun.model.formats import WeightFormat
from cudarun.model.tensors import Q8_0, Matrix, RandomMatrix, holds_floats

# pack.cu's kSource
_SOURCES = {np.dtype(np.float32): 0, np.dtype(np.float16): 1, np.dtype(ml_dtypes.bfloat16): 2, Q8_0: 3}
_RANDOM = 4
_KEPT = 5
_PACK_WARPS = 8


def round_inputs(
    kernels: Kernels, target: Inputs, values: Buffer, columns: int, rows: Rows, fan_out: int = 1
) -> None:
    """From float32 [rows x fan_out, padded(columns)]."""
    kernels.launch(
        "pack_inputs",
        {
            "Inputs": struct_of(target.format),
            "kSlices": slices(columns),
            "kFanOut": fan_out,
            "kWarps": _PACK_WARPS,
        },
        (ceil_div(rows.capacity * fan_out * slices(columns), _PACK_WARPS), 1),
        _PACK_WARPS * WARP_LANES,
        *(target.buffer, values, rows.count),
    )


def _source_kind(source: NDArray[Any], format: WeightFormat) -> int:
    return _KEPT if format.keeps and not holds_floats(source) else _SOURCES[source.dtype]


class Packer:
    """Streams matrices through one staging buffer on the device."""

    def __init__(self, kernels: Kernels, staging_bytes: int = 64 << 20) -> None:
        self._kernels = kernels
        self._staging = kernels.device.allocate(staging_bytes)

    def fill(self, target: PackedMatrix, sources: Iterable[Matrix], offset: int = 0, stride: int = 1) -> None:
        """Puts row r of each expert's source (one if dense) on row offset + r * stride of the target."""
        shape = target.shape

        def pack(kind: int, first: int, count: int, rows: int, seed: int = 0, std: float = 0.0) -> None:
            self._kernels.launch(
                "pack",
                {"Weights": struct_of(shape.format), "kSource": kind, "kWarps": _PACK_WARPS},
                (ceil_div(count, _PACK_WARPS), slices(shape.columns)),
                _PACK_WARPS * WARP_LANES,
                *(target.buffer, self._staging, first, count, rows, shape.columns),
                *(shape.padded_rows, offset, stride, seed, std),
                overlap=False,
            )

        first = 0
        for rows, pieces in self._batches(sources):
            if isinstance(pieces, RandomMatrix):
                count = rows
                pack(_RANDOM, first, count, rows, pieces.seed % 2**31, float(pieces.std))
            else:
                count = sum(map(len, pieces))
                self._kernels.device.upload(self._staging, *pieces)
                pack(_source_kind(pieces[0], shape.format), first, count, rows)
            first += count

    def _batches(self, sources: Iterable[Matrix]) -> Iterator[tuple[int, list[NDArray[Any]] | RandomMatrix]]:
        """Cuts and joins the sources into runs of rows that fit the staging buffer."""
        batch: list[NDArray[Any]] = []
        used = rows = 0
        for source in sources:
            rows = source.shape[0]
            if isinstance(source, RandomMatrix):
                yield rows, source
                continue
            step = self._staging.nbytes // source[0].nbytes
            for first in range(0, rows, step):
                piece = source[first : first + step]
                if batch and (used + piece.nbytes > self._staging.nbytes or piece.dtype != batch[0].dtype):
                    yield rows, batch
                    batch, used = [], 0
                batch.append(piece)
                used += piece.nbytes
        if batch:
            yield rows, batch
