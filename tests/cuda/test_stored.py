"""Models whose GGUF files mix quantised types, which "auto" keeps as they are."""

import struct

import gguf
import numpy as np
import pytest
from random_blocks import random_blocks

import cudarun
from cudarun import CheckpointError
from cudarun.llm import session_of
from tests.checkpoint.helpers import F32, gguf_tensors, save_gguf
from tests.cuda.test_same_bits import SameBits
from tests.devices import load_on
from tests.tiny import save_tiny

TOKENS = np.random.default_rng(0).integers(0, 259, 40).tolist()
# Q, K and V differ, and so do gate and up. Q4_1 and F16 are converted, beside types that are kept.
MIXED = {
    "token_embd": "Q5_K",
    "output": "Q6_K",
    "blk.0.attn_q": "Q4_K",
    "blk.0.attn_k": "Q4_K",
    "blk.0.attn_v": "Q6_K",
    "blk.0.attn_output": "Q5_0",
    "blk.0.ffn_gate_exps": "Q4_K",
    "blk.0.ffn_up_exps": "Q4_K",
    "blk.0.ffn_down_exps": "Q5_K",
    "blk.1.attn_q": "Q4_1",
    "blk.1.attn_k": "Q5_K",
    "blk.1.attn_v": "IQ4_NL",
    "blk.1.attn_output": "Q4_0",
    "blk.1.ffn_gate_exps": "IQ4_XS",
    "blk.1.ffn_up_exps": "F16",
    "blk.1.ffn_down_exps": "MXFP4",
}


def save_mixed(folder, family, types, damaged=None):
    """Each tensor that `types` names gets random blocks, with the spread of the tensor they replace."""
    model = save_tiny(folder, family, hidden_size=256, intermediate_size=256, **SIZES[family])
    architecture, rng, tensors = family.replace("_", ""), np.random.default_rng(0), {}
    for name, values in sorted(gguf_tensors(folder, model.config, architecture).items()):
        if (kind := types.get(name.removesuffix(".weight"), "F16")) != "F16":
            tensors[name] = random_blocks(rng, kind, values.shape, values.std())
    if damaged:
        tensors[f"{damaged}.weight"][3] = 0xFF

    def type_of(name):
        return gguf.GGMLQuantizationType[types.get(name.removesuffix(".weight"), F32.name)]

    return save_gguf(folder, model, tensors=tensors, types=type_of)


SIZES = {
    "qwen3_moe": {"moe_intermediate_size": 256, "num_experts": 4},
    "llama": {},
    "qwen3_5": {"linear_num_key_heads": 1, "linear_num_value_heads": 3},
}
pytestmark = pytest.mark.filterwarnings("ignore:.*has quantised tensors")


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return save_mixed(tmp_path_factory.mktemp("mixed"), "qwen3_moe", MIXED)


def divergence(logits, reference):
    actual, expected = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in (logits, reference))
    return (np.exp(expected) * (expected - actual)).sum(-1)


def assert_agrees_with_the_decoded_file(device, path):
    """The reference multiplies the values that the gguf package decodes, in float32."""
    with cudarun.load(path, device="cpu", weights="bf16") as reference:
        expected = reference.logits(TOKENS)
    with load_on(device, path, weights="auto") as llm, load_on(device, path, weights="q8_0") as converted:
        kept = divergence(llm.logits(TOKENS), expected)
        assert np.median(kept) < np.median(divergence(converted.logits(TOKENS), expected))
        assert session_of(llm).runner.weight_bytes < 0.8 * session_of(converted).runner.weight_bytes
    assert kept.mean() < 0.002


def test_a_mixed_file_agrees_with_its_decoded_values(device, mixed):
    assert_agrees_with_the_decoded_file(device, mixed)


def test_a_dense_model_whose_queries_are_reordered_at_load_agrees_too(device, tmp_path):
    kinds = {"attn_q": "Q4_K", "attn_k": "Q4_K", "attn_v": "Q6_K", "attn_output": "Q5_0"}
    kinds |= {"ffn_gate": "Q4_K", "ffn_up": "Q4_K", "ffn_down": "Q5_K"}
    types = {f"blk.{layer}.{name}": kind for layer in range(2) for name, kind in kinds.items()}
    types |= {"token_embd": "Q6_K", "output": "Q6_K"}
    assert_agrees_with_the_decoded_file(device, save_mixed(tmp_path, "llama", types))


def test_a_damaged_block_is_an_error_and_not_a_token(device, tmp_path):
    path = save_mixed(tmp_path, "qwen3_moe", MIXED, damaged="blk.0.attn_v")
    with load_on(device, path, weights="auto") as llm, pytest.raises(CheckpointError, match="finite"):
        llm.generate(TOKENS, max_tokens=1)


def test_a_width_that_its_type_cannot_have_is_refused_by_name(tmp_path):
    path = save_mixed(tmp_path, "qwen3_moe", MIXED)
    entry = b"blk.0.attn_v.weight" + struct.pack("<I", 2)  # its rank; its width comes next
    path.write_bytes(
        path.read_bytes().replace(entry + struct.pack("<Q", 256), entry + struct.pack("<Q", 224))
    )
    with pytest.raises(CheckpointError, match=r"Q6_K tensor blk\.0\.attn_v\.weight .*224"):
        cudarun.load(path, device="cpu")


def test_unequal_types_of_odd_height_are_refused_with_their_cure(device, tmp_path):
    path = save_mixed(tmp_path, "qwen3_5", {"blk.0.ssm_alpha": "Q5_0", "blk.0.ssm_beta": "Q4_K"})
    with pytest.raises(CheckpointError, match=r"in layer 0, .* even numbers of rows; .*'q8_0'"):
        load_on(device, path, weights="auto")


class TestMixedFile(SameBits):
    batch_sizes = (3, 17)
    chunk_sizes = (100,)
    long_prompt = 200

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, device, mixed):
        with load_on(device, mixed, weights="auto") as llm:
            yield llm
