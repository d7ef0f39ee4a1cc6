"""A model's weights on the device."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from cudarun.cuda.driver.device import Allocate, Buffer, Device
from cudarun.cuda.driver.launch import Kernels
from cudarun.cuda.launchers.layout import MatrixShape, PackedMatrix, Stack, padded
from cudarun.cuda.launchers.packing import Packer
from cudarun.errors import CheckpointError
from cudarun.model.config import ModelConfig, Weights
from cudarun.model.formats import WeightFormat
from cudarun.model.formats.q8_0 import quantize_q8_0
from cudarun.model.formats.stored import interleave_formats, share_inputs
from cudarun.model.tensors import Matrix, TensorKey, TensorSpec, holds_floats, to_float32
from cudarun.protocol import Floats, RunnerOptions

_READER_THREADS = 8  # quantised types that are converted are slow to decode

ReadFloats = Callable[[str], Floats]  # a float32 tensor of the same layer, by name
TrackLayers = Callable[[Sequence[int]], Iterable[int]]  # yields the layers, and may show how far it has come


def pad_columns(values: Floats) -> Floats:
    columns = values.shape[-1]
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, padded(columns) - columns)])


def shared_name(name: str) -> str:
    """The shared expert's tensor that matches this one of the other experts."""
    return f"shared_{name}"


class Place(NamedTuple):
    """Row r of a tensor lies on row offset + r * stride of one of the target's experts."""

    target: PackedMatrix
    offset: int
    stride: int
    expert: int  # 0 in a dense matrix


@dataclass(frozen=True)
class _MatrixLoad:
    """Row r of each tensor goes to row offset + r * stride of the target."""

    target: PackedMatrix
    tensors: list[TensorKey]  # one for each of its experts, or just one
    offset: int
    stride: int


@dataclass(frozen=True, eq=False)
class _FloatsLoad:
    target: Buffer
    values: Callable[[ReadFloats], Floats]


