import contextlib
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as TensorType

import cudarun
from cudarun import CheckpointError
from cudarun.checkpoint import open_checkpoint, stored
from cudarun.model.formats.q8_0 import quantize_q8_0
from tests.checkpoint.helpers import (
    F32,
    LLAMA3_ROPE,
    Q8_0,
    YARN,
    assert_matches,
    assert_same_weights,
    gguf_tensors,
    save_gguf,
)
from tests.tiny import ALL_FAMILIES, save_tiny


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_gguf_matches_transformers(tmp_path, family):
    model = save_tiny(tmp_path, family, num_attention_heads=8, tie_word_embeddings=family == "granitemoe")
    assert_matches(save_gguf(tmp_path, model), model)


def test_qwen3moe_gates_are_renormalised_without_a_key(tmp_path):
    model = save_tiny(tmp_path, "qwen3_moe", num_experts=4, norm_topk_prob=True)
    path = save_gguf(tmp_path, model)
    assert "qwen3moe.expert_weights_norm" not in open_checkpoint(path).gguf_metadata
    assert_matches(path, model)


def test_experts_stored_one_by_one(tmp_path):
    model = save_tiny(tmp_path, "mixtral")
    tensors = {}
    for name, stack in gguf_tensors(tmp_path, model.config, "llama").items():
        if "_exps" in name:
            tensors |= {name: None} | {name.replace("_exps", f".{e}"): array for e, array in enumerate(stack)}
    assert_matches(save_gguf(tmp_path, model, tensors=tensors), model)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "mixtral"])
def test_fused_attention_and_experts_load_as_the_separate_ones(tmp_path, family):
    model = save_tiny(tmp_path, family)
    architecture = {"qwen3_moe": "qwen3moe", "mixtral": "llama"}.get(family, family)
    separate, tensors = gguf_tensors(tmp_path, model.config, architecture), {}
    for fused, members, axis in ("_qkv.", ["_q.", "_k.", "_v."], 0), ("gate_up_e", ["gate_e", "up_e"], 1):
        for first in [name for name in separate if members[0] in name]:
            names = [first.replace(members[0], member) for member in members]
            joined = np.concatenate([separate[name] for name in names], axis)
            tensors |= dict.fromkeys(names) | {first.replace(members[0], fused): joined}
    assert "blk.0.attn_qkv.weight" in tensors
    assert_matches(save_gguf(tmp_path, model, tensors=tensors), model)


def test_llama3_scaling_comes_from_rope_freqs(tmp_path):
    model = save_tiny(tmp_path, "llama", rope_parameters=LLAMA3_ROPE | {"rope_theta": 5000.0})
    divisors = 5000.0 ** -(np.arange(16, dtype=np.float32) / 16) / model.model.rotary_emb.inv_freq.numpy()
    assert_matches(save_gguf(tmp_path, model, tensors={"rope_freqs.weight": divisors}), model)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("rope", [{"rope_type": "linear", "factor": 4.0}, YARN])
def test_rope_scaling_in_both_pairings(tmp_path, family, rope):
    model = save_tiny(tmp_path, family, rope_parameters=rope | {"rope_theta": 5000.0})
    keys = {"type": rope["rope_type"], "factor": 4.0, "original_context_length": 128}
    settings = {f"{family}.rope.scaling.{key}": value for key, value in keys.items()}
    assert_matches(save_gguf(tmp_path, model, settings=settings), model)


def test_yarn_may_be_untruncated_and_its_attn_factor_only_gets_a_notice(tmp_path):
    rope = YARN | {"rope_theta": 5000.0, "truncate": False, "attn_factor": 0.878}
    model = save_tiny(tmp_path, "qwen3", rope_parameters=rope)
    keys = {"type": "yarn", "factor": 4.0, "original_context_length": 128}
    keys |= {"yarn_truncate": False, "yarn_attn_factor": 0.878}
    settings = {f"qwen3.rope.scaling.{key}": value for key, value in keys.items()}
    for path in tmp_path, save_gguf(tmp_path, model, settings=settings):
        with pytest.warns(UserWarning, match="attn_factor is not applied"):
            assert_matches(path, model)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_q8_0_loads_without_rounding_or_copying(tmp_path, family):
    path = save_gguf(tmp_path, save_tiny(tmp_path, family), types=lambda name: F32 if "inp" in name else Q8_0)
    checkpoint, source = open_checkpoint(path), open_checkpoint(tmp_path)
    assert not checkpoint.converted
    for key in [("embedding",), ("q", 0), ("k", 1), ("v", 1), ("up", 1, 5), ("down", 0, 7)]:
        matrix = checkpoint.matrix(*key)
        np.testing.assert_array_equal(matrix, quantize_q8_0(source.matrix(*key)), strict=True)
        assert matrix.flags.c_contiguous
        if family == "qwen3_moe" or key[0] not in "qk":
            assert np.shares_memory(matrix, checkpoint.matrix(*key))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random bytes hold infinite scales
