"""From the lines of a batch's input to the rows of its output.

Rows and fingerprints are a stored format: a later release must resume what this one wrote.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cudarun.errors import RequestError
from cudarun.llm import LLM
from cudarun.sampling import Sampling, sequence_seed
from cudarun.serve.inputs import read_object, without_nulls
from cudarun.serve.jobs import Record, run_records

# These change no result, so a run may resume with others.
_NOT_FINGERPRINTED = ("model", "device", "max_batch", "gpu_memory_fraction", "prefix_cache", "kernel_dir")
_MODEL_FILES = (".gguf", ".jinja", ".safetensors", "config.json", "tokenizer.json", "tokens_map.json")
_SAMPLES, _SAMPLE_BYTES = 64, 4096  # of each of them


class Line(NamedTuple):
    number: int  # in the file, from 1
    rank: int  # among the lines that are not blank, from 0
    text: str
    fault: str | None  # why the text could not be read
    fingerprint: str


def job_digest(model: str, settings: Mapping[str, Any]) -> str:
    """Of a model and the flags that were given. A local model counts by its content, not its path."""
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
    """Of a line in a job. Spacing, escapes and the order of keys do not count."""
    with contextlib.suppress(RequestError, RecursionError):
        return _digest([job, read_object("the line", text)])
    return _digest([job, text])


def make_rows(llm: LLM, sampling: Sampling, lines: Iterable[Line]) -> Iterator[str]:
    """The JSON of each line's row, in order."""
    for (number, label, mark), outcome in run_records(
        llm, sampling, (_read(line, sampling) for line in lines)
    ):
        row = {"line": number, "id": label}
        if isinstance(outcome, RequestError):
            row["error"] = str(outcome)
        else:
            names = ["text", "token_ids", "finish_reason", "seed"]
            names += [] if outcome.top_logprobs is None else ["logprobs", "top_logprobs"]
            row |= {name: getattr(outcome, name) for name in names}
        yield json.dumps(row | {"fingerprint": mark})


def _read(line: Line, sampling: Sampling) -> tuple[tuple[int, Any, str], Record | RequestError]:
    """What the line's row repeats, and what to run."""
    try:
        if line.fault:
            raise RequestError(line.fault)
        record = without_nulls(read_object("the line", line.text))
    except RequestError as error:
        return (line.number, None, line.fingerprint), error
    if sampling.seed is None:  # each line has its own, but the same in any worker and after any restart
        record.setdefault("seed", sequence_seed(int(line.fingerprint, 16), line.rank + 1))
    return (line.number, record.pop("id", None), line.fingerprint), record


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
