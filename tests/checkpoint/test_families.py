import json

import numpy as np
import pytest
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import cudarun
from cudarun import CheckpointError
from cudarun.checkpoint import open_checkpoint
from tests.checkpoint.helpers import IDS, LLAMA3_ROPE, YARN, assert_matches, edit_config
from tests.tiny import ALL_FAMILIES, HYBRID_FAMILIES, save_tiny


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_family_matches_transformers(tmp_path, family):
    assert_matches(tmp_path, save_tiny(tmp_path, family))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
        ("qwen3", {"head_dim": 128}),
        ("llama", {"head_dim": 80, "hidden_size": 192, "num_attention_heads": 3, "num_key_value_heads": 1}),
        ("llama", {"head_dim": 96, "hidden_size": 576, "num_attention_heads": 6}),
        ("granitemoe", {"vocab_size": 49155, "tie_word_embeddings": True}),
    ],
)
def test_unusual_shape_matches_transformers(tmp_path, family, settings):
    assert_matches(tmp_path, save_tiny(tmp_path, family, **settings))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 2.5},
        LLAMA3_ROPE,
        YARN,
        YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False, "attention_factor": 1.5},
        YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
    ],
)
def test_rope_matches_transformers_in_every_spelling(tmp_path, rope):
    model = save_tiny(tmp_path, "llama", rope_parameters=rope | {"rope_theta": 5000.0})
    assert_matches(tmp_path, model)
    expected = open_checkpoint(tmp_path).config
    for key in ("type", "rope_type"):
        scaling = {key if name == "rope_type" else name: value for name, value in rope.items()}
        edit_config(tmp_path, drop=["rope_parameters"], rope_theta=5000, rope_scaling=scaling)
        assert open_checkpoint(tmp_path).config == expected


@pytest.mark.parametrize("positions", [40960, 131072])
def test_yarn_uses_its_stated_factor(tmp_path, positions):
    rope = YARN | {"original_max_position_embeddings": 32768, "rope_theta": 1e6}
    reference = transformers.Qwen3Config(max_position_embeddings=positions, rope_parameters=rope)
    reference.save_pretrained(tmp_path)
    config = open_checkpoint(tmp_path, random_weights=True).config
    assert config.max_context == 131072
    assert config.layers[0].mixer.rope.magnitude == pytest.approx(1.138629)
    np.testing.assert_allclose(
        config.layers[0].mixer.rope.frequencies, LlamaRotaryEmbedding(reference).inv_freq, rtol=3e-7
    )


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_absent_settings_take_the_defaults_of_transformers(tmp_path, family):
    sizes = {"vocab_size": 99, "hidden_size": 512, "intermediate_size": 64, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 4, "bos_token_id": 1, "eos_token_id": 2}
    sizes |= {"num_local_experts": 4, "num_experts_per_tok": 2}
    model_type = f"{family}_text" if family in HYBRID_FAMILIES else family
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": model_type}))
    sparse = open_checkpoint(tmp_path, random_weights=True).config
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert open_checkpoint(tmp_path, random_weights=True).config == sparse


@pytest.mark.parametrize("key", ["num_experts", "num_local_experts"])
def test_either_key_gives_the_expert_count(tmp_path, key):
    model = save_tiny(tmp_path, "qwen3_moe")
    edit_config(tmp_path, drop=["num_experts", "num_local_experts"], **{key: 8})
    assert_matches(tmp_path, model)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "qwen2", "use_sliding_window": False, "max_window_layers": 0},
        {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 2},
        {"model_type": "llama"},
    ],
)
def test_unused_sliding_window_is_ignored(tmp_path, llama, settings):
    edit_config(tmp_path, sliding_window=16, **settings)
    assert {layer.mixer.window for layer in open_checkpoint(tmp_path, random_weights=True).config.layers} == {
        None
    }


@pytest.mark.parametrize(
    ("family", "settings"), [("mistral", {}), ("qwen2", {"use_sliding_window": True, "max_window_layers": 1})]
)
def test_sliding_window_matches_transformers(tmp_path, family, settings):
    model = save_tiny(tmp_path, family, sliding_window=7, **settings)
    assert open_checkpoint(tmp_path).config.max_context == 512
    assert_matches(tmp_path, model)


@pytest.mark.parametrize(
    ("settings", "windows"),
    [
        ({"layer_types": ["full_attention", "sliding_attention"]}, [None, 7]),
        ({"use_sliding_window": False}, [7, 7]),
    ],
)
def test_mistral_has_the_windows_that_transformers_gives_it(tmp_path, settings, windows):
    save_tiny(tmp_path, "mistral", sliding_window=7, head_dim=64)
    edit_config(tmp_path, **settings)
    assert [layer.mixer.window for layer in open_checkpoint(tmp_path).config.layers] == windows
    assert_matches(
        tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    )


def test_dual_chunk_attention_caps_the_context_at_one_chunk(tmp_path, llama):
    edit_config(tmp_path, dual_chunk_attention_config={"chunk_size": 256, "local_size": 32})
    with pytest.warns(UserWarning, match="dual chunk attention.*224 tokens"):
        assert open_checkpoint(tmp_path).config.max_context == 224


@pytest.mark.parametrize(("file", "as_list"), [("config.json", False), ("generation_config.json", True)])
def test_eos_from_either_file_stops_generation(tmp_path, llama, file, as_list):
    free = cudarun.load(tmp_path, device="cpu").generate(IDS, max_tokens=3)[0].token_ids
    settings = json.loads((tmp_path / file).read_text()) | {
        "eos_token_id": [258, free[0]] if as_list else free[0]
    }
    (tmp_path / file).write_text(json.dumps(settings))
    with cudarun.load(tmp_path, device="cpu") as llm:
        assert llm.generate(IDS, max_tokens=3)[0].token_ids == free[:1]
        assert llm.generate(IDS, max_tokens=3, ignore_eos=True)[0].token_ids == free


def test_eos_ids_are_joined_and_may_be_zero(tmp_path, llama):
    edit_config(tmp_path, eos_token_id=0)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    assert open_checkpoint(tmp_path).config.eos_token_ids == {0, 5, 6}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gemma"}, "model_type is 'gemma'.*qwen3_moe"),
        ({"model_type": ["llama"]}, "model_type"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_theta": None, "rope_parameters": None}, "rope_theta is missing"),
        ({"attention_bias": True}, "attention_bias"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type is 'dynamic'"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_parameters": {"full_attention": {}}}, "same RoPE in every layer"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quant_method is 'gptq'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method is 'awq'"),
        ({"head_dim": 256}, "head_dim is 256.*128"),
        ({"head_dim": 36}, "head_dim is 36.*multiple of 8"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ({"num_attention_heads": 34}, "num_key_value_heads.*at most 16"),
        ({"model_type": "mixtral", "num_local_experts": 513}, "num_local_experts is 513.*512"),
        ({"model_type": "mixtral", "num_local_experts": 64, "num_experts_per_tok": 33}, "per_tok is 33.*32"),
        ({"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 3}, "per_tok is 3"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"hidden_size": "64"}, "hidden_size is '64'"),
        ({"vocab_size": None}, "vocab_size is missing"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_unsupported_setting_is_refused_by_name(tmp_path, llama, settings, message):
    edit_config(tmp_path, **settings)
    with pytest.raises(CheckpointError, match=f"config.json: .*{message}"):
        open_checkpoint(tmp_path)
