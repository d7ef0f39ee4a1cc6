"""From files to a ModelConfig and named tensors."""

import os
import re
from pathlib import Path

from cudarun.checkpoint.folder import open_folder
from cudarun.checkpoint.weights import Checkpoint
from cudarun.errors import CheckpointError

__all__ = ["Checkpoint", "open_checkpoint"]

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?<!\.gguf)(?:/(?P<file>(?:[^/.][^/]*/)*[^/]+\.gguf))?")


def open_checkpoint(
    model: str | os.PathLike[str], *, revision: str | None = None, random_weights: bool = False
) -> Checkpoint:
    """Opens a folder, a GGUF file, a Hub id or "owner/repo/file.gguf". A local path wins over the Hub.

    Every setting and shape is checked here; the weights themselves are only mapped.
    """
    name = os.fspath(model)
    path = Path(os.path.expanduser(name))
    if not name or not os.path.exists(path):
        hub_name = _HUB_NAME.fullmatch(name) if isinstance(model, str) else None
        if hub_name is None:
            raise CheckpointError(
                f"{name!r} does not exist; give a folder, a .gguf file, a Hub id (owner/repo) "
                "or owner/repo/file.gguf"
            )
        # This import and the next are slow, so only the models that need them pay.
        from cudarun.checkpoint.hub import fetch_folder, fetch_gguf

        if hub_name["file"]:
            path = fetch_gguf(hub_name["repo"], hub_name["file"], revision)
        else:
            path = fetch_folder(name, revision, weights=not random_weights)
    if path.is_dir():
        return open_folder(path, name, random_weights)
    from cudarun.checkpoint.gguf_model import open_gguf

    return open_gguf(path, name, random_weights)
