"""The ways to name a model on the Hugging Face Hub, and which of a repository's files a name means."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import unquote

from cudarun.errors import CheckpointError

_SITE = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?P<path>[^?#]*?)/?(?:[?#].*)?")
_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?<!\.gguf)"
_FOLDERS = r"(?:[^/.][^/]*/)*"
_GGUF = rf"(?P<file>{_FOLDERS}[^/]+\.gguf)"
_PAGE = r"/(?:blob|resolve|tree)/(?P<revision>refs/pr/\d+|[^/]+)"
_FORMS = (
    re.compile(rf"{_REPO}(?::(?P<quantization>\w[\w.-]*))?"),
    # A link to a GGUF means that file. A link to the top folder, or a model's file in it, means the folder.
    re.compile(rf"{_REPO}{_PAGE}(?:/{_GGUF}|/[^/]+\.(?:json|safetensors|md))?"),
    re.compile(rf"{_REPO}/{_GGUF}"),
)
_SHARD_NUMBER = re.compile(r"-(\d{5})-of-\d{5}(?=\.gguf$)")
# Image encoders, layers that draft tokens (MTP), and calibration data.
_NOT_A_MODEL = re.compile(r"mmproj|(?:^|/)mtp-[^/]*$|imatrix\.gguf$", re.IGNORECASE)


@dataclass(frozen=True)
class HubName:
    repo: str
    revision: str | None
    file: str | None = None  # a GGUF by its path
    quantization: str | None = None  # or by its type


def parse_hub_name(name: str, revision: str | None) -> HubName | None:
    """None if the name has no form that the Hub's names have."""
    link = _SITE.fullmatch(name)
    path = unquote(link["path"]) if link else name
    match = next(filter(None, (form.fullmatch(path) for form in _FORMS)), None)
    if match is None:
        return None
    found = match.groupdict()
    linked = found.get("revision", revision)
    if revision not in (None, linked):
        raise CheckpointError(
            f"{name} names the revision {linked!r}, but revision is {revision!r}; give only one"
        )
    return HubName(found["repo"], linked, found.get("file"), found.get("quantization"))


def gguf_models(files: Iterable[str]) -> list[str]:
    """The GGUF files that hold models. The first shard stands for a split one."""
    return sorted(
        file
        for file in files
        if file.endswith(".gguf")
        and not _NOT_A_MODEL.search(file)
        and ((shard := _SHARD_NUMBER.search(file)) is None or int(shard[1]) == 1)
    )


def choose_gguf(repo: str, quantization: str, files: Iterable[str]) -> str:
    """The one model of that quantisation. Q6_K does not mean Q6_K_L, nor F16 BF16."""
    models = gguf_models(files)
    if not models:
        raise CheckpointError(f"{repo} has no GGUF files; for its safetensors, leave out ':{quantization}'")
    if quantization in models:
        return quantization
    at_end, anywhere = r"\.gguf$", "[-./]"
    for after in (at_end, anywhere):
        pattern = re.compile(rf"(?:^|[-._/]){re.escape(quantization)}{after}", re.IGNORECASE)
        matching = [model for model in models if pattern.search(_SHARD_NUMBER.sub("", model))]
        if len(matching) == 1:
            return matching[0]
        if matching:
            raise CheckpointError(f"{repo} has several {quantization} files; {ask_to_choose(repo, matching)}")
    raise CheckpointError(f"{repo} has no {quantization} file; {ask_to_choose(repo, models)}")


def ask_to_choose(repo: str, models: Iterable[str]) -> str:
    return f"name one as {repo}/FILE: {', '.join(models)}"
