"""Writes a GGUF of random weights that cudarun and llama-batched-bench both load.

    python weights/write_random_gguf.py weights/qwen3-30b-a3b /dev/shm/qwen3-30b-a3b.gguf [--type Q4_K_M]

The file has no vocabulary. Its spreads are those of `random_weights=True`, so tokens route
independently. Drawing 30 billion values would take minutes, so matrices are cut from a pool of
random blocks, at offsets chosen so that no two experts and no two embedding rows are alike.
"""

import argparse
import math
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf_settings import gguf_settings, rope_divisors
from numpy.typing import NDArray
from random_blocks import random_blocks

from cudarun.checkpoint import Checkpoint, open_checkpoint
from cudarun.checkpoint.families import FAMILIES
from cudarun.checkpoint.files import read_json
from cudarun.checkpoint.gguf_model import ARCHITECTURES, NAMING
from cudarun.checkpoint.multimodal import text_settings
from cudarun.checkpoint.settings import Settings
from cudarun.errors import CheckpointError, CudarunError
from cudarun.model.config import ModelConfig
from cudarun.model.formats.q8_0 import quantize_q8_0
from cudarun.model.formats.stored import STORED_FORMATS
from cudarun.model.tensors import Q8_BLOCK, RandomMatrix, TensorSpec

POOL_BLOCKS = 1_000_003  # a prime, so that no two rows of a matrix start at the same block
PIECE_BLOCKS = 1 << 16
FILE_TYPES = ("Q8_0", "Q4_K_M", "MXFP4_MOE", *STORED_FORMATS)
NARROW_TYPES = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}  # for rows that are not whole blocks of 256
Piece = tuple[int, NDArray[Any]]  # an offset in the tensor data, and what goes there


class Entry(NamedTuple):
    """A tensor of the file."""

    name: str
    shape: tuple[int, ...]
    kind: str
    arrays: list[NDArray[Any]]


def matrix_type(file_type: str, config: ModelConfig, tensor: TensorSpec, layer: int | None) -> str:
    """MXFP4_MOE and Q4_K_M mix types as in llama-quantize. The others give every matrix their own."""
    if file_type == "MXFP4_MOE":
        return "MXFP4" if tensor.experts else "Q8_0"
    if file_type != "Q4_K_M":
        return file_type
    if layer is None:
        is_wider = tensor.name == "head" or config.tied_head
    else:  # in half of the layers
        first, last = len(config.layers) // 8, 7 * len(config.layers) // 8
        is_chosen = not first <= layer < last or (layer - first) % 3 == 2
        is_wider = is_chosen and (tensor.name in ("v", "delta_qkv") or tensor.name.endswith("down"))
    kind = "Q6_K" if is_wider else "Q4_K"
    return NARROW_TYPES[kind] if tensor.shape[1] % gguf.QK_K else kind


def stored_name(config: ModelConfig, tensor: TensorSpec, layer: int | None) -> str:
    """As llama.cpp's converter names it."""
    names = NAMING.patterns(tensor, layer)
    if tensor.name == "mlp_norm" and (FAMILIES[config.family].hybrid or config.family == "gpt_oss"):
        return next(name for name in names if "post_attention" in name)
    if tensor.name in ("gate", "up") and tensor.experts and config.family == "gemma4":
        return next(name for name in names if "gate_up" in name)
    return names[0]


