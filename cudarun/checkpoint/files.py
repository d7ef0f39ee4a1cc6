"""Opens a checkpoint's files, and says what is wrong with those that cannot be opened."""

import json
import mmap
from pathlib import Path
from typing import Any

from cudarun.errors import CheckpointError

MAX_JSON_BYTES = 256 << 20
OTHER_TOKENIZER_FILES = ("tokenizer.model", "tekken.json", "vocab.json")  # not read, but worth a notice
ADAPTER_CONFIG = "adapter_config.json"
_LFS_POINTER = b"version https://git-lfs"


def map_file(path: Path) -> mmap.mmap:
    """Maps a file read-only. The mapping lasts as long as any view of it."""
    try:
        if not path.is_file():
            raise CheckpointError(f"{path} is missing; download the model again")
        if path.stat().st_size == 0:
            raise CheckpointError(f"{path} is empty; download it again")
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error
    if data[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    return data


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object, with or without a byte order mark."""
    with map_file(path) as data:
        if len(data) > MAX_JSON_BYTES:
            raise CheckpointError(f"{path} has {len(data):,} bytes; the limit is {MAX_JSON_BYTES:,}")
        try:
            value = json.loads(data[:])
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    return value
