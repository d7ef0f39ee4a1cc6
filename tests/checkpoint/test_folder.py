import json
import shutil

import numpy as np
import pytest
import torch

from cudarun import CheckpointError
from cudarun.checkpoint import open_checkpoint
from cudarun.model.tensors import to_float32
from tests.checkpoint.helpers import (
    assert_matches,
    assert_same_weights,
    edit_config,
    edit_tensors,
    read_tensors,
)
from tests.tiny import save_tiny

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
INDEX = "model.safetensors.index.json"
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def sharded(tmp_path, llama):
    llama.save_pretrained(tmp_path / "sharded", max_shard_size="150KB")
    return tmp_path / "sharded"


@pytest.mark.filterwarnings("error:.*ties")
@pytest.mark.parametrize("stored", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_tied_head_may_be_stored_or_not(tmp_path, stored):
    model = save_tiny(tmp_path, "llama", tie_word_embeddings=True)
    edit_tensors(tmp_path, {EMBEDDING: None} | dict.fromkeys(stored, model.lm_head.weight))
    assert open_checkpoint(tmp_path).config.tied_head
    assert_matches(tmp_path, model)


def test_tied_head_that_differs_is_used_with_a_warning(tmp_path, llama):
    edit_config(tmp_path, tie_word_embeddings=True)
    with pytest.warns(UserWarning, match="lm_head.weight differs"):
        assert_matches(tmp_path, llama)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe"])
def test_experts_load_alike_in_every_layout(tmp_path, family):
    model = save_tiny(tmp_path, family)
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert_same_weights(open_checkpoint(tmp_path), open_checkpoint(tmp_path / "fused"))
    assert_matches(tmp_path / "fused", model)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_matrices_are_views_in_the_stored_precision(tmp_path, llama, dtype):
    tensors = {name: tensor.to(getattr(torch, dtype)) for name, tensor in read_tensors(tmp_path).items()}
    edit_tensors(tmp_path, tensors)
    checkpoint = open_checkpoint(tmp_path)
    matrix = checkpoint.matrix("up", 0)
    assert (matrix.dtype.name, matrix.flags.writeable, matrix.flags.c_contiguous) == (dtype, False, True)
    assert np.shares_memory(matrix, checkpoint.matrix("up", 0))
    assert not checkpoint.converted
    np.testing.assert_array_equal(to_float32(matrix), tensors[UP].float())
    np.testing.assert_array_equal(checkpoint.floats("final_norm"), tensors["model.norm.weight"].float())


def test_fp8_blocks_are_multiplied_by_their_scales(tmp_path):
    save_tiny(tmp_path, "llama", hidden_size=256, intermediate_size=256)
    scales = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    edit_tensors(tmp_path, {UP: torch.ones(256, 256).to(torch.float8_e4m3fn), UP + "_scale_inv": scales})
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.converted
    np.testing.assert_array_equal(checkpoint.matrix("up", 0), np.kron(scales, np.ones((128, 128))))


def test_fused_fp8_experts_with_partial_blocks(tmp_path):
    save_tiny(tmp_path, "qwen3_moe").save_pretrained(tmp_path, save_original_format=False)
    name = "model.layers.1.mlp.experts.gate_up_proj"
    weight, scales = read_tensors(tmp_path)[name].to(torch.float8_e4m3fn), torch.arange(48.0).view(8, 3, 2)
    edit_tensors(tmp_path, {name: weight, name + "_scale_inv": scales})
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 48]})
    expected = (
        weight[5].float().numpy() * np.kron(scales[5].numpy(), np.ones((128, 48), np.float32))[:320, :64]
    )
    checkpoint = open_checkpoint(tmp_path)
    np.testing.assert_array_equal(checkpoint.matrix("gate", 1, 5), expected[:160])
    np.testing.assert_array_equal(checkpoint.matrix("up", 1, 5), expected[160:])


def test_only_indexed_shards_are_read(tmp_path, sharded):
    (sharded / "consolidated.safetensors").write_text("not a checkpoint")
    assert len(list(sharded.glob("model-*"))) > 1
    assert_same_weights(open_checkpoint(sharded), open_checkpoint(tmp_path))


def test_missing_shard_is_named(sharded):
    shard = max(sharded.glob("model-*"))
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"{shard.name} is missing"):
        open_checkpoint(sharded)


@pytest.mark.parametrize("target", ["../model.safetensors", "{parent}/model.safetensors", "config.json", 7])
def test_index_cannot_point_outside_its_folder(tmp_path, sharded, target):
    target = target.format(parent=tmp_path) if isinstance(target, str) else target
    (sharded / INDEX).write_text(json.dumps({"weight_map": {HEAD: target}}))
    with pytest.raises(CheckpointError, match="in the same folder"):
        open_checkpoint(sharded)


def test_awkward_path_and_json_load(tmp_path, llama, monkeypatch):
    folder = tmp_path / "mes modèles [1]"
    folder.mkdir()
    shutil.copy(tmp_path / "model.safetensors", folder)
    (folder / "config.json").write_text((tmp_path / "config.json").read_text(), "utf-8-sig", newline="\r\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_matches("~/mes modèles [1]", llama)


def test_stored_rope_frequencies_are_ignored(tmp_path, llama):
    edit_tensors(tmp_path, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)})
    assert_matches(tmp_path, llama)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({HEAD: None}, "lacks the tensor lm_head.weight"),
        ({"model.layers.0.self_attn.o_proj.bias": torch.ones(64)}, "o_proj.bias has no place"),
        ({"model.layers.2.input_layernorm.weight": torch.ones(64)}, "layers.2.* has no place"),
        ({UP: torch.ones(64, 96)}, r"up_proj.weight has shape \[64, 96\].*\[96, 64\]"),
        ({UP: torch.ones(96, 64, dtype=torch.int32)}, "up_proj.weight has type I32"),
        ({UP: torch.ones(96, 64).to(torch.float8_e4m3fn)}, "lacks its .*_scale_inv"),
        (
            {UP: torch.ones(96, 64).to(torch.float8_e4m3fn), UP + "_scale_inv": torch.ones(2, 2)},
            "_scale_inv has shape",
        ),
    ],
)
def test_wrong_tensor_is_refused_by_name(tmp_path, llama, changes, message):
    edit_tensors(tmp_path, changes)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "is cut short"),
        ("model.safetensors", lambda data: data[:5], "is cut short"),
        ("model.safetensors", lambda data: b"", "is empty"),
        ("model.safetensors", lambda data: b"\xff" * 8 + data[8:], "is cut short or damaged"),
        ("model.safetensors", lambda data: data.replace(b"[259,64]", b"[999,99]"), "is cut short or damaged"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS"),
        ("config.json", lambda data: data[:-9], "is not valid JSON"),
        ("config.json", lambda data: b"[" * 100_000, "is not valid JSON"),
        ("config.json", lambda data: b"[]", "must hold a JSON object"),
    ],
)
def test_damaged_file_is_named(tmp_path, llama, file, damage, message):
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    with pytest.raises(CheckpointError, match=f"{file} {message}"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [("pytorch_model.bin", "pytorch_model.bin is a pickle"), ("a.gguf", "itself.*a.gguf")],
)
def test_folder_with_other_weights_says_what_to_do(tmp_path, llama, name, message):
    (tmp_path / "model.safetensors").rename(tmp_path / name)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["", "./a/b", "a/b.gguf", "a/b/c", "a/b/../c.gguf", "x" * 300, "a\0b"])
def test_missing_path_is_not_taken_for_a_hub_id(name):
    with pytest.raises(CheckpointError, match="does not exist"):
        open_checkpoint(name)
