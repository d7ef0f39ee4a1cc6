"""LoRA adapters, against the models that PEFT merges."""

import json

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

import cudarun
from cudarun import CheckpointError, RequestError, cli
from cudarun.checkpoint import hub
from cudarun.llm import session_of
from tests.batch.jsonl import read_rows, write_lines
from tests.checkpoint.helpers import F32, IDS, logits, save_gguf
from tests.tiny import save_tiny

peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PREFIX = "base_model.model.model.layers.0."
Q = PREFIX + "self_attn.q_proj"


def train(folder, model, **settings):
    """Saves an adapter whose every tensor matters, and returns the logits of PEFT's merged model."""
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "lora_alpha": 3} | settings))
    generator = torch.Generator().manual_seed(1)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data.normal_(0, 0.1, generator=generator)
    adapted.save_pretrained(folder / "adapter")
    with torch.no_grad():
        return adapted.merge_and_unload().eval()(torch.tensor([IDS])).logits[0].numpy()


def write_adapter(folder, tensors, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2} | settings))
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def factors(module, rows=128, columns=64, rank=2):
    generator = torch.Generator().manual_seed(rows + len(module))
    shapes = {"lora_A": (rank, columns), "lora_B": (rows, rank)}
    return {f"{module}.{name}.weight": torch.randn(shapes[name], generator=generator) / 9 for name in shapes}


CASES = [
    ("llama", {"target_modules": "all-linear", "use_rslora": True}),
    ("llama", {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["o_proj"]}),
    (
        "qwen2",
        {
            "target_modules": ["q_proj", "v_proj"],
            "rank_pattern": {"1.self_attn.q_proj": 5},
            "alpha_pattern": {r"0\..*\.v_proj": 9},
        },
    ),
    ("qwen3_moe", {"target_modules": "all-linear", "alpha_pattern": {"gate.weight": 7}}),
    ("mixtral", {"target_modules": ["w2"]}),
    ("granitemoe", {"target_modules": ["k_proj"], "target_parameters": ["gate_up_proj", "router.weight"]}),
    ("qwen3_5_moe", {"target_modules": "all-linear"}),
    ("gemma4_moe", {"target_modules": "all-linear", "target_parameters": ["gate_up_proj"]}),
    ("gpt_oss", {"target_modules": ["q_proj", "o_proj"]}),
]


@pytest.mark.parametrize(("family", "settings"), CASES, ids=[family for family, _ in CASES])
def test_the_logits_are_those_of_pefts_merged_model(tmp_path, family, settings):
    expected = train(tmp_path, save_tiny(tmp_path, family), **settings)
    np.testing.assert_allclose(logits(tmp_path, adapter=tmp_path / "adapter"), expected, rtol=0, atol=2e-4)
    assert np.abs(logits(tmp_path) - expected).max() > 0.05


def test_an_adapter_of_gpt_oss_s_transposed_experts_is_refused(tmp_path):
    train(tmp_path, save_tiny(tmp_path, "gpt_oss"), target_modules=[], target_parameters=["down_proj"])
    with pytest.raises(CheckpointError, match="transposed experts of gpt-oss"):
        logits(tmp_path, adapter=tmp_path / "adapter")


def test_a_gguf_whose_queries_and_keys_are_in_another_order_gets_the_same_change(tmp_path):
    file = save_gguf(tmp_path, model := save_tiny(tmp_path, "llama"))
    expected = train(tmp_path, model, target_modules="all-linear")
    np.testing.assert_allclose(logits(file, adapter=tmp_path / "adapter"), expected, rtol=0, atol=2e-4)


