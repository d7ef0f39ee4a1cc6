import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import transformers
from write_random_gguf import write_random_gguf
from write_random_safetensors import write_shard

from cudarun import CheckpointError
from cudarun.checkpoint import open_checkpoint
from cudarun.checkpoint.safetensors_file import INDEX
from cudarun.model.tensors import to_float32
from tests.checkpoint.helpers import assert_matches, edit_config, logits

WEIGHTS = Path(__file__).parents[2] / "weights"
SMALL = {"num_hidden_layers": 3, "hidden_size": 128, "vocab_size": 2000, "num_attention_heads": 8}
SMALL |= {"intermediate_size": 96, "moe_intermediate_size": 64, "num_experts": 16, "eos_token_id": None}
SMALL_HYBRID = {"full_attention_interval": 3, "linear_num_key_heads": 2, "linear_num_value_heads": 4}


@pytest.fixture(autouse=True)
def small_pool(monkeypatch):
    """Drawing the pool takes most of the time, and this prime still exceeds the blocks of any matrix here."""
    monkeypatch.setattr("write_random_gguf.POOL_BLOCKS", 70_001)


def shrink(name, folder):
    (folder / "config.json").write_text(
        json.dumps(json.loads((WEIGHTS / name / "config.json").read_text()) | SMALL)
    )


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("qwen3-30b-a3b", 30.5),
        ("qwen3-8b", 8.2),
        ("qwen3.5-35b-a3b", 34.7),
        ("qwen3.5-27b", 26.9),
        ("gpt-oss-20b", 20.9),
        ("gemma-4-26b-a4b", 25.2),
    ],
)
def test_benchmark_shape_needs_only_its_config(name, billions):
    checkpoint = open_checkpoint(WEIGHTS / name, random_weights=True)
    assert round(checkpoint.config.count_parameters() / 1e9, 1) == billions
    drawn = [
        source
        for key, source in checkpoint.sources.items()
        if not key.name.endswith(("norm", "decay_rate", "_scale", "_scales"))
    ]
    assert len({matrix.seed for matrix in drawn}) == len(drawn)


@pytest.mark.parametrize("as_gguf", [False, True])
def test_random_weights_let_the_embedding_dominate(tmp_path, as_gguf):
    shrink("qwen3-30b-a3b", tmp_path)
    write_random_gguf(tmp_path, tmp_path / "random.gguf")
    checkpoint = open_checkpoint(
        tmp_path / "random.gguf" if as_gguf else tmp_path, random_weights=not as_gguf
    )
    spreads = {
        ("embedding",): 1,
        ("out", 0): 0.002,
        ("down", 2, 15): 0.002,
        ("up", 2, 15): 0.02,
        ("head",): 0.02,
    }
    for key, spread in spreads.items():
        assert to_float32(checkpoint.matrix(*key)).std() == pytest.approx(spread, rel=0.05)
    assert checkpoint.floats("router", 1).shape == (16, 128)
    assert checkpoint.floats("router", 1).std() == pytest.approx(0.02, rel=0.1)
    assert checkpoint.floats("q_norm", 1).tolist() == [1] * 128


@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "qwen3-8b"])
def test_random_gguf_runs_and_repeats_nothing(tmp_path, name):
    shrink(name, tmp_path)
    write_random_gguf(tmp_path, tmp_path / "random.gguf")
    checkpoint, source = (
        open_checkpoint(tmp_path / "random.gguf"),
        open_checkpoint(tmp_path, random_weights=True),
    )
    assert checkpoint.config.layers == source.config.layers
    assert checkpoint.sources.keys() == source.sources.keys()
    matrices = [checkpoint.matrix(*key) for key in checkpoint.sources if key[0] in ("gate", "up", "down")]
    assert len({matrix["values"].tobytes() for matrix in matrices}) == len(matrices)
    assert all((matrix["scale"] > 0).all() for matrix in matrices)
    assert len({row.tobytes() for row in checkpoint.matrix("embedding")}) == 2000
    assert 0.1 < logits(tmp_path / "random.gguf").std() < 1


@pytest.mark.parametrize("name", ["qwen3.5-35b-a3b", "qwen3.5-27b"])
def test_random_hybrid_gguf_has_its_shape_and_a_memory_that_fades(tmp_path, name):
    shrink(name, tmp_path)
    edit_config(tmp_path, **SMALL_HYBRID)
    write_random_gguf(tmp_path, tmp_path / "random.gguf")
    checkpoint = open_checkpoint(tmp_path / "random.gguf")
    first, _, last = open_checkpoint(tmp_path, random_weights=True).config.layers
    tiled = first._replace(mixer=replace(first.mixer, tiled_heads=True))
    assert checkpoint.config.layers == (tiled, tiled, last)
    assert checkpoint.floats("decay_rate", 1).tolist() == [1] * 4
    assert 0.1 < logits(tmp_path / "random.gguf").std() < 1


