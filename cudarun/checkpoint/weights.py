"""Checkpoint: the tensors that a ModelConfig calls for, found in the files or made up."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudarun.checkpoint.quantize import to_float32
from cudarun.checkpoint.stored import StoredTensor
from cudarun.errors import CheckpointError
from cudarun.model.config import ModelConfig
from cudarun.model.tensors import Matrix, RandomMatrix

Key = tuple[str, int | None, int | None]  # name, layer, expert
Shape = tuple[int, ...]
# A file's names for each tensor, the usual one first. Among the experts' names, one without
# {expert} stacks them all. Tensors that share a name lie one below the other: q, k, v, or gate, up.
Names = Mapping[str, tuple[str, ...]]


class Part(NamedTuple):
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
    parts: Mapping[Key, Part | RandomMatrix] = field(repr=False)
    folder: Path | None = None  # holds the tokenizer's files
    gguf_metadata: Mapping[str, Any] | None = field(default=None, repr=False)
    adjacent_pairs: bool = False  # the stored q and k pair row 2i with 2i + 1 for RoPE

    @property
    def converted(self) -> bool:
        """Whether some tensors are in a quantised type other than Q8_0."""
        return any(isinstance(part, Part) and part.tensor.decode for part in self.parts.values())

    def matrix(self, name: str, layer: int | None = None, expert: int | None = None) -> Matrix:
        part = self.parts[name, layer, expert]
        if isinstance(part, RandomMatrix):
            return part
        rows = part.tensor.rows(part.start, part.rows, part.expert)
        if self.adjacent_pairs and name in ("q", "k"):
            order = np.arange(len(rows)).reshape(-1, self.config.head_size // 2, 2).swapaxes(1, 2)
            return rows.take(order.ravel(), axis=0)
        return rows

    def floats(self, name: str, layer: int | None = None) -> NDArray[np.float32]:
        part = self.parts[name, layer, None]
        if isinstance(part, RandomMatrix) and name.endswith("norm"):
            return np.ones(part.shape[1], np.float32)
        values = np.array(to_float32(self.matrix(name, layer)))
        return values if name == "router" else values.ravel()


def tensor_shapes(config: ModelConfig) -> Iterator[tuple[Key, Shape]]:
    """Every tensor of the model: the table in `tensors.py`, as code."""
    hidden = config.hidden_size
    rows = {"q": config.heads * config.head_size} | dict.fromkeys("kv", config.kv_heads * config.head_size)
    attention: dict[str, Shape] = {name: (count, hidden) for name, count in rows.items()}
    attention |= {"out": (hidden, rows["q"]), "attention_norm": (hidden,), "mlp_norm": (hidden,)}
    if config.qkv_bias:
        attention |= {f"{name}_bias": (count,) for name, count in rows.items()}
    if config.qk_norm:
        attention |= dict.fromkeys(("q_norm", "k_norm"), (config.head_size,))

    yield ("embedding", None, None), (config.vocab_size, hidden)
    if not config.tied_head:
        yield ("head", None, None), (config.vocab_size, hidden)
    yield ("final_norm", None, None), (hidden,)
    for layer in range(config.layers):
        yield from (((name, layer, None), shape) for name, shape in attention.items())
        sparse = layer in config.sparse_layers
        if sparse:
            yield ("router", layer, None), (config.experts, hidden)
        width = config.expert_size if sparse else config.mlp_size
        for expert in range(config.experts) if sparse else [None]:
            yield ("gate", layer, expert), (width, hidden)
            yield ("up", layer, expert), (width, hidden)
            yield ("down", layer, expert), (hidden, width)


def find_parts(
    config: ModelConfig, tensors: Mapping[str, StoredTensor], names: Names, source: Path
) -> dict[Key, Part]:
    """Finds each tensor and checks its shape. A stored tensor that finds no use is an error."""
    parts = {}
    expected: dict[str, Shape] = {}
    rows_taken: Counter[tuple[str, int | None]] = Counter()
    for key, shape in tensor_shapes(config):
        name, layer, expert = key
        patterns = names[name if expert is None else f"expert_{name}"]
        for pattern in patterns:
            if (stored_name := pattern.format(layer=layer, expert=expert)) in tensors:
                break
        else:
            raise CheckpointError(
                f"{source} lacks the tensor {patterns[0].format(layer=layer, expert=expert)}"
            )
        stacked = expert is not None and "{expert}" not in pattern
        start = rows_taken[stored_name, expert]
        rows_taken[stored_name, expert] += shape[0]
        parts[key] = Part(tensors[stored_name], start, shape[0], expert if stacked else None)
        expected[stored_name] = (*([config.experts] if stacked else []), start + shape[0], *shape[1:])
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
    return parts


def random_parts(config: ModelConfig) -> dict[Key, RandomMatrix]:
    """Random weights whose embedding dominates the residual stream, so that tokens route independently."""
    parts = {}
    for seed, (key, shape) in enumerate(tensor_shapes(config), start=1):
        name, _, expert = key
        quiet = name == "out" or (name == "down" and expert is not None)
        std = 1.0 if name == "embedding" else 0.002 if quiet else 0.02
        parts[key] = RandomMatrix((shape[0] if len(shape) == 2 else 1, shape[-1]), std, seed)
    return parts
