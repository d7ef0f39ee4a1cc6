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


def gguf_tensors(folder, config, architecture):
    """A folder's tensors, named and arranged as in llama.cpp."""
    arch = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    tensors, experts = {}, {}
    for name, tensor in read_tensors(folder).items():
        array = tensor.numpy()
        if architecture in ("llama", "granitemoe") and re.search("[qk]_proj", name):
            array = (
                array.reshape(-1, 2, config.head_dim // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
            )
        if match := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", name):
            experts.setdefault(match[1] + match[3], {})[int(match[2])] = array
        elif match := re.fullmatch(r"model.layers.(\d+).*input_linear.weight", name):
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
    """Converts a tiny checkpoint with the gguf package. `tensors` adds to or replaces its tensors."""
    config = model.config
    family = config.model_type
    architecture = {"qwen3_moe": "qwen3moe", "mistral": "llama", "mixtral": "llama"}.get(family, family)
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
        writer.add_expert_count(config.num_experts if family == "qwen3_moe" else config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if family == "qwen3_moe":
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if family == "granitemoe":
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    for key, value in (settings or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, array in (gguf_tensors(folder, config, architecture) | (tensors or {})).items():
        if array is not None:
            kind = types(name) if array.ndim > 1 else F32
            data = array if array.dtype == np.uint8 else gguf.quantize(np.ascontiguousarray(array), kind)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(folder.glob("model*.gguf"))
