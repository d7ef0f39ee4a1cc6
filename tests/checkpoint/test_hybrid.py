"""Qwen3.5's checkpoints as they are published: multimodal safetensors, FP8, and llama.cpp's GGUFs."""

import json
import re

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

import cudarun
from cudarun import CheckpointError, RequestError
from cudarun.checkpoint import open_checkpoint
from cudarun.checkpoint.safetensors_file import INDEX
from tests.checkpoint.helpers import (
    YARN,
    assert_matches,
    assert_same_weights,
    edit_config,
    edit_tensors,
    logits,
    read_tensors,
    save_gguf,
)
from tests.checkpoint.published import CONVERTED, OTHER_SHARD, TEXT_SHARD, save_published
from tests.tiny import HYBRID_FAMILIES, save_tiny


def join_shards(folder):
    """Leaves all the tensors in one file, as the smallest releases have them."""
    shards = [safetensors.torch.load((folder / file).read_bytes()) for file in (TEXT_SHARD, OTHER_SHARD)]
    safetensors.torch.save_file(shards[0] | shards[1], folder / "model.safetensors")
    (folder / INDEX).unlink()


def edit_text_config(folder, **changes):
    edit_config(folder, text_config=json.loads((folder / "config.json").read_text())["text_config"] | changes)


@pytest.mark.parametrize("family", HYBRID_FAMILIES)
def test_release_and_its_converted_gguf_match_transformers(tmp_path, family):
    model = save_published(tmp_path, family)
    (tmp_path / OTHER_SHARD).unlink()
    assert_matches(tmp_path, model)
    assert open_checkpoint(CONVERTED / f"{family}.gguf").config.family == family
    assert_matches(CONVERTED / f"{family}.gguf", model)


def test_other_tensors_may_share_a_file_with_a_tied_text_model(tmp_path):
    model = save_published(tmp_path, "qwen3_5", tie_word_embeddings=True)
    join_shards(tmp_path)
    assert {"mtp.fc.weight", "model.visual.patch_embed.proj.weight"} <= read_tensors(tmp_path).keys()
    assert_matches(tmp_path, model)


def test_transformers_may_have_saved_the_whole_model_or_its_base(tmp_path):
    model = save_published(tmp_path, "qwen3_5_moe", tie_word_embeddings=True)
    for name, saved in {"whole": model, "base": model.model, "text": model.model.language_model}.items():
        saved.save_pretrained(tmp_path / name)
        assert_same_weights(open_checkpoint(tmp_path / name), open_checkpoint(tmp_path))


def test_fp8_release_matches_transformers(tmp_path):
    model = save_published(tmp_path, "qwen3_5_moe")
    scales = {}
    for name, weight in model.named_parameters():
        if re.search(r"language_model.*(_proj|_qkv|_z)(\.weight)?$", name):
            scale = 2.0 ** torch.randint(
                -9, -5, (*weight.shape[:-2], *(size // 32 for size in weight.shape[-2:]))
            )
            factors = scale.repeat_interleave(32, -1).repeat_interleave(32, -2)
            fp8 = (weight / factors).clamp(-448, 448).to(torch.float8_e4m3fn)
            weight.copy_(fp8.float() * factors)
            scales |= {name: fp8, f"{name}_scale_inv": scale.bfloat16()}
    join_shards(tmp_path)
    edit_tensors(tmp_path, scales | {"mtp.fc.weight_scale_inv": torch.ones(1, 2)})
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    with pytest.warns(UserWarning, match="quantised tensors"):
        assert_matches(tmp_path, model)


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_parameters": YARN | {"rope_theta": 5000.0, "partial_rotary_factor": 0.5}, "head_dim": 64},
        {"linear_num_value_heads": 2, "linear_value_head_dim": 64, "linear_conv_kernel_dim": 2},
    ],
)
def test_unusual_shape_matches_transformers(tmp_path, settings):
    model = save_tiny(tmp_path, "qwen3_5", **settings)
    assert_matches(tmp_path, model)
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 128}
    stated = {f"qwen35.rope.scaling.{key}": value for key, value in scaling.items()}
    assert_matches(
        save_gguf(tmp_path, model, settings=stated if "rope_parameters" in settings else {}), model
    )


def test_the_ggufs_of_other_tests_are_laid_out_as_the_converter_does(tmp_path):
    model = save_published(tmp_path, "qwen3_5_moe")
    text = {name: weight for name, weight in model.state_dict().items() if "visual" not in name}
    safetensors.torch.save_file(text, tmp_path / "model.safetensors")
    model.config.text_config.intermediate_size = 32
    model.config = model.config.text_config
    ours, theirs = (
        open_checkpoint(save_gguf(tmp_path, model)),
        open_checkpoint(CONVERTED / "qwen3_5_moe.gguf"),
    )
    assert ours.config.layers == theirs.config.layers
    for key in theirs.sources:
        values = [np.asarray(file.matrix(*key), np.float32) for file in (ours, theirs)]
        np.testing.assert_allclose(*values, rtol=1e-6, err_msg=str(key))