def test_each_tensor_is_decoded_by_its_own_type(tmp_path):
    kinds = [kind for kind in gguf.quants._type_traits if kind not in (Q8_0, TensorType.BF16)]
    model = save_tiny(tmp_path, "qwen3", hidden_size=256, num_hidden_layers=len(kinds) // 3 + 1)
    slots = {
        f"blk.{i // 3}.attn_{'qkv'[i % 3]}.weight": ("qkv"[i % 3], i // 3, kind)
        for i, kind in enumerate(kinds)
    }
    random, tensors = np.random.default_rng(0), {}
    for name, (role, _, kind) in slots.items():
        shape = gguf.quant_shape_to_byte_shape((128 if role == "q" else 64, 256), kind)
        tensors[name] = random.integers(0, 256, shape, np.uint8)
    path = save_gguf(tmp_path, model, tensors=tensors, types=lambda name: slots.get(name, [F32])[-1])
    checkpoint = open_checkpoint(path)
    assert checkpoint.converted
    assert {TensorType.Q4_0, TensorType.Q4_K, TensorType.Q6_K} <= set(kinds)
    for name, (role, layer, kind) in slots.items():
        np.testing.assert_array_equal(checkpoint.matrix(role, layer), gguf.dequantize(tensors[name], kind))


def test_huge_matrix_is_decoded_in_pieces_to_float16(tmp_path, monkeypatch):
    path = save_gguf(tmp_path, save_tiny(tmp_path, "qwen3_moe"), types=lambda name: TensorType.Q4_0)
    whole = open_checkpoint(path).matrix("up", 1, 3)
    source = gguf.quantize(open_checkpoint(tmp_path).matrix("up", 1, 3), TensorType.Q4_0)
    np.testing.assert_array_equal(whole, gguf.dequantize(source, TensorType.Q4_0))
    monkeypatch.setattr(stored, "_CHUNK_VALUES", 500)
    monkeypatch.setattr(stored, "_MAX_FLOAT32_VALUES", 1000)
    np.testing.assert_array_equal(
        open_checkpoint(path).matrix("up", 1, 3), whole.astype(np.float16), strict=True
    )


def test_metadata_is_plain_python_and_gives_the_eos_ids(tmp_path, llama):
    settings = {"words": ["é", ""], "numbers": [1, -2], "flag": True, "tokenizer.ggml.eos_token_id": 0}
    checkpoint = open_checkpoint(
        save_gguf(tmp_path, llama, settings=settings | {"tokenizer.ggml.eot_token_id": 7})
    )
    assert repr({key: checkpoint.gguf_metadata[key] for key in settings}) == repr(settings)
    assert (checkpoint.config.eos_token_ids, checkpoint.folder) == ({0, 7}, None)


def test_split_gguf_loads_from_any_part_and_needs_them_all(tmp_path, llama):
    first = save_gguf(tmp_path, llama, split_max_tensors=12)
    second = tmp_path / "model-00002-of-00002.gguf"
    for part in (first, second):
        assert_same_weights(open_checkpoint(part), open_checkpoint(tmp_path))
    second.unlink()
    with pytest.raises(CheckpointError, match=f"{second.name} is missing"):
        open_checkpoint(first)
    with pytest.raises(CheckpointError, match="in 2 shards"):
        open_checkpoint(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"settings": {"general.architecture": "mamba"}}, "general.architecture is 'mamba'"),
        ({"settings": {"llama.rope.dimension_count": 16}}, "llama.rope.dimension_count is 16"),
        ({"settings": {"llama.rope.scaling.type": "longrope"}}, "llama.rope.scaling.type is 'longrope'"),
        ({"settings": {"llama.attention.causal": False}}, "llama.attention.causal"),
        ({"settings": {"llama.expert_group_count": 4}}, "llama.expert_group_count"),
        ({"settings": {"prism.hadamard.version": 1}}, "prism.hadamard.version"),
        ({"settings": {"llama.attention.scale": 0.5}}, "llama.attention.scale"),
        ({"settings": {"llama.block_count": 2**30}}, "llama.block_count"),
        ({"tensors": {"blk.0.ffn_up.bias": np.ones(96, np.float32)}}, "blk.0.ffn_up.bias has no place"),
        ({"tensors": {"blk.1.attn_v.weight": None}}, "lacks the tensor blk.1.attn_v.weight"),
        ({"tensors": {"token_embd.weight": None}}, "token_embd.weight"),
        ({"tensors": {"rope_freqs.weight": np.zeros(16, np.float32)}}, "16 positive floats"),
    ],
)
def test_unsupported_gguf_is_refused_by_name(tmp_path, llama, changes, message):
    with pytest.raises(CheckpointError, match=f"model.gguf.*{message}"):
        open_checkpoint(save_gguf(tmp_path, llama, **changes))