def test_single_experts_are_merged_as_transformers_4_names_them(tmp_path):
    model, module = save_tiny(tmp_path, "qwen3_moe"), PREFIX + "mlp.experts.3.up_proj"
    down, up = (tensors := factors(module, rows=160)).values()
    model.model.layers[0].mlp.experts.gate_up_proj[3, 160:] += 8 / 2 * up @ down
    expected = model(torch.tensor([IDS])).logits[0].numpy()
    found = logits(tmp_path, adapter=write_adapter(tmp_path / "adapter", tensors))
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-4)
    assert np.abs(logits(tmp_path) - expected).max() > 0.01


def test_the_names_of_a_multimodal_model_are_understood_and_its_vision_is_passed_over(tmp_path):
    save_tiny(tmp_path, "qwen3_5")
    text = factors(PREFIX + "mlp.up_proj", rows=96)
    whole = {name.replace("model.layers", "model.language_model.layers"): text[name] for name in text}
    whole |= factors("base_model.model.model.visual.blocks.0.attn.qkv")
    adapters = write_adapter(tmp_path / "text", text), write_adapter(tmp_path / "whole", whole)
    np.testing.assert_array_equal(*(logits(tmp_path, adapter=adapter) for adapter in adapters))


def test_a_quantised_gguf_converts_only_what_changes_and_the_kernels_agree(tmp_path, device, monkeypatch):
    model = save_tiny(tmp_path, "qwen3_moe", num_hidden_layers=1)
    kinds = gguf.GGMLQuantizationType
    file = save_gguf(
        tmp_path,
        model,
        types=lambda name: F32 if "inp" in name else kinds.Q8_0 if "down" in name else kinds.Q4_0,
    )
    tensors = (
        factors(Q)
        | factors(PREFIX + "mlp.experts.1.up_proj", 160)
        | factors(PREFIX + "mlp.experts.2.down_proj", 64, 160)
    )
    adapter = write_adapter(tmp_path / "adapter", tensors)
    monkeypatch.setattr(cudarun.loading, "_open_gpu", lambda name: (None if name == "cpu" else device, None))
    found = []
    for name in "cpu", "cuda":
        with pytest.warns(UserWarning, match="converted to q8_0"):
            llm = cudarun.load(file, adapter=adapter, device=name, max_batch=1)
        with llm:
            assert {key for key, _ in session_of(llm).options.stored} == {
                "embedding",
                "head",
                "k",
                "v",
                "out",
                "gate",
            }
            found.append(llm.logits(IDS[:12]))
    with cudarun.load(file, device="cpu") as llm:
        assert np.abs(found[1] - found[0]).mean() < 0.02 < np.abs(llm.logits(IDS[:12]) - found[0]).mean() / 5


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    save_tiny(folder, "qwen3_moe", num_hidden_layers=1, tie_word_embeddings=True)
    return folder


REFUSED = [
    ({"peft_type": "IA3"}, factors(Q), "peft_type is 'IA3'"),
    ({"task_type": "SEQ_CLS"}, factors(Q), "task_type is 'SEQ_CLS'"),
    ({"use_dora": True}, factors(Q), "use_dora is True"),
    ({"bias": "all"}, factors(Q), "bias is 'all'"),
    ({"init_lora_weights": "pissa"}, factors(Q), "init_lora_weights is 'pissa'"),
    ({"layer_replication": [[0, 1]]}, factors(Q), "layer_replication is"),
    ({"future_config": {"a": 1}}, factors(Q), "future_config is"),
    ({"r": "2"}, factors(Q), "r is '2'"),
    ({"target_parameters": "a"}, factors(Q), "target_parameters is 'a'"),
    ({"rank_pattern": {"(.*)*x": 2}}, factors(Q), "not a simple pattern"),
    ({"alpha_pattern": {"[": 2}}, factors(Q), "not a simple pattern"),
    ({"r": 4}, factors(Q), "does not fit the adapter's rank"),
    ({}, factors(Q, rows=64), r"q_proj has factors of the shapes \[64, 2\].*\[128, 64\]"),
    ({}, factors(Q.replace(".0.", ".9.")), "layers.9.self_attn.q_proj is not a matrix of this"),
    ({}, {Q + ".lora_A.weight": torch.ones(2, 64)}, "needs one A and one B"),
    ({}, factors(Q) | {Q + ".lora_magnitude_vector": torch.ones(128)}, "lora_magnitude_vector is no part"),
    ({}, factors(Q) | {Q + ".lora_A.weight": torch.full((2, 64), torch.nan)}, "must hold finite floats"),
    ({}, factors(Q) | factors(Q + ".base_layer"), "other factors change too"),
    ({}, {Q + ".weight": torch.ones(64, 64)}, "has a weight of the shape"),
    ({}, {PREFIX + "input_layernorm.weight": torch.ones(64)}, "input_layernorm is not a matrix"),
    ({}, factors("base_model.model.lm_head", 259), "head and embedding are one matrix"),
    ({"peft_version": "0.18.1"}, factors(PREFIX + "mlp.experts", 320, rank=16), "before 0.19"),
    ({}, {}, "no tensor that changes this model"),
]


