"""Fetches from the Hugging Face Hub just the files that a model needs, or finds them in its cache."""

import glob
import warnings
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from cudarun.checkpoint.folder import read_config
from cudarun.checkpoint.gguf_file import part_names
from cudarun.checkpoint.safetensors_file import INDEX, weight_files
from cudarun.errors import CheckpointError

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    INDEX,
]


def fetch_folder(repo: str, revision: str | None, *, weights: bool) -> Path:
    folder = _fetch(repo, revision, _SMALL_FILES)
    if not weights:
        return folder
    with warnings.catch_warnings(action="ignore"):
        read_config(folder, repo)  # refuses an unsupported model before its weights are downloaded
    return _fetch(repo, revision, weight_files(folder))


def fetch_gguf(repo: str, file: str, revision: str | None) -> Path:
    path = _fetch(repo, revision, part_names(file)) / file
    if not path.exists():
        raise CheckpointError(f"{repo} has no file {file} on the Hugging Face Hub or in its local cache")
    return path


def _fetch(repo: str, revision: str | None, names: list[str]) -> Path:
    patterns = [glob.escape(name) for name in names]
    try:
        return Path(huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{repo} is gated: accept its terms at https://huggingface.co/{repo}, then run `hf auth login`"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{repo} has no revision {revision!r} on the Hugging Face Hub") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise CheckpointError(
            f"{repo} is neither a local path nor a model on the Hugging Face Hub; check the spelling, "
            "or run `hf auth login` if it is private"
        ) from error
    except Exception as error:  # the client's transports and their errors differ between versions
        cause = " ".join(str(error.__cause__ or error).split())
        raise CheckpointError(
            f"{repo} is not a local path, is not cached, and could not be downloaded: {cause}"
        ) from error
