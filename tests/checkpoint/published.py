"""Tiny checkpoints laid out as Qwen3.5's releases are: a text model beside a vision tower and an MTP layer.

The GGUFs in converted/ were made from them by llama.cpp's converter (as llama-cpp-python 0.3.38 ships it).
To make them again, with the converter's requirements installed:

    python -m tests.checkpoint.published path/to/llama.cpp
"""

import json
import runpy
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers

from tests.text.vocabularies import CHATML, byte_level, save_tokenizer

CONVERTED = Path(__file__).with_name("converted")
TEXT_SHARD, OTHER_SHARD = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
_TEXT = {
    "vocab_size": 320,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "mtp_num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "max_position_embeddings": 512,
    "eos_token_id": 0,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_MLPS = {
    "qwen3_5": {"intermediate_size": 32},
    "qwen3_5_moe": {
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
}
_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
_VISION |= {"patch_size": 2, "num_position_embeddings": 4}


def draw(name, shape):
    """Values that bf16 holds exactly. NumPy never changes RandomState, so they are those of converted/."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if name.endswith("A_log"):
        values -= 3
    elif name.endswith("linear_attn.norm.weight"):
        values = 1 + values / 5
    elif "embed_tokens" not in name:
        values *= shape[-1] ** -0.5
    return torch.from_numpy(values).bfloat16()


def save_published(folder, family, **text_overrides):
    """Saves the model in bf16 with a tokenizer, and returns it in float32."""
    text = _TEXT | _MLPS[family] | text_overrides
    tied = text.get("tie_word_embeddings", False)
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=dict(_VISION), tie_word_embeddings=tied
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    tensors = {}
    for name, weight in model.eval().requires_grad_(False).named_parameters():
        tensors[name] = draw(name, weight.shape)
        weight.copy_(tensors[name])
    others = {name: tensors.pop(name) for name in list(tensors) if name.startswith("model.visual.")}
    others |= _mtp_tensors(tensors, config.text_config)
    shards = {TEXT_SHARD: tensors, OTHER_SHARD: others}
    for file, shard in shards.items():
        safetensors.torch.save_file(shard, folder / file)
    index = {"metadata": {}, "weight_map": {name: file for file, shard in shards.items() for name in shard}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.architectures = [type(model).__name__]
    config.text_config.full_attention_interval = text["full_attention_interval"]  # transformers drops it
    config.save_pretrained(folder)
    save_tokenizer(folder, byte_level(), bos_token=None, eos_token="<|im_end|>", chat_template=CHATML)
    return model


def _mtp_tensors(tensors, config):
    """A layer like the last, and what joins it to the model."""
    last, hidden = f"model.language_model.layers.{config.num_hidden_layers - 1}.", config.hidden_size
    shapes = {
        name.replace(last, "mtp.layers.0."): tensor.shape for name, tensor in tensors.items() if last in name
    }
    shapes |= {
        f"mtp.{norm}.weight": (hidden,) for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    shapes["mtp.fc.weight"] = (hidden, 2 * hidden)
    return {name: draw(name, shape) for name, shape in shapes.items()}


def convert(llama_cpp, folder, out, *flags):
    """Runs the converter. It knows vocabularies by their hashes, so it has to be told the tiny one's kind."""
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    from conversion.base import TextModel

    TextModel.get_vocab_base_pre = lambda self, tokenizer: "qwen35"
    sys.argv = ["convert", str(folder), "--outfile", str(out), "--model-name", "tiny", *flags]
    runpy.run_path(str(llama_cpp / "convert_hf_to_gguf.py"), run_name="__main__")


def remake_converted(llama_cpp, save, families):
    """Writes each family's GGUF in converted/, from the folder that `save` fills."""
    for family in families:
        with tempfile.TemporaryDirectory() as temporary:
            save(Path(temporary), family)
            convert(llama_cpp, temporary, CONVERTED / f"{family}.gguf", "--outtype", "bf16")


if __name__ == "__main__":
    remake_converted(Path(sys.argv[1]), save_published, _MLPS)
