"""How the safetensors of gpt-oss hold its experts.

The rows of gate and up alternate. Floats are also transposed, and MXFP4 is two tensors, of codes and of
exponents.
"""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from cudarun.checkpoint.stored import StoredTensor
from cudarun.errors import CheckpointError

GATE_UP, DOWN = ".mlp.experts.gate_up_proj", ".mlp.experts.down_proj"
_BLOCK_COLUMNS = 32
_CODE_BYTES = _BLOCK_COLUMNS // 2
_EXPONENT_BIAS = 127
_LEVELS = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def row_order(name: str, rows: int) -> NDArray[np.intp]:
    """The stored rows in the order of other families, where all of gate comes before up."""
    return np.r_[0:rows:2, 1:rows:2] if name.endswith(GATE_UP) else np.arange(rows)


def folder_tensors(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """With the experts as other families stack them. What does not fit is left for the check of shapes."""
    tensors = dict(stored)
    for name, tensor in stored.items():
        short_name = name.removesuffix("_blocks")
        if name.endswith((GATE_UP, DOWN)) and len(tensor.shape) == 3:
            tensors[name] = _transposed(name, tensor)
        elif short_name.endswith((GATE_UP, DOWN)) and short_name not in stored:
            tensors[short_name] = _mxfp4(
                short_name, tensors.pop(name), tensors.pop(f"{short_name}_scales", None)
            )
    return tensors


def _transposed(name: str, tensor: StoredTensor) -> StoredTensor:
    if tensor.decode:
        raise CheckpointError(
            f"{tensor.file}: {name} is FP8; gpt-oss's experts must be MXFP4 or wider floats"
        )
    array = tensor.array.swapaxes(1, 2)
    order = row_order(name, array.shape[1])
    return StoredTensor(
        tensor.file,
        array.shape,
        array,
        gather=lambda expert, span: np.ascontiguousarray(array[expert][order[span]]),
    )


def _mxfp4(name: str, codes: StoredTensor, exponents: StoredTensor | None) -> StoredTensor:
    if exponents is None:
        raise CheckpointError(f"{codes.file}: {name}_blocks lacks its {name}_scales")
    are_bytes = codes.array.dtype == exponents.array.dtype == np.uint8
    if not are_bytes or len(exponents.shape) != 3 or codes.shape != (*exponents.shape, _CODE_BYTES):
        raise CheckpointError(
            f"{codes.file}: {name}_blocks and _scales have the shapes {list(codes.shape)} and "
            f"{list(exponents.shape)}; MXFP4 has {_CODE_BYTES} bytes of the first for each byte of the second"
        )
    experts, rows, blocks = exponents.shape
    order = row_order(name, rows)

    def read(expert: int | None, span: slice) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """A code for each column, and an exponent for each block. A byte holds two adjacent columns."""
        pairs = codes.array[expert][order[span]]
        columns = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], _BLOCK_COLUMNS)
        return columns, exponents.array[expert][order[span], :, None]

    def decode(expert: int | None, span: slice) -> NDArray[np.float32]:
        columns, exponent = read(expert, span)
        values: NDArray[np.float32] = np.ldexp(_LEVELS[columns], exponent.astype(np.int32) - _EXPONENT_BIAS)
        return values.reshape(len(values), -1)

    def gather(expert: int | None, span: slice) -> NDArray[Any]:
        """GGUF's block is the exponent, and then bytes that hold the columns i and i + 16."""
        columns, exponent = read(expert, span)
        pairs = columns[..., :_CODE_BYTES] | columns[..., _CODE_BYTES:] << 4
        return np.concatenate([exponent, pairs], axis=-1).view(f"V{1 + _CODE_BYTES}")[..., 0]

    shape = experts, rows, blocks * _BLOCK_COLUMNS
    return StoredTensor(codes.file, shape, exponents.array, decode, "MXFP4", gather)