@pytest.mark.parametrize(
    ("after", "skip", "patch", "message"),
    [
        (b"", 0, b"GGML", "not a GGUF"),
        (b"GGUF", 0, struct.pack(">I", 3), "little-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "claims .* tensors"),
        (b"GGUF", 20, struct.pack("<Q", 2**60), "claims to go on past"),
        (b"words", 8, struct.pack("<Q", 2**60), "claims more than"),
        (b"words", 0, struct.pack("<I", 99), "unknown type 99"),
        (b"token_embd.weight", 0, struct.pack("<I", 2**30), "dimensions"),
        (b"token_embd.weight", 4, struct.pack("<QQ", 2**62, 2**62), "token_embd.weight ends at byte"),
        (b"token_embd.weight", 20, struct.pack("<I", 999), "cannot decode the type of token_embd"),
        (b"token_embd.weight", 20, struct.pack("<I", TensorType.I32), "cannot decode .*I32"),
        (b"token_embd.weight", 24, struct.pack("<Q", 64), "overlaps"),
    ],
)
def test_absurd_header_is_refused(tmp_path, llama, after, skip, patch, message):
    path = save_gguf(tmp_path, llama, settings={"words": ["a"]})
    data = path.read_bytes()
    start = data.index(after) + len(after) + skip
    path.write_bytes(data[:start] + patch + data[start + len(patch) :])
    with pytest.raises(CheckpointError, match=f"model.gguf.*{message}"):
        open_checkpoint(path)


@pytest.mark.parametrize("size", [4, 30, 300, 1000, 5000, -1])
def test_cut_gguf_is_refused(tmp_path, llama, size):
    path = save_gguf(tmp_path, llama)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(CheckpointError, match="gguf is cut short"):
        open_checkpoint(path)


def test_any_damaged_header_byte_gives_no_other_error(tmp_path, llama):
    path = save_gguf(tmp_path, llama)
    random, opened = np.random.default_rng(0), 0
    data = np.memmap(path, np.uint8, "r+")
    for position in range(1200):
        original = data[position]
        data[position] ^= random.integers(1, 256, dtype=np.uint8)
        with contextlib.suppress(CheckpointError):
            opened += len(open_checkpoint(path).config.layers) == 2
        data[position] = original
    assert 0 < opened < 300


@pytest.mark.parametrize(
    ("kind", "chosen"),
    [("F32", "int8"), ("BF16", "int8"), ("Q8_0", "q8_0"), ("Q4_1", "q8_0"), ("Q4_0", "bf16")],
)
@pytest.mark.filterwarnings("ignore:.*has quantised tensors")
def test_by_default_floats_become_int8_and_blocks_are_kept_or_become_q8_0(tmp_path, kind, chosen):
    """On the CPU, bf16 keeps the values that the file holds."""
    path = save_gguf(tmp_path, save_tiny(tmp_path, "qwen3"), types=lambda name: TensorType[kind])
    for model, weights in (path, chosen), (tmp_path, "int8"):
        with (
            cudarun.load(model, device="cpu") as auto,
            cudarun.load(model, device="cpu", weights=weights) as named,
        ):
            np.testing.assert_array_equal(auto.logits([1, 2, 3]), named.logits([1, 2, 3]))
