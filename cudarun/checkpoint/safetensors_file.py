"""Maps safetensors files, sharded or not, and pairs FP8 weights with their scales."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
from numpy.typing import NDArray

from cudarun.checkpoint.files import map_file, read_json
from cudarun.checkpoint.stored import StoredTensor
from cudarun.errors import CheckpointError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_LENGTH_BYTES = 8  # a file opens with the length of its header
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_FP8 = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
_DTYPES: dict[str, Any] = {**_FLOATS, **_FP8}
_MXFP4_ENDINGS = ("_proj_blocks", "_proj_scales")  # of the only tensors that may be plain bytes


def weight_files(folder: Path, skipped: tuple[str, ...]) -> list[str]:
    """The names of the files that hold the weights, but for tensors whose names have a `skipped` prefix.

    As in transformers, a single file beats an index.
    """
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise CheckpointError(f"{folder / INDEX} has no weight_map")
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
            raise CheckpointError(
                f"{folder / INDEX} names {name!r}; a shard must be a .safetensors file in the same folder"
            )
    return sorted({file for tensor, file in shards.items() if not tensor.startswith(skipped)})


def read_safetensors(
    folder: Path, fp8_block: tuple[int, int], skipped: tuple[str, ...]
) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for file in weight_files(folder, skipped):
        for name, tensor in map_tensors(folder / file, skipped).items():
            if name in tensors:
                raise CheckpointError(
                    f"{tensor.file}: the tensor {name} is also in {tensors[name].file.name}"
                )
            tensors[name] = tensor
    for name, tensor in list(tensors.items()):
        if tensor.array.itemsize == 1 and not name.endswith(("_scale_inv", *_MXFP4_ENDINGS)):
            scales = tensors.pop(f"{name}_scale_inv", None)
            if scales is None:
                raise CheckpointError(f"{tensor.file}: the FP8 tensor {name} lacks its {name}_scale_inv")
            tensors[name] = _with_scales(name, tensor, scales.array, fp8_block)
    return tensors


def fill_header(path: Path, fill: Callable[[int, int], None]) -> None:
    """For a file that is fetched on demand: calls `fill(start, end)` on its header."""
    with map_file(path) as data:
        fill(0, min(_LENGTH_BYTES, len(data)))
        length = int.from_bytes(data[:_LENGTH_BYTES], "little")
        if length <= min(_MAX_HEADER_BYTES, len(data) - _LENGTH_BYTES):
            fill(0, _LENGTH_BYTES + length)


def map_tensors(path: Path, skipped: tuple[str, ...]) -> dict[str, StoredTensor]:
    """The tensors of one file, but for those whose names have a `skipped` prefix."""
    data = map_file(path)
    try:
        # The library checks the header against the file, but it can only copy tensors, not view them.
        safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{path} is cut short or damaged ({error}); download it again") from error
    start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    header = json.loads(data[_LENGTH_BYTES:start])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if name.startswith(skipped):
            continue
        is_mxfp4 = entry["dtype"] == "U8" and name.endswith(_MXFP4_ENDINGS)
        if entry["dtype"] not in _DTYPES and not is_mxfp4:
            raise CheckpointError(
                f"{path}: the tensor {name} has type {entry['dtype']}; cudarun reads {', '.join(_DTYPES)}"
            )
        shape = tuple(entry["shape"])
        if len(shape) > (4 if is_mxfp4 else 3) or 0 in shape:
            raise CheckpointError(f"{path}: the tensor {name} has the impossible shape {list(shape)}")
        dtype = np.uint8 if is_mxfp4 else _DTYPES[entry["dtype"]]
        array = np.ndarray(shape, dtype, data, start + entry["data_offsets"][0])
        tensors[name] = StoredTensor(path, shape, array)
    return tensors


def _with_scales(
    name: str, tensor: StoredTensor, scales: NDArray[Any], block: tuple[int, int]
) -> StoredTensor:
    """Each block of an FP8 matrix is multiplied by its scale, despite the scale's name."""
    if len(tensor.shape) < 2:
        raise CheckpointError(f"{tensor.file}: {name} is FP8; a norm or bias must be floats")
    *stack, rows, columns = tensor.shape
    grid = (*stack, -(-rows // block[0]), -(-columns // block[1]))
    if scales.shape != grid:
        raise CheckpointError(
            f"{tensor.file}: {name}_scale_inv has shape {list(scales.shape)}, "
            f"but blocks of {block[0]} x {block[1]} call for {list(grid)}"
        )
    values = np.arange(256, dtype=np.uint8).view(tensor.array.dtype).astype(np.float32)

    def decode(expert: int | None, span: slice) -> NDArray[np.float32]:
        stacked = () if expert is None else expert
        factors = scales[stacked][np.arange(span.start, span.stop) // block[0]].astype(np.float32)
        result: NDArray[np.float32] = values.take(tensor.array[stacked][span].view(np.uint8))
        result *= factors.take(np.arange(columns) // block[1], axis=1)
        return result

    return replace(tensor, decode=decode)
