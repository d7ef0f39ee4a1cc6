"""The hashes that tie an output row to the line, the model and the flags that it was made from.

They are a stored format: a later release must compute the same ones, to resume what this one wrote.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cudarun.batch.lines import UNDECODABLE, parse_line
from cudarun.errors import RequestError
from cudarun.json_input import read_object

# These flags change no result, so a run may resume with other values. The model is hashed separately.
_NOT_FINGERPRINTED = (
    *("model", "device", "max_batch", "gpu_memory_fraction", "prefix_cache", "kernel_dir"),
    *("speculate", "prediction"),
)
_MODEL_FILES = (".gguf", ".jinja", ".safetensors", "config.json", "tokenizer.json", "tokens_map.json")
_SAMPLES, _SAMPLE_BYTES = 64, 4096  # how much of each model file is read


class Job:
    """A model and the flags that were given. A local model or adapter counts by its content, not its path.

    `neutral` has, for each flag that has any, the values that mean the same as leaving it out.
    """

    def __init__(self, model: str, flags: Mapping[str, Any], neutral: Mapping[str, Sequence[object]]) -> None:
        self._model = _identity(model)
        self._flags = {name: value for name, value in flags.items() if name not in _NOT_FINGERPRINTED}
        if "adapter" in flags:
            self._flags["adapter"] = _identity(flags["adapter"])
        self._neutral = {name: values for name, values in neutral.items() if name not in _NOT_FINGERPRINTED}
        self.digest = _digest([self._model, self._flags])

    def equivalent_digests(self, weights: Sequence[str | None]) -> Iterator[str]:
        """Those of the same job with any of its defaults spelt out or left out, the likeliest first.

        `weights` has the values of that flag that count as the same, where None is leaving it out.
        """
        flags = {name: value for name, value in self._flags.items() if name != "weights"}
        formats = [{"weights": name} if name else {} for name in weights]
        yield from (_digest([self._model, flags | format]) for format in formats)
        fixed = {name: value for name, value in flags.items() if value not in self._neutral.get(name, ())}
        spellings = [
            [{}, *({name: value} for value in values)]
            for name, values in self._neutral.items()
            if name not in fixed and name != "weights"
        ]
        for spelt in itertools.product(formats, *spellings):
            yield _digest([self._model, functools.reduce(operator.or_, spelt, fixed)])


def fingerprint(job: str, text: str) -> str:
    """Hashes an input line with its job's digest. Spacing, escapes and the order of keys do not count."""
    return _hash_line(job, _canonical(text, parse_line) or _verbatim(text))


def fingerprints_of(text: str) -> Callable[[str], Iterator[str]]:
    """From a job's digest to each fingerprint that a release may have given this line.

    Release 0.1.0 had no limit on nesting, and hashed a deep line in either form, as its stack allowed.
    """
    parsed = _canonical(text, functools.partial(read_object, "the line"))
    forms = [parsed, _verbatim(text)] if parsed else [_verbatim(text)]
    return lambda job: (_hash_line(job, form) for form in forms)


def _canonical(text: str, read: Callable[[str], object]) -> str | None:
    with contextlib.suppress(RequestError, RecursionError):
        return json.dumps(read(UNDECODABLE.sub(_one_mark_per_error, text)), sort_keys=True)
    return None


def _verbatim(text: str) -> str:
    return json.dumps(UNDECODABLE.sub(_one_mark_per_error, text))


def _hash_line(job: str, line_json: str) -> str:
    return _hash(f'["{job}", {line_json}]')


def _identity(model: str) -> object:
    path = Path(model).expanduser()
    if path.is_dir():
        files = [*sorted(path.iterdir()), *sorted(path.glob("additional_chat_templates/*"))]
        return [_file_digest(file) for file in files if file.name.endswith(_MODEL_FILES)]
    if path.is_file():
        from cudarun.checkpoint.gguf_file import shard_names  # a slow import

        parts = map(path.with_name, shard_names(path.name))
        return [_file_digest(part) for part in parts if part.is_file()]  # loading reports a missing one
    return model


def _one_mark_per_error(escaped: re.Match[str]) -> str:
    """A fingerprint counts each broken character as one U+DCFF, whatever its bytes are."""
    return "\udcff" * len(escaped[0].encode(errors="surrogateescape").decode(errors="replace"))


def _digest(value: object) -> str:
    return _hash(json.dumps(value, sort_keys=True))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _file_digest(path: Path) -> str:
    """Reads a small file whole, and evenly spaced pieces of a large one."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
