"""Moves checkpoint matrices to the device, in the order that the matmul kernels read, and rounds inputs."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.driver.launch import Kernels, ceil_div
from cudarun.cuda.launchers.layout import WARP_LANES, Inputs, PackedMatrix, Rows, slices, struct_of
from cudarun.dlpack import GpuTensor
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


def memory_of(tensor: GpuTensor) -> Buffer:
    return Buffer(tensor.address, tensor.nbytes, tensor.owner)


def _source_kind(source: NDArray[Any], format: WeightFormat) -> int:
    return _KEPT if format.keeps and not holds_floats(source) else _SOURCES[source.dtype]


class Packer:
    """Row r of each expert's source (one if dense) goes to row offset + r * stride of the target."""

    def __init__(self, kernels: Kernels, staging_bytes: int = 64 << 20) -> None:
        self._kernels, self._staging_bytes = kernels, staging_bytes

    @cached_property
    def _staging(self) -> Buffer:
        return self._kernels.device.allocate(self._staging_bytes)

    def fill(
        self,
        target: PackedMatrix,
        sources: Iterable[Matrix],
        offset: int = 0,
        stride: int = 1,
        first_expert: int = 0,
    ) -> None:
        """Streams matrices from the host through one staging buffer."""
        done = 0
        for rows, pieces in self._batches(sources):
            pack = partial(self._pack, target, offset, stride, rows, first_expert * rows + done)
            if isinstance(pieces, RandomMatrix):
                count = rows
                pack(count, _RANDOM, None, seed=pieces.seed % 2**31, std=float(pieces.std))
            else:
                count = sum(map(len, pieces))
                self._kernels.device.upload(self._staging, *pieces)
                pack(count, _source_kind(pieces[0], target.shape.format), self._staging)
            done += count

    def fill_from_device(
        self,
        target: PackedMatrix,
        source: GpuTensor,
        rows: slice,
        offset: int,
        stride: int,
        first_expert: int,
    ) -> None:
        """Takes `rows` of each matrix of `source`, from where they lie, in one launch."""
        *experts, height, columns = source.shape
        taken = rows.stop - rows.start
        first, count = first_expert * taken, math.prod(experts) * taken
        start = memory_of(source).region(rows.start * columns * source.dtype.itemsize)
        self._pack(
            target, offset, stride, taken, first, count, _SOURCES[source.dtype], start, gap=height - taken
        )

    def _pack(
        self,
        target: PackedMatrix,
        offset: int,
        stride: int,
        rows: int,
        first: int,
        count: int,
        kind: int,
        source: Buffer | None,
        gap: int = 0,
        seed: int = 0,
        std: float = 0.0,
    ) -> None:
        """pack.cu explains the arguments."""
        shape = target.shape
        self._kernels.launch(
            "pack",
            {"Weights": struct_of(shape.format), "kSource": kind, "kWarps": _PACK_WARPS},
            (ceil_div(count, _PACK_WARPS), slices(shape.columns)),
            _PACK_WARPS * WARP_LANES,
            *(target.buffer, source, first, count, rows, shape.columns),
            *(shape.padded_rows, offset, stride, seed, std, gap),
            overlap=False,
        )

    def _batches(self, sources: Iterable[Matrix]) -> Iterator[tuple[int, list[NDArray[Any]] | RandomMatrix]]:
        """Cuts and joins the sources into runs of rows that fit the staging buffer."""
        batch: list[NDArray[Any]] = []
        used = rows = 0
        for source in sources:
            rows = source.shape[0]
            if isinstance(source, RandomMatrix):
                yield rows, source
                continue
            step = self._staging_bytes // source[0].nbytes
            for first in range(0, rows, step):
                piece = source[first : first + step]
                if batch and (used + piece.nbytes > self._staging_bytes or piece.dtype != batch[0].dtype):
                    yield rows, batch
                    batch, used = [], 0
                batch.append(piece)
                used += piece.nbytes
        if batch:
            yield rows, batch
