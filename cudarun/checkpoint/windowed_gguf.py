"""How a GGUF says which layers have a sliding window."""

from cudarun.checkpoint.attention import FULL_LAYER, SLIDING_LAYER, every_nth_is_full
from cudarun.checkpoint.settings import Settings
from cudarun.model.limits import MAX_LAYERS

PATTERN_KEY = "attention.sliding_window_pattern"


def read_window_pattern(settings: Settings, stated: Settings, usual_interval: int) -> list[str]:
    """As `layer_types`. The file says of each layer whether it slides, or how often one does not."""
    layers, slides = settings.integer("num_hidden_layers", most=MAX_LAYERS), stated.get(PATTERN_KEY)
    if not isinstance(slides, list):
        return every_nth_is_full(stated.integer(PATTERN_KEY, usual_interval), layers)
    if len(slides) != layers or any(flag not in (False, True) for flag in slides):
        raise stated.refuse(PATTERN_KEY, f"cudarun needs true or false for each of the {layers} layers")
    return [SLIDING_LAYER if flag else FULL_LAYER for flag in slides]
