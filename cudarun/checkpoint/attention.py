"""Reads the settings of attention: its heads, and which layers have which kind."""

from dataclasses import replace

from cudarun.checkpoint.settings import Settings
from cudarun.model.limits import HEAD_SIZE_MULTIPLE, MAX_HEAD_SIZE, MAX_HEADS_PER_KV_HEAD, MAX_WIDTH

FULL_LAYER, SLIDING_LAYER = "full_attention", "sliding_attention"  # as `layer_types` names them


def read_heads(settings: Settings, hidden: int, wide_sizes: tuple[int, ...]) -> tuple[int, int, int]:
    """The query heads, the KV heads and their size. Only `wide_sizes` may be above MAX_HEAD_SIZE."""
    heads = settings.integer("num_attention_heads", most=MAX_WIDTH // MAX_HEAD_SIZE)
    kv_heads = settings.integer("num_key_value_heads", heads)
    if heads % kv_heads or heads // kv_heads > MAX_HEADS_PER_KV_HEAD:
        raise settings.refuse(
            "num_key_value_heads",
            f"it must divide the {heads} query heads into groups of at most {MAX_HEADS_PER_KV_HEAD}",
        )
    settings = replace(settings, values={"head_dim": settings.get("head_dim", hidden // heads)})
    head_size = settings.integer("head_dim", most=max(wide_sizes, default=MAX_HEAD_SIZE))
    if head_size > MAX_HEAD_SIZE and head_size not in wide_sizes:
        wide = ", ".join(map(str, wide_sizes))
        raise settings.refuse("head_dim", f"cudarun needs {wide}, or at most {MAX_HEAD_SIZE}")
    if head_size % HEAD_SIZE_MULTIPLE:
        raise settings.refuse("head_dim", f"cudarun needs a multiple of {HEAD_SIZE_MULTIPLE}")
    return heads, kv_heads, head_size


def every_nth_is_full(interval: int, layers: int, other: str = SLIDING_LAYER) -> list[str]:
    return [other if (layer + 1) % interval else FULL_LAYER for layer in range(layers)]


def read_layer_types(settings: Settings, default: list[str], other: str = SLIDING_LAYER) -> list[str]:
    """Each layer has full attention, or is of the `other` kind."""
    kinds = settings.get("layer_types", default)
    if not isinstance(kinds, list) or len(kinds) != len(default):
        raise settings.refuse("layer_types", f"cudarun needs an entry for each of the {len(default)} layers")
    if any(kind not in (other, FULL_LAYER) for kind in kinds):
        raise settings.refuse("layer_types", f"cudarun supports only {other!r}, {FULL_LAYER!r}")
    return kinds
