"""Fetches from the Hugging Face Hub just the files that a model needs, or finds them in its cache."""

import contextlib
import glob
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import (
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    model_info,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils.tqdm import tqdm

from cudarun.checkpoint.files import ADAPTER_CONFIG, OTHER_TOKENIZER_FILES
from cudarun.checkpoint.folder import needed_files
from cudarun.checkpoint.gguf_file import shard_names
from cudarun.checkpoint.hub_names import HubName, ask_to_choose, choose_gguf, gguf_models
from cudarun.checkpoint.hub_preview import preview
from cudarun.checkpoint.safetensors_file import INDEX, SINGLE
from cudarun.errors import CheckpointError

# Opens a folder or a GGUF file, and raises if it cannot be run. The flag says whether it has its tensors.
Check = Callable[[Path, bool], None]

_SETTINGS_FILES = ["config.json", "generation_config.json", INDEX]
_SMALL_FILES = [
    *_SETTINGS_FILES,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    ADAPTER_CONFIG,
]
# Faults of the name and not of the network. A gated repository's error is of the first kind.
_REFUSALS = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError)
_LISTING_TIMEOUT_SECONDS = 10
_QUIET_SECONDS = 0.5


class _LateBar(tqdm):
    """Appears only once there is something to wait for, so that a cached model loads in silence."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._due = time.monotonic() + _QUIET_SECONDS
        super().__init__(*args, **kwargs | {"delay": _QUIET_SECONDS})  # type: ignore[no-untyped-call]

    def display(self, *args: Any, **kwargs: Any) -> Any:
        return time.monotonic() > self._due and super().display(*args, **kwargs)


def fetch(name: HubName, check: Check, *, weights: bool) -> Path:
    """The model's folder or GGUF file in the cache. `check` may refuse it before its weights are fetched."""
    repo, revision, file = name.repo, name.revision, name.file
    if name.quantization:
        file = _find_gguf(repo, name.quantization, revision)
    return _fetch_gguf(repo, file, revision, check) if file else _fetch_folder(repo, revision, check, weights)


def _fetch_folder(repo: str, revision: str | None, check: Check, weights: bool) -> Path:
    if weights and not any(_is_cached(repo, revision, file) for file in (SINGLE, INDEX)):
        try:
            files = _list_files(repo, revision)
        except CheckpointError:  # a mirror may serve files that it cannot list
            files = []
        if {SINGLE, INDEX}.isdisjoint(files) and (models := gguf_models(files)):
            raise CheckpointError(f"{repo} has its weights only as GGUF files; {ask_to_choose(repo, models)}")
    folder = fetch_files(repo, revision, _SMALL_FILES)
    if not weights:
        return folder
    commit, shards = folder.name, needed_files(folder, repo)  # the folder is named after its commit
    if not all((folder / shard).exists() for shard in shards):
        check(folder, False)
        settings = [path for name in _SETTINGS_FILES if (path := folder / name).exists()]
        preview(repo, commit, shards, settings, lambda stand_ins: check(stand_ins, True))
    others = () if (folder / "tokenizer.json").exists() else OTHER_TOKENIZER_FILES
    return fetch_files(repo, commit, [*shards, *others])


def _fetch_gguf(repo: str, file: str, revision: str | None, check: Check) -> Path:
    shards = shard_names(file)
    if not all(_is_cached(repo, revision, shard) for shard in shards):
        preview(repo, revision, shards, [], lambda stand_ins: check(stand_ins / file, True))
    path = fetch_files(repo, revision, shards) / file
    if not path.exists():
        raise _no_file(repo, file)
    return path


def _is_cached(repo: str, revision: str | None, file: str) -> bool:
    try:
        return isinstance(try_to_load_from_cache(repo, file, revision=revision), str)
    except errors.HFValidationError:
        return False


def _list_files(repo: str, revision: str | None) -> list[str]:
    try:
        about = model_info(repo, revision=revision, timeout=_LISTING_TIMEOUT_SECONDS)
    except Exception as error:
        raise _explain(error, repo, revision) from error
    return [file.rfilename for file in about.siblings or ()]


def _find_gguf(repo: str, quantization: str, revision: str | None) -> str:
    """Chooses among the repository's files, or among the cached ones if the Hub does not list them."""
    try:
        files = _list_files(repo, revision)
    except CheckpointError:
        with contextlib.suppress(OSError, CheckpointError, errors.HFValidationError):
            folder = _snapshot(repo, revision, [], cached=True)
            cached = [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")]
            return choose_gguf(repo, quantization, cached)
        raise
    return choose_gguf(repo, quantization, files)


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


def fetch_files(repo: str, revision: str | None, names: list[str]) -> Path:
    """The repository's folder in the cache, with those of the files that it has."""
    try:
        return _download(repo, revision, names)
    except _REFUSALS as error:
        raise _explain(error, repo, revision) from error
    except Exception as error:  # the client's transports and their errors differ between versions
        with contextlib.suppress(OSError):  # it turns to its cache for most of them, but not a proxy's
            cached = _snapshot(repo, revision, names, cached=True)
            if (cached / names[0]).exists():
                return cached
        if isinstance(error, CheckpointError):
            raise
        raise _explain(error, repo, revision) from error


def _explain(error: Exception, repo: str, revision: str | None) -> CheckpointError:
    if isinstance(error, errors.GatedRepoError):
        return CheckpointError(
            f"{repo} is gated: accept its terms at https://huggingface.co/{repo}, then run `hf auth login`"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return CheckpointError(f"{repo} has no revision {revision!r} on the Hugging Face Hub")
    if isinstance(error, _REFUSALS):
        return CheckpointError(
            f"{repo} is neither a local path nor a model on the Hugging Face Hub; check the spelling, "
            "or run `hf auth login` if it is private"
        )
    cause = " ".join(str(error.__cause__ or error).split())
    return CheckpointError(f"{repo} is not a local path, is not cached, and could not be downloaded: {cause}")
