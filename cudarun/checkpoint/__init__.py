"""From files to a ModelConfig and named tensors."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path

from cudarun.checkpoint.folder import open_folder
from cudarun.checkpoint.hub_names import parse_hub_name
from cudarun.checkpoint.weights import Checkpoint
from cudarun.errors import CheckpointError

__all__ = ["Checkpoint", "open_checkpoint"]


def open_checkpoint(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    random_weights: bool = False,
    before_download: Callable[[Checkpoint], object] | None = None,
) -> Checkpoint:
    """Opens a folder, a GGUF file, or a model on the Hub. A local path wins over the Hub.

    Every setting and shape is checked here; the weights themselves are only mapped. Weights that are yet
    to be downloaded are checked from their headers first. `before_download` may add checks of its own: it
    gets the model without the values of its weights, and raises to refuse it.
    """
    name = os.fspath(model)
    path = Path(os.path.expanduser(name))
    if name and os.path.exists(path):
        return _open(path, name, random_weights)
    hub_name = parse_hub_name(name, revision) if isinstance(model, str) else None
    if hub_name is None:
        raise CheckpointError(
            f"{name!r} does not exist; give a folder, a .gguf file, a Hub id (owner/repo), "
            "owner/repo:Q8_0 or owner/repo/file.gguf"
        )

    def check(preview: Path, has_tensors: bool) -> None:
        with warnings.catch_warnings(action="ignore"):  # the downloaded model gives the same notices
            checkpoint = _open(preview, name, random_weights or not has_tensors)
            if before_download:
                before_download(checkpoint)

    from cudarun.checkpoint.hub import fetch  # a slow import

    return _open(fetch(hub_name, check, weights=not random_weights), name, random_weights)


def _open(path: Path, name: str, random_weights: bool) -> Checkpoint:
    if path.is_dir():
        return open_folder(path, name, random_weights)
    from cudarun.checkpoint.gguf_model import open_gguf  # a slow import

    return open_gguf(path, name, random_weights)