@pytest.mark.parametrize(
    ("name", "file_type", "kept"),
    [("gpt-oss-20b", "MXFP4_MOE", {"MXFP4"}), ("gemma-4-26b-a4b", "Q4_K_M", {"Q4_K", "Q5_0"})],
)
def test_random_windowed_gguf_has_its_shape_and_llama_quantizes_types(tmp_path, name, file_type, kept):
    shrink(name, tmp_path)
    write_random_gguf(tmp_path, tmp_path / "random.gguf", file_type)
    checkpoint, source = (
        open_checkpoint(tmp_path / "random.gguf"),
        open_checkpoint(tmp_path, random_weights=True),
    )
    assert replace(checkpoint.config, norm_epsilon=source.config.norm_epsilon) == source.config
    assert {format.name for format in checkpoint.stored_formats.values()} == kept
    for key in (key for key in source.sources if key.name.endswith("bias")):
        np.testing.assert_array_equal(
            checkpoint.floats(key.name, key.layer), source.floats(key.name, key.layer)
        )


def test_random_hybrid_safetensors_are_the_same_model_to_transformers(tmp_path):
    shrink("qwen3.5-35b-a3b", tmp_path)
    edit_config(tmp_path, **SMALL_HYBRID)
    config = open_checkpoint(tmp_path, random_weights=True).config
    files = {name: file for shard in range(4) for name, file in write_shard(config, tmp_path, shard).items()}
    (tmp_path / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))
    checkpoint = open_checkpoint(tmp_path)
    assert {*checkpoint.floats("decay_rate", 0), *checkpoint.floats("q_norm", 2)} == {1}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32")
    assert_matches(tmp_path, model.requires_grad_(False))


def test_random_q4_k_m_has_llama_quantizes_types_and_values_around_zero(tmp_path):
    shrink("qwen3-30b-a3b", tmp_path)
    edit_config(tmp_path, num_hidden_layers=8, hidden_size=256, moe_intermediate_size=256)
    write_random_gguf(tmp_path, tmp_path / "random.gguf", "Q4_K_M")
    checkpoint = open_checkpoint(tmp_path / "random.gguf")
    types = {key: format.name for key, format in checkpoint.stored_formats.items()}
    wider = {("head", None)} | {(name, layer) for name in ("v", "down") for layer in (0, 3, 6, 7)}
    assert types == {key: "Q6_K" if key in wider else "Q4_K" for key in checkpoint.converted}
    for key, spread in {("embedding",): 1, ("down", 0, 15): 0.002, ("down", 1, 15): 0.002}.items():
        values = checkpoint.matrix(*key)
        assert values.std() == pytest.approx(spread, rel=0.1)
        assert abs(values.mean()) < 0.05 * spread


def test_random_gguf_refuses_what_it_cannot_write(tmp_path):
    shrink("qwen3-8b", tmp_path)
    edit_config(tmp_path, rope_scaling={"type": "linear", "factor": 2})
    with pytest.raises(CheckpointError, match="without RoPE scaling"):
        write_random_gguf(tmp_path, tmp_path / "random.gguf")
    assert not list(tmp_path.glob("random*"))


def test_random_weights_are_the_same_at_every_load(tmp_path):
    shrink("qwen3-30b-a3b", tmp_path)
    first, second = (logits(tmp_path, random_weights=True) for _ in range(2))
    np.testing.assert_allclose(first, second, rtol=0, atol=1e-6, equal_nan=False)


def test_random_safetensors_open_with_the_same_spreads_and_no_two_experts_alike(tmp_path):
    shrink("qwen3-30b-a3b", tmp_path)
    script = WEIGHTS / "write_random_safetensors.py"
    subprocess.run([sys.executable, script, tmp_path, tmp_path / "out"], check=True, timeout=120)
    checkpoint = open_checkpoint(tmp_path / "out")
    assert to_float32(checkpoint.matrix("embedding")).std() == pytest.approx(1, rel=0.05)
    assert to_float32(checkpoint.matrix("down", 1, 3)).std() == pytest.approx(0.002, rel=0.05)
    gates = [checkpoint.matrix(*key).tobytes() for key in checkpoint.sources if key.name == "gate"]
    assert len(set(gates)) == len(gates) == 3 * 16