class DeviceWeights:
    """Blocks ask it for a place for each of their weights. `load` then fills them all."""

    def __init__(self, config: ModelConfig, options: RunnerOptions, allocate: Allocate) -> None:
        self._config, self._options, self._allocate = config, options, allocate
        self._loads: dict[int | None, list[_MatrixLoad | _FloatsLoad]] = defaultdict(list)
        # A buffer of floats may be worked out from several tensors, of which an update brings only some.
        self._floats: dict[TensorKey, Floats] = {}
        self._made_from: dict[TensorKey, set[_FloatsLoad]] = defaultdict(set)

    def matrix(
        self, layer: int | None, stage: str, name: str, alternating_with: str | None, with_shared: bool
    ) -> PackedMatrix:
        """One tensor, or two whose rows are interleaved. It adds their bias, if the layer has one."""
        format = self._options.format_of(name, layer)
        if alternating_with is None:
            return self._fuse(layer, stage, [name], format, interleaved=False, with_shared=with_shared)
        format = interleave_formats(format, self._options.format_of(alternating_with, layer))
        return self._fuse(
            layer, stage, [name, alternating_with], format, interleaved=True, with_shared=with_shared
        )

    def stack(self, layer: int | None, stage: str, names: Sequence[str]) -> Stack:
        """Tensors one below the other. Neighbours that have the same format become one matrix.

        Their biases are left to the kernel that reads the result.
        """
        formats = share_inputs([self._options.format_of(name, layer) for name in names])
        runs = itertools.groupby(names, dict(zip(names, formats, strict=True)).__getitem__)
        stack = tuple(
            self._fuse(layer, stage, list(run), format, interleaved=False, takes_bias=False)
            for format, run in runs
        )
        if len(stack) > 1 and any(matrix.shape.rows % 2 for matrix in stack):
            raise CheckpointError(
                f"in layer {layer}, {', '.join(names)} differ in type, which the kernels allow only with "
                "even numbers of rows; load it with weights='q8_0'"
            )
        return stack

    def _fuse(
        self,
        layer: int | None,
        stage: str,
        names: Sequence[str],
        format: WeightFormat,
        interleaved: bool,
        with_shared: bool = False,
        takes_bias: bool = True,
    ) -> PackedMatrix:
        specs: dict[str, TensorSpec] = {tensor.name: tensor for tensor in self._config.tensors(layer)}
        heights, first = [specs[name].shape[0] for name in names], specs[names[0]]
        bias = f"{'_'.join(names)}_bias"
        biased = takes_bias and bias in specs
        shape = MatrixShape(format, sum(heights), first.shape[1], first.experts + with_shared, biased)
        target = PackedMatrix(stage, shape, self._allocate(shape.nbytes))
        if biased:
            padding = [(0, 0), (0, shape.padded_rows - shape.rows)]
            biases = target.buffer.region(shape.nbytes - shape.bias_bytes)
            self._loads[layer].append(
                _FloatsLoad(biases, lambda read: np.pad(np.atleast_2d(read(bias)), padding))
            )
        for index, name in enumerate(names):
            offset, stride = (index, len(names)) if interleaved else (sum(heights[:index]), 1)
            tensors = [TensorKey(name, layer, expert) for expert in range(first.experts) or [None]]
            if with_shared:
                tensors.append(TensorKey(shared_name(name), layer))
            self._loads[layer].append(_MatrixLoad(target, tensors, offset, stride))
        return target

    def floats(self, layer: int | None, count: int, values: Callable[[ReadFloats], Floats]) -> Buffer:
        """Room for `count` floats, which start with what `values` works out. The rest are zero."""
        target = self._allocate(4 * count)
        self._loads[layer].append(_FloatsLoad(target, values))
        return target

    def load(self, kernels: Kernels, source: Weights, progress: TrackLayers) -> None:
        packer = Packer(kernels)
        with ThreadPoolExecutor(_READER_THREADS) as readers:
            self._load_layer(kernels, packer, readers, source, None)
            for layer in progress(range(len(self._config.layers))):
                self._load_layer(kernels, packer, readers, source, layer)

    def _load_layer(
        self, kernels: Kernels, packer: Packer, readers: Executor, source: Weights, layer: int | None
    ) -> None:
        for load in self._loads[layer]:
            if isinstance(load, _FloatsLoad):
                kernels.device.upload(
                    load.target, load.values(partial(self._read_floats, source, layer, load))
                )
            else:
                matrices = readers.map(partial(self._read, source, load.target.shape.format), load.tensors)
                packer.fill(load.target, matrices, load.offset, load.stride)

    def _read(self, source: Weights, format: WeightFormat, tensor: TensorKey) -> Matrix:
        matrix = source.matrix(*tensor, as_stored=(tensor.name, tensor.layer) in self._options.stored)
        if len(format.keeps) > 1 and holds_floats(matrix):
            return quantize_q8_0(to_float32(matrix))  # a format of two types takes only blocks
        return matrix

    def _read_floats(self, source: Weights, layer: int | None, load: _FloatsLoad, name: str) -> Floats:
        key = TensorKey(name, layer)
        self._floats[key] = source.floats(name, layer)
        self._made_from[key].add(load)
        return self._floats[key]

    def replace_floats(self, device: Device, key: TensorKey, values: Floats) -> None:
        """Works out again every buffer that has taken in this tensor."""
        self._floats[key] = values
        for load in self._made_from[key]:
            device.upload(load.target, load.values(lambda name: self._floats[TensorKey(name, key.layer)]))

    def place_of(self, key: TensorKey) -> Place:
        for load in self._loads[key.layer]:
            if isinstance(load, _MatrixLoad):
                # A shared expert that has joined the others is the last.
                for expert in (key.expert or 0, len(load.tensors) - 1):
                    if load.tensors[expert : expert + 1] == [key]:
                        return Place(load.target, load.offset, load.stride, expert)
        raise KeyError(key)