@pytest.mark.parametrize(("settings", "tensors", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_what_is_not_honoured_is_refused_by_name(base, tmp_path, settings, tensors, message):
    with pytest.raises(CheckpointError, match=message):
        cudarun.load(base, device="cpu", adapter=write_adapter(tmp_path, tensors, **settings))


def test_delta_net_is_refused_on_a_gguf(tmp_path):
    file = save_gguf(tmp_path, save_tiny(tmp_path, "qwen3_5"))
    adapter = write_adapter(tmp_path / "adapter", factors(PREFIX + "linear_attn.in_proj_z", 192))
    with pytest.raises(CheckpointError, match="in_proj_z in another order"):
        cudarun.load(file, device="cpu", adapter=adapter)


def test_what_is_no_adapter_is_refused_before_the_model_is_looked_for(base, tmp_path):
    (write_adapter(tmp_path, {}) / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    cases = {
        base: "has no adapter_config.json",
        tmp_path: "never opens a pickle",
        "./absent": "does not exist",
    }
    for adapter, message in cases.items():
        with pytest.raises(CheckpointError, match=message):
            cudarun.load("./no-model", device="cpu", adapter=adapter)
    with pytest.raises(RequestError, match="adapter must be a Hub id or a path"):
        cudarun.load(base, device="cpu", adapter=[tmp_path])


def test_a_hub_adapter_needs_only_its_two_files(base, tmp_path, monkeypatch):
    asked, adapter = [], write_adapter(tmp_path, factors(Q))
    monkeypatch.setattr(
        hub, "snapshot_download", lambda *repo, **keywords: asked.append((*repo, keywords)) or adapter
    )
    found = logits(base, adapter="https://huggingface.co/owner/lora/tree/v2")
    np.testing.assert_array_equal(found, logits(base, adapter=adapter))
    ((repo, keywords),) = asked
    assert (repo, keywords["revision"], len(keywords["allow_patterns"])) == ("owner/lora", "v2", 2)


def test_a_batch_job_knows_its_adapter_by_its_content(base, tmp_path, capsys):
    source, target = write_lines(tmp_path / "in", [{"prompt": IDS, "top_logprobs": 1}]), tmp_path / "out"

    def run(adapter):
        flags = ["-m", base, "--device", "cpu", "--max-tokens", 1, "--adapter", adapter]
        return cli.main(["batch", *map(str, [source, target, *flags])])

    assert run(write_adapter(tmp_path / "first", factors(Q))) == 0
    with cudarun.load(base, device="cpu", adapter=tmp_path / "first") as llm:
        assert read_rows(target)[0]["logprobs"] == llm.generate(IDS, max_tokens=1)[0].logprobs
    assert run(write_adapter(tmp_path / "moved", factors(Q))) == 0
    assert run(write_adapter(tmp_path / "first", factors(Q), lora_alpha=4)) == 2
    assert "belongs to another run" in capsys.readouterr().err
