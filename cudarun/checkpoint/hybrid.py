"""What all files of Qwen3.5 and its successors have in common. Their layers are DeltaNet or attention."""

from dataclasses import replace

from cudarun.checkpoint.attention import FULL_LAYER, every_nth_is_full, read_layer_types
from cudarun.checkpoint.settings import Settings
from cudarun.checkpoint.stored import StoredTensor
from cudarun.model.blocks import BlockSpec
from cudarun.model.blocks.attention import AttentionSpec
from cudarun.model.blocks.delta_net import DeltaNetSpec
from cudarun.model.limits import DELTA_HEAD_SIZES, MAX_TAPS, MAX_WIDTH, MIN_TAPS

DELTA_LAYER = "linear_attention"  # as `layer_types` names it
_USUAL_INTERVAL = 4
# Tensors that files may give one more axis than the specs do, by the end of their names.
_UNIT_AXES = {".conv1d.weight": 1, ".shared_expert_gate.weight": 0, ".ffn_gate_inp_shexp.weight": 0}


def hybrid_mixers(settings: Settings, attention: AttentionSpec, layers: int) -> list[BlockSpec]:
    settings.choice("attn_output_gate", True)
    settings.choice("output_gate_type", "silu", "swish")  # of DeltaNet; attention's gate is a sigmoid
    delta_net, gated = _delta_net(settings), replace(attention, output_gate=True)
    interval = settings.integer("full_attention_interval", _USUAL_INTERVAL)
    kinds = read_layer_types(settings, every_nth_is_full(interval, layers, DELTA_LAYER), DELTA_LAYER)
    if FULL_LAYER not in kinds:
        key = "full_attention_interval" if settings.get("layer_types") is None else "layer_types"
        raise settings.refuse(key, "cudarun needs attention in at least one layer")
    return [delta_net if kind == DELTA_LAYER else gated for kind in kinds]


def _delta_net(settings: Settings) -> DeltaNetSpec:
    value_heads = settings.integer("linear_num_value_heads", most=MAX_WIDTH // max(DELTA_HEAD_SIZES))
    key_heads = settings.integer("linear_num_key_heads")
    if value_heads % key_heads:
        raise settings.refuse("linear_num_key_heads", f"it must divide the {value_heads} value heads")
    taps = settings.integer("linear_conv_kernel_dim")
    if not MIN_TAPS <= taps <= MAX_TAPS:
        raise settings.refuse("linear_conv_kernel_dim", f"cudarun needs {MIN_TAPS} to {MAX_TAPS}")
    return DeltaNetSpec(
        key_heads=key_heads,
        value_heads=value_heads,
        key_size=_head_size(settings, "linear_key_head_dim"),
        value_size=_head_size(settings, "linear_value_head_dim"),
        taps=taps,
    )


def _head_size(settings: Settings, key: str) -> int:
    settings.choice(key, *DELTA_HEAD_SIZES)
    return settings.integer(key)


def without_unit_axis(name: str, tensor: StoredTensor) -> StoredTensor:
    """The tensor in the shape that its spec gives. One that does not fit is left for the check of shapes."""
    if tensor.decode is not None or tensor.array.shape != tensor.shape:  # it is quantised
        return tensor
    shape = shape_without_unit_axis(name, tensor.shape)
    return replace(tensor, shape=shape, array=tensor.array.reshape(shape))


def shape_without_unit_axis(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    for ending, axis in _UNIT_AXES.items():
        if name.endswith(ending) and len(shape) == axis + 2 and shape[axis] == 1:
            return shape[:axis] + shape[axis + 1 :]
    return shape
