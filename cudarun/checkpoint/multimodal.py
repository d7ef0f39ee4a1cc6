"""Finds the text model within a checkpoint that also sees or hears."""

from collections.abc import Mapping

from cudarun.checkpoint.settings import Settings
from cudarun.checkpoint.stored import StoredTensor

# The towers for images and sound, and the layer that drafts tokens (MTP). None changes what text gives.
_SKIPPED_MODULES = ("visual", "mtp", "vision_tower", "embed_vision", "audio_tower", "embed_audio")
SKIPPED_PREFIXES = tuple(f"{prefix}{module}." for module in _SKIPPED_MODULES for prefix in ("model.", ""))
_TEXT_MODEL = "model.language_model."
_TIED = "tie_word_embeddings"


def text_settings(settings: Settings) -> Settings:
    """A multimodal config.json has the text model's settings in a section, but for these few."""
    text = settings.section("text_config")
    if not text.values:
        return settings
    outer = {
        "model_type": settings.get("model_type"),
        "quantization_config": settings.get("quantization_config", text.get("quantization_config")),
        "eos_token_id": settings.integers("eos_token_id") + text.integers("eos_token_id"),
    }
    if settings.get(_TIED) is not None:
        outer[_TIED] = settings.flag(_TIED) or text.flag(_TIED)
    return text.updated(outer)


def text_name(name: str) -> str:
    """What a model for text alone calls this tensor."""
    return name.replace(_TEXT_MODEL, "model.", 1)


def text_tensors(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """If both of a tensor's names are in use, the longer stays, and is refused as one without a place."""
    return {name if text_name(name) in stored else text_name(name): stored[name] for name in stored}
