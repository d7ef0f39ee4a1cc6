"""gpt-oss and Gemma 4 on the CPU runner. IDS is more than three of their windows long."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import cudarun
from cudarun import CheckpointError, RequestError
from cudarun.checkpoint import gguf_model, open_checkpoint
from cudarun.checkpoint.gguf_file import read_gguf
from tests.checkpoint.helpers import (
    IDS,
    assert_matches,
    assert_same_weights,
    edit_config,
    edit_tensors,
    logits,
    read_tensors,
)
from tests.checkpoint.published import CONVERTED
from tests.checkpoint.published_windowed import save_release
from tests.tiny import WINDOWED_FAMILIES, save_tiny, tiny_config

CODES = "model.layers.1.mlp.experts.down_proj_blocks"
EXPONENTS = "model.layers.1.mlp.experts.down_proj_scales"


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mxfp4")
    save_release(folder, "gpt_oss")
    return folder


@pytest.fixture
def open_edited(monkeypatch):
    """Opens a converted GGUF as if it had other settings, or lacked some settings or tensors."""

    def open_edited(family, changes=(), without=()):
        metadata, tensors = read_gguf(CONVERTED / f"{family}.gguf")
        kept = [{key: part[key] for key in part if key not in without} for part in (metadata, tensors)]
        monkeypatch.setattr(gguf_model, "read_gguf", lambda path: (kept[0] | dict(changes), kept[1]))
        return open_checkpoint(CONVERTED / f"{family}.gguf")

    return open_edited


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in WINDOWED_FAMILIES),
        ("gpt_oss", {"intermediate_size": 64, "layer_types": ["full_attention", "sliding_attention"]}),
        (
            "gemma4",
            {"attention_k_eq_v": False, "tie_word_embeddings": False, "final_logit_softcapping": None},
        ),
    ],
)
def test_family_matches_transformers_also_after_an_update(tmp_path, family, settings):
    model = save_tiny(tmp_path, family, **settings)
    assert_matches(tmp_path, model)
    with cudarun.load(tmp_path, device="cpu", weights="bf16", random_weights=True) as llm:
        llm.update_weights(model.state_dict())
        np.testing.assert_allclose(llm.logits(IDS), logits(tmp_path), rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*converted to bf16")
@pytest.mark.parametrize("family", WINDOWED_FAMILIES)
def test_release_and_its_converted_gguf_match_transformers(tmp_path, family):
    model = save_release(tmp_path, family)
    assert_matches(tmp_path, model)
    assert_matches(CONVERTED / f"{family}.gguf", model)
    assert (
        open_checkpoint(CONVERTED / f"{family}.gguf").config.layers == open_checkpoint(tmp_path).config.layers
    )


def test_mxfp4_is_kept_and_has_the_bytes_that_the_converter_gives(mxfp4):
    folder, gguf = open_checkpoint(mxfp4), open_checkpoint(CONVERTED / "gpt_oss.gguf")
    assert_same_weights(folder, gguf)
    for key in (key for key in folder.sources if key.expert is not None):
        assert folder.matrix(*key, as_stored=True).tobytes() == gguf.matrix(*key, as_stored=True).tobytes()
    with cudarun.load(mxfp4, device="cpu") as llm:
        assert "MXFP4 as stored, any others int8" in repr(llm)
        with pytest.raises(RequestError, match="keeps MXFP4 as stored"):
            llm.update_weights({CODES.removesuffix("_blocks"): torch.zeros(3, 64, 32)})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({EXPONENTS: None}, "down_proj_blocks lacks its .*down_proj_scales"),
        ({CODES: None}, r"lacks the tensor model.layers.1.mlp.experts"),
        ({EXPONENTS: torch.zeros(3, 32, 1, dtype=torch.uint8)}, "MXFP4 has 16 bytes"),
        ({EXPONENTS: torch.zeros(3, 32, 2)}, "MXFP4 has 16 bytes"),
    ],
)
def test_damaged_mxfp4_is_refused_by_name(tmp_path, mxfp4, changes, message):
    shutil.copytree(mxfp4, tmp_path, dirs_exist_ok=True)
    assert changes.keys() <= read_tensors(tmp_path).keys()
    edit_tensors(tmp_path, changes)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("model_type", ["gpt_oss", "gemma4_text"])
def test_absent_settings_take_the_defaults_of_transformers(tmp_path, model_type):
    sizes = {"vocab_size": 99, "hidden_size": 512, "intermediate_size": 64, "num_hidden_layers": 8}
    sizes |= {"num_attention_heads": 8, "num_local_experts": 4, "num_experts_per_tok": 2}
    sizes |= {"hidden_size_per_layer_input": 0, "eos_token_id": 2}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": model_type}))
    sparse = open_checkpoint(tmp_path, random_weights=True).config
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert open_checkpoint(tmp_path, random_weights=True).config == sparse


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("gemma4", {"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input is 256.*E2B and E4B"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers is 1"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        ("gemma4", {"hidden_activation": "gelu"}, "hidden_activation is 'gelu'"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 4}}}, "per_layer_config.*may only"),
        ("gemma4", {"per_layer_config": {"2": {"head_dim": 64}}}, "per_layer_config.*may only"),
        ("gemma4", {"per_layer_config": None, "global_head_dim": 384}, "head_dim is 384.*256, 512"),
        ("gemma4", {"rope_parameters": {"rope_theta": 1e4}}, "rope_theta is missing"),
        ("gemma4", {"layer_types": ["full_attention"]}, "layer_types.*each of the 2 layers"),
        ("gemma4", {"quantization_config": {"quant_method": "mxfp4"}}, "quant_method is 'mxfp4'"),
        ("gemma4_moe", {"top_k_experts": 9}, "top_k_experts is 9"),
        ("gpt_oss", {"swiglu_limit": 6.0}, "swiglu_limit is 6.0.*only 7.0"),
        ("gpt_oss", {"attention_bias": False}, "attention_bias is False"),
        ("gpt_oss", {"layer_types": ["chunked_attention"] * 2}, "layer_types.*supports only"),
    ],
)
def test_unsupported_setting_is_refused_by_name(tmp_path, family, settings, message):
    tiny_config(family).save_pretrained(tmp_path)
    edit_config(tmp_path, **settings)
    with pytest.raises(CheckpointError, match=f"config.json: .*{message}"):
        open_checkpoint(tmp_path, random_weights=True)


def test_gguf_of_gpt_oss_need_not_say_that_yarn_is_not_truncated(open_edited):
    stated, key = open_checkpoint(CONVERTED / "gpt_oss.gguf"), "gpt-oss.rope.scaling.yarn_truncate"
    assert stated.gguf_metadata[key] is False
    assert open_edited("gpt_oss", without=[key]).config == stated.config
    assert open_edited("gpt_oss", {key: True}).config != stated.config


@pytest.mark.parametrize(
    ("family", "changes", "without", "message"),
    [
        ("gemma4", {"gemma4.embedding_length_per_layer_input": 8}, [], "per_layer_input is 8.*E2B and E4B"),
        ("gemma4", {"gemma4.attention.shared_kv_layers": 1}, [], "shared_kv_layers is 1"),
        ("gemma4", {"gemma4.attention.head_count_kv": [2, 1, 1]}, [], "head_count_kv.*each of the 2 layers"),
        ("gemma4", {"gemma4.attention.sliding_window_pattern": [True] * 2}, [], "last layer has no window"),
        ("gemma4", {"gemma4.rope.dimension_count_swa": 16}, [], "dimension_count_swa is 16"),
        ("gemma4", {"gemma4.attn_logit_softcapping": 50.0}, [], "attn_logit_softcapping is 50"),
        ("gemma4", {}, ["rope_freqs.weight"], "lacks the tensor rope_freqs.weight"),
        ("gpt_oss", {"gpt-oss.final_logit_softcapping": 30.0}, [], "final_logit_softcapping is 30"),
        ("gpt_oss", {"gpt-oss.rope.freq_base_swa": 1e4}, [], "freq_base_swa is 10000"),
        ("gpt_oss", {}, ["blk.1.ffn_up_exps.bias"], "blk.1.ffn_up_exps.bias must be floats"),
    ],
)
def test_unsupported_gguf_is_refused_by_name(open_edited, family, changes, without, message):
    with pytest.raises(CheckpointError, match=message):
        open_edited(family, changes, without)
