"""Checkpoint: the tensors that a ModelConfig calls for, found in the files or made up."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudarun.checkpoint.stored import StoredTensor
from cudarun.errors import CheckpointError
from cudarun.model.config import ModelConfig
from cudarun.model.formats import WeightFormat
from cudarun.model.formats.stored import STORED_FORMATS
from cudarun.model.tensors import Q8_0, Matrix, RandomMatrix, TensorKey, TensorSpec, to_float32


class Naming(NamedTuple):
    """How one kind of file names tensors."""

    kind: str  # a field of FileNames
    layer_prefix: str

    def patterns(self, tensor: TensorSpec, layer: int | None) -> list[str]:
        """The tensor's possible names, with {expert} still to fill in."""
        prefix = "" if layer is None else self.layer_prefix.format(layer=layer)
        return [prefix + name for name in getattr(tensor.file_names, self.kind)]


class Location(NamedTuple):
    """Where a tensor lies within a stored one."""

    tensor: StoredTensor
    start: int
    rows: int
    expert: int | None


@dataclass(frozen=True)
class Checkpoint:
    """An opened model. It implements `Weights`, and any number of threads may read from it."""

    name: str
    config: ModelConfig
    sources: Mapping[TensorKey, Location | Matrix] = field(repr=False)
    folder: Path | None = None  # holds the tokenizer's files
    gguf_metadata: Mapping[str, Any] | None = field(default=None, repr=False)
    # The head size, if the stored q and k pair row 2i with 2i + 1 for RoPE.
    interleaved_head_size: int | None = None

    @property
    def converted(self) -> set[tuple[str, int | None]]:
        """The names and layers of the matrices that `matrix` has to decode."""
        return {key for key, tensors in self._stored_matrices.items() if any(t.decode for t in tensors)}

    @property
    def stored_formats(self) -> dict[tuple[str, int | None], WeightFormat]:
        """Those of them that a format can keep instead. All of a layer's experts need the same type."""
        formats = {}
        for key, (first, *others) in self._stored_matrices.items():
            if first.block_type in STORED_FORMATS and all(t.block_type == first.block_type for t in others):
                formats[key] = STORED_FORMATS[first.block_type]
        return formats

    @cached_property
    def _stored_matrices(self) -> dict[tuple[str, int | None], list[StoredTensor]]:
        """Where each expert of each matrix lies."""
        matrices = defaultdict(list)
        for key, spec in self.config.every_tensor():
            if spec.quantized and isinstance(source := self.sources[key], Location):
                matrices[key.name, key.layer].append(source.tensor)
        return matrices

    @property
    def is_quantized_gguf(self) -> bool:
        stored = (source.tensor for source in self.sources.values() if isinstance(source, Location))
        return self.gguf_metadata is not None and any(
            tensor.decode or tensor.array.dtype == Q8_0 for tensor in stored
        )

    def matrix(
        self, name: str, layer: int | None = None, expert: int | None = None, as_stored: bool = False
    ) -> Matrix:
        source = self.sources[TensorKey(name, layer, expert)]
        if not isinstance(source, Location):
            return source
        rows = source.tensor.rows(source.start, source.rows, source.expert, as_stored)
        if self.interleaved_head_size and name in ("q", "k"):
            order = np.arange(len(rows)).reshape(-1, self.interleaved_head_size // 2, 2).swapaxes(1, 2)
            return rows.take(order.ravel(), axis=0)
        return rows

    def floats(self, name: str, layer: int | None = None) -> NDArray[np.float32]:
        shape = next(tensor.shape for tensor in self.config.tensors(layer) if tensor.name == name)
        return np.array(to_float32(self.matrix(name, layer))).reshape(shape)


def locate_tensors(
    config: ModelConfig, tensors: Mapping[str, StoredTensor], naming: Naming, source: Path
) -> dict[TensorKey, Location]:
    """Finds each tensor and checks its shape. A stored tensor that finds no use is an error."""
    locations = {}
    expected: dict[str, tuple[int, ...]] = {}
    rows_taken: Counter[tuple[str, int | None]] = Counter()
    for key, spec in config.every_tensor():
        expert, rows, patterns = key.expert, spec.shape[0], naming.patterns(spec, key.layer)
        for pattern in patterns:
            if (stored_name := pattern.format(expert=expert)) in tensors:
                break
        else:
            raise CheckpointError(f"{source} lacks the tensor {patterns[0].format(expert=expert)}")
        stacked = expert is not None and "{expert}" not in pattern
        start = rows_taken[stored_name, expert]
        rows_taken[stored_name, expert] += rows
        locations[key] = Location(tensors[stored_name], start, rows, expert if stacked else None)
        expected[stored_name] = (*([spec.experts] if stacked else []), start + rows, *spec.shape[1:])
    for stored_name, tensor in tensors.items():
        if stored_name not in expected:
            raise CheckpointError(
                f"{tensor.file}: the tensor {stored_name} has no place in a {config.family} model as "
                "cudarun runs it, and leaving it out could change the result"
            )
        if tensor.shape != expected[stored_name]:
            raise CheckpointError(
                f"{tensor.file}: {stored_name} has shape {list(tensor.shape)}, "
                f"but the model's settings call for {list(expected[stored_name])}"
            )
        if len(tensor.shape) == 1 and tensor.array.shape != tensor.shape:
            raise CheckpointError(f"{tensor.file}: {stored_name} is quantised; a norm or bias must be floats")
    return locations


def random_tensors(config: ModelConfig) -> dict[TensorKey, Matrix]:
    tensors: dict[TensorKey, Matrix] = {}
    for seed, (key, spec) in enumerate(config.every_tensor(), start=1):
        if spec.random_spread is None:
            tensors[key] = np.ones(spec.shape, np.float32)
        else:
            rows = spec.shape[0] if len(spec.shape) == 2 else 1
            tensors[key] = RandomMatrix((rows, spec.shape[-1]), spec.random_spread, seed)
    return tensors