class Pool:
    """A ring of random blocks for each type and spread."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.normal = quantize_q8_0(self.random.standard_normal((POOL_BLOCKS, Q8_BLOCK), dtype=np.float32))
        self.starts = self.random.permutation(POOL_BLOCKS)
        self.rings: dict[tuple[str, float], NDArray[Any]] = {}

    def draw(self, kind: str, std: float) -> NDArray[Any]:
        """Q8_0 gets normal values, and the other types uniform codes."""
        if kind == "Q8_0":
            blocks = self.normal.flatten()
            blocks["scale"] = blocks["scale"].astype(np.float32) * std
            return blocks
        columns, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        return random_blocks(self.random, kind, (POOL_BLOCKS, columns), std).view(f"V{nbytes}")

    def cut(self, matrix: RandomMatrix, kind: str) -> list[NDArray[Any]]:
        """The matrix, as consecutive views of a ring."""
        columns, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        if matrix.shape[1] % columns:
            raise CheckpointError(
                f"{kind} needs widths that are multiples of {columns}, not {matrix.shape[1]}"
            )
        if (kind, matrix.std) not in self.rings:
            ring = self.draw(kind, matrix.std)
            self.rings[kind, matrix.std] = np.concatenate([ring, ring[:PIECE_BLOCKS]])
        ring, start = self.rings[kind, matrix.std], int(self.starts[matrix.seed])
        blocks = math.prod(matrix.shape) // columns
        return [
            ring[(start + done) % POOL_BLOCKS :][: min(PIECE_BLOCKS, blocks - done)]
            for done in range(0, blocks, PIECE_BLOCKS)
        ]


def entries(checkpoint: Checkpoint, file_type: str) -> Iterator[Entry]:
    config, pool = checkpoint.config, Pool()
    for layer in (None, *range(len(config.layers))):
        for name, group in groupby(config.tensors(layer), partial(stored_name, config, layer=layer)):
            first, *_ = tensors = list(group)  # those that share a name lie one below the other
            if not first.quantized:
                yield from float_entries(name, first.name, checkpoint.floats(first.name, layer))
                continue
            kind, experts = matrix_type(file_type, config, first, layer), range(first.experts) or [None]
            matrices = [checkpoint.matrix(tensor.name, layer, each) for each in experts for tensor in tensors]
            shape = sum(tensor.shape[0] for tensor in tensors), first.shape[1]
            arrays = [array for matrix in matrices for array in pool.cut(matrix, kind)]
            yield Entry(name, (first.experts, *shape) if first.experts else shape, kind, arrays)
    if config.family == "gemma4":
        yield from float_entries("rope_freqs.weight", "", rope_divisors(config.layers[-1].mixer))


def float_entries(name: str, own_name: str, values: NDArray[np.float32]) -> list[Entry]:
    named = {name: -values if own_name == "decay_rate" else values}
    if own_name == "gate_up_bias":
        named = {
            name.replace("gate_up", "gate"): values[:, 0::2],
            name.replace("gate_up", "up"): values[:, 1::2],
        }
    return [Entry(name, array.shape, "F32", [np.ascontiguousarray(array)]) for name, array in named.items()]


def lay_out(checkpoint: Checkpoint, writer: gguf.GGUFWriter, file_type: str) -> list[Piece]:
    """Declares each tensor to the writer, and returns the data."""
    pieces, offset = [], 0
    for name, shape, kind, arrays in entries(checkpoint, file_type):
        size = sum(array.nbytes for array in arrays)
        writer.add_tensor_info(name, shape, arrays[0].dtype, size, gguf.GGMLQuantizationType[kind])
        for array in arrays:
            pieces.append((offset, array.reshape(-1).view(np.uint8)))
            offset += array.nbytes
        offset += -offset % writer.data_alignment
    return pieces


def write_pieces(path: Path, start: int, pieces: list[Piece]) -> None:
    """write() is the faster way, but it holds the file's lock; the other threads fill mappings meanwhile."""
    size = start + pieces[-1][0] + len(pieces[-1][1])
    size += -size % gguf.GGUF_DEFAULT_ALIGNMENT
    if size > (free := shutil.disk_usage(path).free):
        raise OSError(f"the file needs {size:,} bytes, and {path.parent} has {free:,} free")
    os.truncate(path, size)
    writing = threading.Lock()

    def copy(group: list[Piece]) -> None:
        if writing.acquire(blocking=False):
            with path.open("r+b") as file:
                for offset, data in group:
                    file.seek(start + offset)
                    file.write(data.data)
            writing.release()
        else:
            first, end = group[0][0], group[-1][0] + len(group[-1][1])
            window = np.memmap(path, np.uint8, "r+", start + first, end - first)
            for offset, data in group:
                window[offset - first :][: len(data)] = data

    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as threads:
        list(threads.map(copy, (pieces[index : index + 32] for index in range(0, len(pieces), 32))))


def write_random_gguf(folder: Path, out: Path, file_type: str = "Q8_0") -> None:
    checkpoint = open_checkpoint(folder, random_weights=True)
    config = checkpoint.config
    file = folder / "config.json"
    settings = gguf_settings(config, text_settings(Settings(file, read_json(file))))
    architecture = next(own for own, family in ARCHITECTURES.items() if family == config.family)
    unfinished = out.with_name(f"{out.name}.{os.getpid()}.partial")
    writer = gguf.GGUFWriter(unfinished, architecture)
    for key, value in settings.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    writer.add_file_type(getattr(gguf.LlamaFileType, f"MOSTLY_{file_type}", gguf.LlamaFileType.GUESSED))
    writer.add_tokenizer_model("none")
    pieces = lay_out(checkpoint, writer, file_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        write_pieces(unfinished, writer.ggml_pad(unfinished.stat().st_size, writer.data_alignment), pieces)
        unfinished.replace(out)
    finally:
        unfinished.unlink(missing_ok=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a GGUF of random weights.")
    parser.add_argument("folder", type=Path, help="a folder with the model's config.json")
    parser.add_argument("out", type=Path, help="the GGUF file to write")
    parser.add_argument("--type", choices=FILE_TYPES, default="Q8_0", help="the quantisation")
    arguments = parser.parse_args()
    try:
        write_random_gguf(arguments.folder, arguments.out, arguments.type)
    except (CudarunError, OSError) as error:
        sys.exit(f"error: {error}")
