"""How a model names its tensors, and what a runner gets when it reads one."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Q8_BLOCK = 32
Q8_0 = np.dtype([("scale", "<f2"), ("values", "i1", (Q8_BLOCK,))])

# Standard deviations of random weights. What joins the residual stream is quiet, so the embedding
# dominates it, and different tokens choose their experts independently.
EMBEDDING_SPREAD = 1.0
USUAL_SPREAD = 0.02
QUIET_SPREAD = 0.002


class FileNames(NamedTuple):
    """What each kind of file may call a tensor, the usual name first.

    A layer's names leave out the layer's prefix. For experts, a name without {expert} stacks them all.
    Tensors that share a name lie one below the other, in the order in which their block lists them.
    """

    transformers: tuple[str, ...]
    gguf: tuple[str, ...]


@dataclass(frozen=True)
class TensorSpec:
    """A tensor of a model, under a name that is the same in every family and file format."""

    name: str
    shape: tuple[int, ...]  # of one expert, if it has experts
    file_names: FileNames
    quantized: bool = True  # otherwise it stays in float32
    experts: int = 0
    random_spread: float | None = USUAL_SPREAD  # None makes it all ones, as a norm's weights start


def norm_tensor(name: str, size: int, transformers: str, gguf: str) -> TensorSpec:
    return TensorSpec(name, (size,), FileNames((transformers,), (gguf,)), quantized=False, random_spread=None)


class TensorKey(NamedTuple):
    name: str
    layer: int | None = None
    expert: int | None = None


@dataclass(frozen=True)
class RandomMatrix:
    """Stands for zero-mean random weights, which a runner draws where it keeps them."""

    shape: tuple[int, int]
    std: float
    seed: int


# float32, float16 or bfloat16 [rows, columns], or Q8_0 [rows, columns / 32]. C-contiguous, and a
# read-only view of the mapped file wherever no conversion is needed. One that was asked for as stored may
# hold the blocks of another GGUF type, as opaque bytes.
Matrix = NDArray[Any] | RandomMatrix


def holds_floats(matrix: Matrix) -> bool:
    """Otherwise it holds a file's blocks."""
    return isinstance(matrix, RandomMatrix) or matrix.dtype in (np.float32, np.float16, ml_dtypes.bfloat16)


def to_float32(matrix: Matrix) -> NDArray[np.float32]:
    """The matrix's values. A float32 array is returned as it is, so it may be read-only."""
    if isinstance(matrix, RandomMatrix):
        values = np.random.default_rng(matrix.seed).standard_normal(matrix.shape, dtype=np.float32)
        values *= np.float32(matrix.std)
        return values
    if matrix.dtype == Q8_0:
        values = matrix["values"].astype(np.float32)
        values *= matrix["scale"].astype(np.float32)[..., None]
        return values.reshape(*matrix.shape[:-1], -1)
    return matrix.astype(np.float32, copy=False)
