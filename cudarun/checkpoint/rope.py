"""RoPE frequencies, in float32 and in transformers' order of operations."""

import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudarun.checkpoint.settings import Settings
from cudarun.model.rope import Rope

Floats = NDArray[np.floating[Any]]
_OUTER_KEYS = (
    "rope_theta",
    "partial_rotary_factor",
    "max_position_embeddings",
    "original_max_position_embeddings",
)


def read_rope(settings: Settings, head_size: int, *, partial: bool) -> tuple[Rope, int]:
    """Reads `rope_theta` with `rope_scaling` (transformers 4) or `rope_parameters` (5).

    With `partial`, RoPE may turn only a part of each head, and may have sections for an image's rows and
    columns (M-RoPE). A text token has the same position in every section, so they change nothing.

    Also returns how many positions the model supports with this scaling.
    """
    inner = settings.section("rope_scaling" if settings.get("rope_scaling") else "rope_parameters").values
    if any(isinstance(value, dict) for value in inner.values()):
        raise settings.refuse("rope_parameters", "cudarun needs the same RoPE in every layer")
    outer = {key: settings.get(key) for key in _OUTER_KEYS}
    rope = replace(settings, values={**outer, "rope_type": inner.get("type"), **inner})
    kind = rope.choice("rope_type", "default", "linear", "llama3", "yarn", "proportional")
    if not partial:
        rope.choice("mrope_section", None)
    if not partial and kind != "proportional":
        rope.choice("partial_rotary_factor", 1.0)
    turned = int(head_size * rope.number("partial_rotary_factor", 1.0))
    if turned % 2 or not 0 < turned <= head_size:
        raise rope.refuse("partial_rotary_factor", f"it must select whole pairs of a head of {head_size}")
    context = rope.integer("max_position_embeddings")
    theta = rope.number("rope_theta")
    if theta <= 1:
        raise rope.refuse("rope_theta", "cudarun needs a number above 1")
    paired = head_size if kind == "proportional" else turned
    exponents = np.arange(0, paired, 2, dtype=np.float32) / paired
    periods = (theta ** exponents.astype(np.float64)).astype(np.float32)  # positions per radian
    if kind == "yarn":
        return _yarn(rope, periods, theta, context)
    if kind == "llama3":
        frequencies = _llama3(rope, 1 / periods)
    elif kind == "proportional":  # the pairs of a whole head, of which the slow ones stand still
        frequencies = 1 / periods / rope.number("factor", 1.0)
        frequencies[turned // 2 :] = 0
    else:
        frequencies = 1 / periods / (rope.number("factor") if kind == "linear" else 1)
    return Rope(tuple(frequencies.tolist())), context


def _llama3(rope: Settings, frequencies: Floats) -> Floats:
    """Slows the pairs that turn few times in the original context, and blends those between."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise rope.refuse("high_freq_factor", "it must exceed low_freq_factor")
    turns = rope.integer("original_max_position_embeddings") / (2 * math.pi / frequencies)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    blended: Floats = (1 - kept) * frequencies / rope.number("factor") + kept * frequencies
    return blended


def _yarn(rope: Settings, periods: Floats, theta: float, context: int) -> tuple[Rope, int]:
    original = rope.integer("original_max_position_embeddings", context)
    factor = rope.number("factor", context / original)
    pairs = len(periods)

    def pair_turning(turns: float) -> float:
        return pairs * math.log(original / (turns * 2 * math.pi)) / math.log(theta)

    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    low, high = pair_turning(rope.number("beta_fast", 32)), pair_turning(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)
    magnitude = gain(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        magnitude = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    if rope.number("attn_factor", 1) != 1:  # some programs multiply the gain by it, and some replace the gain
        warnings.warn(
            f"{rope.file}: YaRN's attn_factor is not applied, as in transformers and llama.cpp", stacklevel=2
        )
    frequencies = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept
    magnitude = rope.number("attention_factor", magnitude)
    return Rope(tuple(frequencies.tolist()), magnitude), max(context, int(original * factor))
