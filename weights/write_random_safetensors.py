"""Writes a folder of random bf16 safetensors, a shard for each layer, for timing a load.

    python weights/write_random_safetensors.py weights/qwen3-30b-a3b /dev/shm/qwen3-30b-a3b

The spreads are those of `random_weights=True`. Drawing 30 billion values would take minutes, so each
matrix is cut from a pool of random values, at an offset of its own.
"""

import argparse
import functools
import json
import math
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from cudarun.checkpoint import open_checkpoint
from cudarun.checkpoint.families import FAMILIES
from cudarun.checkpoint.folder import NAMING
from cudarun.checkpoint.hybrid_folder import STORED_LESS_ONE
from cudarun.checkpoint.safetensors_file import INDEX
from cudarun.errors import CudarunError
from cudarun.model.config import ModelConfig
from cudarun.model.tensors import TensorSpec

POOL_VALUES = 4_194_301  # a prime, so that no two rows of a matrix start at the same value


@functools.cache
def pool(spread: float) -> NDArray[Any]:
    values = np.random.default_rng(0).standard_normal(POOL_VALUES, np.float32) * spread
    return np.tile(values.astype(ml_dtypes.bfloat16), 2)


def draw(tensor: TensorSpec, random: np.random.Generator) -> NDArray[Any]:
    if tensor.random_spread is None:
        return np.ones(tensor.shape, ml_dtypes.bfloat16)
    ring, size = (
        pool(tensor.random_spread)[random.integers(POOL_VALUES) :][:POOL_VALUES],
        math.prod(tensor.shape),
    )
    return ring[:size].reshape(tensor.shape) if size <= POOL_VALUES else np.resize(ring, tensor.shape)


def as_hybrids_store(name: str, values: NDArray[Any]) -> NDArray[Any]:
    if name in STORED_LESS_ONE:
        return values - 1
    if name == "decay_rate":
        return np.log(values)
    if name == "convolution":
        return values[:, None]
    return values[None] if name == "shared_router" else values


def write_shard(config: ModelConfig, out: Path, shard: int) -> dict[str, str]:
    """Shard 0 has the tensors outside the layers. Returns the shard's part of the index."""
    layer, random = shard - 1 if shard else None, np.random.default_rng(shard)
    arrays = {}
    for tensor in config.tensors(layer):
        for expert in range(tensor.experts or 1):
            values = draw(tensor, random)
            if FAMILIES[config.family].hybrid:
                values = as_hybrids_store(tensor.name, values)
            arrays[NAMING.patterns(tensor, layer)[0].format(expert=expert)] = values
    name = f"model-{shard + 1:05}-of-{len(config.layers) + 1:05}.safetensors"
    safetensors.numpy.save_file(arrays, out / name)
    return dict.fromkeys(arrays, name)


def write_random_safetensors(folder: Path, out: Path) -> None:
    config = open_checkpoint(folder, random_weights=True).config
    out.mkdir(parents=True)
    shutil.copy(folder / "config.json", out)
    with ProcessPoolExecutor() as processes:
        shards = processes.map(functools.partial(write_shard, config, out), range(len(config.layers) + 1))
        weight_map = {tensor: file for shard in shards for tensor, file in shard.items()}
    (out / INDEX).write_text(json.dumps({"weight_map": weight_map}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a folder of random bf16 safetensors.")
    parser.add_argument("folder", type=Path, help="a folder with the model's config.json")
    parser.add_argument("out", type=Path, help="the folder to make")
    arguments = parser.parse_args()
    try:
        write_random_safetensors(arguments.folder, arguments.out)
    except (CudarunError, OSError) as error:
        sys.exit(f"error: {error}")
