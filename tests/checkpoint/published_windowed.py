"""Tiny checkpoints laid out as the releases of gpt-oss and Gemma 4 are.

gpt-oss has MXFP4 experts, and Gemma a vision tower. To make their GGUFs in converted/ again:

    python -m tests.checkpoint.published_windowed path/to/llama.cpp
"""

import json
import sys
import zlib
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.checkpoint.published import draw, remake_converted
from tests.text.vocabularies import byte_level, gemma_style, save_tokenizer
from tests.tiny import tiny_config

_SMALL = {"vocab_size": 320, "hidden_size": 32, "num_attention_heads": 2, "head_dim": 32}
_GEMMA = _SMALL | {"intermediate_size": 32, "global_head_dim": 64, "num_experts": 3}
_SETTINGS = {
    "gpt_oss": _SMALL | {"intermediate_size": 64, "num_key_value_heads": 1, "num_local_experts": 3},
    "gemma4": _GEMMA | {"num_experts": None},
    "gemma4_moe": _GEMMA,
}
_VISION = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "head_dim": 8, "patch_size": 2}
_VISION |= {"num_attention_heads": 1, "num_key_value_heads": 1, "position_embedding_size": 4}


def save_release(folder, family, **overrides):
    """Saves the model in bf16 with a tokenizer, and returns it in float32."""
    config = text = tiny_config(family, **_SETTINGS[family] | overrides)
    if family == "gpt_oss":
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    else:
        config = transformers.Gemma4Config(text_config=text, vision_config=dict(_VISION))
        model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    tensors = {}
    for name, weight in model.eval().requires_grad_(False).state_dict().items():
        if family == "gpt_oss" and name.endswith("_proj"):
            codes, exponents = _draw_mxfp4(name, weight.shape)
            tensors |= {f"{name}_blocks": codes, f"{name}_scales": exponents}
            weight.copy_(convert_moe_packed_tensors(codes, exponents))
        elif name != "lm_head.weight" or not config.tie_word_embeddings:
            tensors[name] = _draw_floats(name, weight.shape, config.tie_word_embeddings)
            weight.copy_(tensors[name])
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config.architectures = [type(model).__name__]
    settings = json.loads(config.to_json_string())
    if family == "gpt_oss":
        settings["quantization_config"] = {"quant_method": "mxfp4"}
        save_tokenizer(folder, byte_level(), bos_token=None)
    else:
        _use_published_keys(settings["text_config"])
        save_tokenizer(folder, gemma_style(text.vocab_size), bos_token="<bos>", eos_token="<eos>")
    (folder / "config.json").write_text(json.dumps(settings))
    return model


def _draw_floats(name, shape, tied):
    values = draw(name, shape).float()
    if name.endswith(("q_norm.weight", "k_norm.weight")):
        values = (1 + values) * shape[0] ** -0.25
    elif name.endswith(("scale", "scalar")) or "norm" in name:
        values = 1 + values / 3
    elif tied and "embed_tokens" in name:
        values *= shape[-1] ** -0.5
    return values.bfloat16()


def _draw_mxfp4(name, shape):
    experts, columns, rows = shape
    random = np.random.RandomState(zlib.crc32(name.encode()))
    codes = random.randint(0, 256, (experts, rows, columns // 32, 16))
    exponents = random.randint(0, 3, codes.shape[:-1]) + (124 if "gate_up" in name else 118)
    return torch.from_numpy(codes.astype(np.uint8)), torch.from_numpy(exponents.astype(np.uint8))


def _use_published_keys(text):
    """transformers now saves the global layers' heads layer by layer."""
    (own,) = text.pop("per_layer_config").values()
    text |= {"global_head_dim": own["head_dim"], "num_global_key_value_heads": own["num_key_value_heads"]}


if __name__ == "__main__":
    remake_converted(Path(sys.argv[1]), save_release, _SETTINGS)
