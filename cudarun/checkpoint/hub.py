"""Fetches from the Hugging Face Hub just the files that a model needs, or finds them in its cache."""

import contextlib
import glob
import re
import time
import warnings
from pathlib import Path
from typing import Any

from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from cudarun.checkpoint.files import OTHER_TOKENIZER_FILES
from cudarun.checkpoint.folder import read_config
from cudarun.checkpoint.gguf_file import shard_names
from cudarun.checkpoint.safetensors_file import INDEX, weight_files
from cudarun.errors import CheckpointError

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    INDEX,
]
_QUIET_SECONDS = 0.5


class _LateBar(tqdm):
    """Appears only once there is something to wait for, so that a cached model loads in silence."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._due = time.monotonic() + _QUIET_SECONDS
        super().__init__(*args, **kwargs | {"delay": _QUIET_SECONDS})  # type: ignore[no-untyped-call]

    def display(self, *args: Any, **kwargs: Any) -> Any:
        return time.monotonic() > self._due and super().display(*args, **kwargs)


def fetch_folder(repo: str, revision: str | None, *, weights: bool) -> Path:
    folder = _fetch(repo, revision, _SMALL_FILES)
    if not weights:
        return folder
    with warnings.catch_warnings(action="ignore"):
        read_config(folder, repo)  # refuses an unsupported model before its weights are downloaded
    others = () if (folder / "tokenizer.json").exists() else OTHER_TOKENIZER_FILES
    return _fetch(repo, folder.name, [*weight_files(folder), *others])  # the folder is named after its commit


def fetch_gguf(repo: str, file: str, revision: str | None) -> Path:
    path = _fetch(repo, revision, shard_names(file)) / file
    if not path.exists():
        raise _no_file(repo, file)
    return path


def _snapshot(repo: str, revision: str | None, names: list[str], cached: bool = False) -> Path:
    patterns = [glob.escape(name) for name in names]
    return Path(
        snapshot_download(
            repo, revision=revision, allow_patterns=patterns, tqdm_class=_LateBar, local_files_only=cached
        )
    )


def _is_not_found(error: BaseException | None) -> bool:
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404


def _no_file(repo: str, file: str) -> CheckpointError:
    return CheckpointError(f"{repo} has no file {file} on the Hugging Face Hub or in its local cache")


def _download(repo: str, revision: str | None, names: list[str]) -> Path:
    try:
        return _snapshot(repo, revision, names)
    except errors.LocalEntryNotFoundError as error:
        if not _is_not_found(error.__cause__) or re.fullmatch("[0-9a-f]{40}", revision or ""):
            raise
    # A mirror may name a newer commit than it holds. Its files say which one it does hold.
    try:
        held = get_hf_file_metadata(hf_hub_url(repo, names[0], revision=revision)).commit_hash
    except errors.HfHubHTTPError as error:
        if _is_not_found(error):
            raise _no_file(repo, names[0]) from error
        raise
    folder = _snapshot(repo, held, names)
    hf_hub_download(repo, names[0], revision=revision)  # only now does the cached branch move to it
    return folder


def _fetch(repo: str, revision: str | None, names: list[str]) -> Path:
    try:
        return _download(repo, revision, names)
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
        with contextlib.suppress(OSError):  # it turns to its cache for most of them, but not a proxy's
            cached = _snapshot(repo, revision, names, cached=True)
            if (cached / names[0]).exists():
                return cached
        if isinstance(error, CheckpointError):
            raise
        cause = " ".join(str(error.__cause__ or error).split())
        raise CheckpointError(
            f"{repo} is not a local path, is not cached, and could not be downloaded: {cause}"
        ) from error