def test_older_gguf_gives_only_the_interval_of_its_attention(tmp_path):
    kinds = ["linear_attention", "linear_attention", "full_attention"]
    model = save_tiny(tmp_path, "qwen3_5", layer_types=kinds)
    settings = {"qwen35.attention.recurrent_layers": None, "qwen35.full_attention_interval": 3}
    assert_matches(save_gguf(tmp_path, model, settings=settings), model)


@pytest.mark.filterwarnings("ignore:.*has quantised tensors")
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_quantised_gguf_runs_as_its_decoded_values_do(tmp_path, kind):
    kind, model = gguf.GGMLQuantizationType[kind], save_tiny(tmp_path, "qwen3_5_moe")
    quantised = save_gguf(tmp_path, model, types=lambda name: kind).rename(tmp_path / "quantised.gguf")
    stored = gguf.GGUFReader(quantised).tensors
    decoded = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in stored}
    expected = logits(save_gguf(tmp_path, model, tensors=decoded))
    np.testing.assert_allclose(logits(quantised), expected, rtol=0, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("as_gguf", [False, True])
def test_the_end_of_a_turn_ends_a_reply_though_config_json_names_another_token(tmp_path, as_gguf):
    save_published(tmp_path, "qwen3_5")
    with cudarun.load(CONVERTED / "qwen3_5.gguf" if as_gguf else tmp_path, device="cpu") as llm:
        (end,) = llm.tokenizer.encode("<|im_end|>")
        assert end not in open_checkpoint(tmp_path).config.eos_token_ids
        (reply,) = llm.chat([{"role": "user", "content": "Hello"}], logit_bias={end: 100}, max_tokens=3)
        assert (reply.token_ids, reply.finish_reason) == ([end], "stop")


@pytest.mark.parametrize("kind", ["image", "image_url", "video"])
def test_a_picture_in_a_message_is_refused_by_name(kind):
    content = [{"type": "text", "text": "What is this?"}, {"type": kind, kind: "cat.png"}]
    with (
        cudarun.load(CONVERTED / "qwen3_5.gguf", device="cpu") as llm,
        pytest.raises(RequestError, match=kind),
    ):
        llm.chat([{"role": "user", "content": content}])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"head_dim": 192}, "head_dim is 192.*256, or at most 128"),
        ({"attn_output_gate": False}, "attn_output_gate is False"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"layer_types": ["full_attention"]}, "layer_types.*each of the 2 layers"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "layer_types.*supports only"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types.*at least one layer"),
        ({"linear_num_key_heads": 4}, "linear_num_key_heads is 4.*the 6 value heads"),
        ({"linear_key_head_dim": 48}, "linear_key_head_dim is 48.*32, 64, 128"),
        ({"linear_conv_kernel_dim": 9}, "linear_conv_kernel_dim is 9.*2 to 8"),
        ({"rope_parameters": {"partial_rotary_factor": 0.1}}, "partial_rotary_factor is 0.1.*whole pairs"),
        ({"rope_parameters": {"partial_rotary_factor": 2}}, "partial_rotary_factor is 2"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quant_method is 'gptq'"),
    ],
)
def test_unsupported_setting_is_refused_by_name(tmp_path, settings, message):
    save_published(tmp_path, "qwen3_5")
    edit_text_config(tmp_path, **settings)
    with pytest.raises(CheckpointError, match=f"config.json: {message}"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"nextn_predict_layers": 3}, "qwen35.nextn_predict_layers is 3"),
        ({"nextn_predict_layers": 2}, "qwen35.attention.recurrent_layers.*at least one layer"),
        ({"attention.recurrent_layers": ["yes"]}, "qwen35.attention.recurrent_layers.*true or false"),
        ({"ssm.inner_size": 100}, "qwen35.ssm.inner_size is 100.*6 value heads"),
        ({"ssm.inner_size": 6 * 48}, "qwen35.ssm.inner_size for each head is 48"),
        ({"ssm.group_count": 4}, "qwen35.ssm.group_count is 4"),
        ({"rope.dimension_count": 7}, "qwen35.rope.dimension_count.*whole pairs"),
    ],
)
def test_unsupported_gguf_is_refused_by_name(tmp_path, settings, message):
    stated = {f"qwen35.{key}": value for key, value in settings.items()}
    with pytest.raises(CheckpointError, match=f"model.gguf: {message}"):
        open_checkpoint(save_gguf(tmp_path, save_tiny(tmp_path, "qwen3_5"), settings=stated))


def test_a_tensor_under_both_of_its_names_is_refused(tmp_path):
    save_published(tmp_path, "qwen3_5")
    join_shards(tmp_path)
    edit_tensors(tmp_path, {"model.norm.weight": torch.ones(32)})
    with pytest.raises(CheckpointError, match=r"language_model\.norm\.weight has no place"):
        open_checkpoint(tmp_path)
