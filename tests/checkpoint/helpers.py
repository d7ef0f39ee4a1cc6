"""Ways to edit, convert and compare tiny checkpoints."""

import json
import re

import gguf
import numpy as np
import safetensors.torch
import torch

import cudarun
from cudarun.model.tensors import to_float32

IDS = np.random.default_rng(0).integers(0, 259, 40).tolist()
F32 = gguf.GGMLQuantizationType.F32
Q8_0 = gguf.GGMLQuantizationType.Q8_0
ARCHITECTURES = {"qwen3_moe": "qwen3moe", "mistral": "llama", "mixtral": "llama"}
ARCHITECTURES |= {"qwen3_5": "qwen35", "qwen3_5_moe": "qwen35moe"}
HYBRID_ARCHITECTURES = ("qwen35", "qwen35moe")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def logits(model, **options):
    with cudarun.load(model, device="cpu", weights="bf16", **options) as llm:
        return llm.logits(IDS)


def assert_matches(path, model):
    expected = model(torch.tensor([IDS])).logits[0].numpy()
    np.testing.assert_allclose(logits(path), expected, rtol=0, atol=2e-4, equal_nan=False)


def assert_same_weights(first, second):
    assert first.sources.keys() == second.sources.keys()
    for key in first.sources:
        np.testing.assert_array_equal(
            to_float32(first.matrix(*key)), to_float32(second.matrix(*key)), str(key)
        )


def edit_config(folder, drop=(), **changes):
    file = folder / "config.json"
    kept = {key: value for key, value in json.loads(file.read_text()).items() if key not in drop}
    file.write_text(json.dumps(kept | changes))


def read_tensors(folder):
    return safetensors.torch.load((folder / "model.safetensors").read_bytes())


def edit_tensors(folder, changes):
    """A value of None removes its tensor."""
    tensors = {
        name: value.clone() for name, value in (read_tensors(folder) | changes).items() if value is not None
    }
    (folder / "model.safetensors").unlink()  # a mapping of the old file stays valid
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def _convert_hybrid_tensor(name, array, config):
    key_heads, size = config.linear_num_key_heads, config.linear_value_head_dim
    heads = np.arange(config.linear_num_value_heads).reshape(key_heads, -1).T.ravel()
    values = (heads[:, None] * size + np.arange(size)).ravel()
    keys = np.arange(2 * key_heads * config.linear_key_head_dim)
    channels = np.concatenate([keys, len(keys) + values])
    name = name.replace(".language_model.", ".")
    match name.partition("linear_attn.")[2].removesuffix(".weight"):
        case "in_proj_qkv":
            return name, array[channels]
        case "conv1d":
            return name, array[channels, 0]
        case "in_proj_z":
            return name, array[values]
        case "out_proj":
            return name, array[:, values]
        case "in_proj_a" | "in_proj_b":
            return name, array[heads]
        case "A_log":
            return name, -np.exp(array[heads])
        case "dt_bias":
            return name.replace("dt_bias", "dt_proj.bias"), array[heads]
        case "" if name.endswith("norm.weight"):
            return name, array + 1
    return name, array


def _add_hybrid_settings(writer, config):
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    writer.add_rope_dimension_count(int(config.head_dim * config.rope_parameters["partial_rotary_factor"]))
    recurrent = [kind == "linear_attention" for kind in config.layer_types]
    writer.add_array(f"{writer.arch}.attention.recurrent_layers", recurrent)
    if writer.arch == "qwen35moe":
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)


def gguf_tensors(folder, config, architecture):
    """A folder's tensors, named and arranged as in llama.cpp."""
    arch = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    tensors, experts = {}, {}
    for name, tensor in read_tensors(folder).items():
        array = tensor.numpy()
        if architecture in HYBRID_ARCHITECTURES:
            name, array = _convert_hybrid_tensor(name, array, config)
        if architecture in ("llama", "granitemoe") and re.search("[qk]_proj", name):
            array = (
                array.reshape(-1, 2, config.head_dim // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
            )
        if match := re.fullmatch(r"model.layers.(\d+).mlp.experts.down_proj", name):
            tensors[f"blk.{match[1]}.ffn_down_exps.weight"] = array
        elif match := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", name):
            experts.setdefault(match[1] + match[3], {})[int(match[2])] = array
        elif match := re.fullmatch(r"model.layers.(\d+).*(input_linear.weight|experts.gate_up_proj)", name):
            for half, values in zip(("gate", "up"), np.split(array, 2, axis=1), strict=True):
                tensors[f"blk.{match[1]}.ffn_{half}_exps.weight"] = values
        else:
            tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = array
    for name, arrays in experts.items():
        tensors[names.get_name(name, try_suffixes=(".weight",))] = np.stack(
            [arrays[e] for e in sorted(arrays)]
        )
    return tensors


def save_gguf(folder, model, *, settings=None, tensors=None, types=lambda name: F32, **writer_options):
    """Converts a tiny checkpoint with the gguf package.

    `settings` and `tensors` add to or replace its own, and a value of None removes one.
    """
    config = model.config
    family = config.model_type.removesuffix("_text")
    architecture = ARCHITECTURES.get(family, family)
    writer = gguf.GGUFWriter(folder / "model.gguf", architecture, **writer_options)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("none")
    if hasattr(config, "num_experts_per_tok"):
        writer.add_expert_count(config.num_experts if family.endswith("_moe") else config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if architecture in HYBRID_ARCHITECTURES:
        _add_hybrid_settings(writer, config)
    if family.endswith("_moe"):
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if family == "granitemoe":
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    for key, value in (settings or {}).items():
        if value is None:
            del writer.kv_data[0][key]
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, array in (gguf_tensors(folder, config, architecture) | (tensors or {})).items():
        if array is not None:
            kind = F32 if array.ndim == 1 or "conv1d" in name or "inp_shexp" in name else types(name)
            data = array if array.dtype == np.uint8 else gguf.quantize(np.ascontiguousarray(array), kind)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(folder.glob("model*.gguf"))
