"""The hashes that tie an output row to the line, the model and the flags that it was made from.

They are a stored format: a later release must compute the same ones, to resume what this one wrote.
"""

import contextlib
import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cudarun.errors import RequestError
from cudarun.json_input import read_object

UNDECODABLE = re.compile("[\udc80-\udcff]+")  # bytes that are not text, as "surrogateescape" keeps them

# These flags change no result, so a run may resume with other values. The model is hashed separately.
_NOT_FINGERPRINTED = ("model", "device", "max_batch", "gpu_memory_fraction", "prefix_cache", "kernel_dir")
_MODEL_FILES = (".gguf", ".jinja", ".safetensors", "config.json", "tokenizer.json", "tokens_map.json")
_SAMPLES, _SAMPLE_BYTES = 64, 4096  # how much of each model file is read


def job_digest(model: str, settings: Mapping[str, Any]) -> str:
    """Hashes a model and the flags that were given. A local model counts by its content, not its path."""
    path = Path(model).expanduser()
    identity: object = model
    if path.is_dir():
        files = [*sorted(path.iterdir()), *sorted(path.glob("additional_chat_templates/*"))]
        identity = [_file_digest(file) for file in files if file.name.endswith(_MODEL_FILES)]
    elif path.is_file():
        from cudarun.checkpoint.gguf_file import shard_names  # a slow import

        parts = map(path.with_name, shard_names(path.name))
        identity = [_file_digest(part) for part in parts if part.is_file()]  # loading reports a missing one
    kept = {name: value for name, value in settings.items() if name not in _NOT_FINGERPRINTED}
    return _digest([identity, kept])


def fingerprint(job: str, text: str) -> str:
    """Hashes an input line with its job's digest. Spacing, escapes and the order of keys do not count."""
    text = UNDECODABLE.sub(_one_mark_per_error, text)
    with contextlib.suppress(RequestError, RecursionError):
        return _digest([job, read_object("the line", text)])
    return _digest([job, text])


def _one_mark_per_error(escaped: re.Match[str]) -> str:
    """A fingerprint counts each broken character as one U+DCFF, whatever its bytes are."""
    return "\udcff" * len(escaped[0].encode(errors="surrogateescape").decode(errors="replace"))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _file_digest(path: Path) -> str:
    """Reads a small file whole, and evenly spaced pieces of a large one."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
