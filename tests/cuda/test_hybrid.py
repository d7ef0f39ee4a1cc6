"""Tiny Qwen3.5 models through the kernels."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from gguf import GGMLQuantizationType as TensorType

import cudarun
from cudarun.cuda.driver.launch import Kernels
from cudarun.llm import session_of
from tests.checkpoint.helpers import save_gguf
from tests.checkpoint.published import CONVERTED, save_published
from tests.cuda.test_models import TOKENS, assert_close_in_kl
from tests.cuda.test_stored import divergence
from tests.devices import load_on
from tests.tiny import save_tiny

# Each head is a whole block of int8, so a single row takes delta_decode.cu.
HEADS = {"linear_num_value_heads": 4, "linear_value_head_dim": 128}


def test_a_dense_model_matches_transformers(device, tmp_path):
    model = save_tiny(tmp_path, "qwen3_5", **HEADS)
    with load_on(device, tmp_path, weights="int8") as llm:
        assert_close_in_kl(llm, model, TOKENS[:20], ("int8", "f16"))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_file_from_llama_cpp_s_converter_matches_transformers(device, tmp_path, family):
    """Its value heads are in another order, and its shared expert has a width of its own."""
    model = save_published(tmp_path, family)
    with load_on(device, CONVERTED / f"{family}.gguf", weights="bf16") as llm:
        assert_close_in_kl(llm, model, TOKENS, ("bf16", "f16"))


def test_a_quantised_file_with_unequal_projections_agrees_with_the_cpu_and_with_itself(device, tmp_path):
    types = {"attn_qkv": "Q5_0", "attn_gate": "Q4_0", "ssm_out": "Q4_0", "ffn_down": "Q4_0"}
    model = save_tiny(tmp_path, "qwen3_5", **HEADS)

    def type_of(name):
        return TensorType["F32" if "conv" in name else types.get(name.split(".")[-2], "Q8_0")]

    path = save_gguf(tmp_path, model, types=type_of)
    with cudarun.load(path, device="cpu") as reference, load_on(device, path, weights="auto") as llm:
        assert {"delta_qkv", "delta_gate", "delta_out"} <= {
            name for name, _ in session_of(llm).options.stored
        }
        assert divergence(llm.logits(TOKENS[:17]), reference.logits(TOKENS[:17])).mean() < 0.002
        (decoded,) = llm.generate(TOKENS[:17], max_tokens=3)
        assert llm.score(TOKENS[:17] + decoded.token_ids)[0].logprobs[-3:] == decoded.logprobs


@pytest.mark.parametrize(("shared_width", "separate"), [(96, False), (32, True)], ids=["joined", "separate"])
def test_a_shared_expert_matches_transformers_and_decodes_as_it_prefills(
    device, tmp_path, monkeypatch, shared_width, separate
):
    """Every token uses all three experts, so that rounding cannot change its choice."""
    experts = {"num_experts": 3, "num_experts_per_tok": 3, "shared_expert_intermediate_size": shared_width}
    model = save_tiny(tmp_path, "qwen3_5_moe", **HEADS, **experts)
    monkeypatch.setattr(device, "architecture", replace(device.architecture, multiprocessors=132))
    with (
        load_on(device, tmp_path, weights="int8") as llm,
        mock.patch.object(Kernels, "launch", autospec=True, side_effect=Kernels.launch) as launch,
    ):
        assert_close_in_kl(llm, model, TOKENS[:20], ("int8", "f16"))
        (decoded,) = llm.generate(TOKENS[:17], max_tokens=4)
        assert llm.score(TOKENS[:17] + decoded.token_ids)[0].logprobs[-4:] == decoded.logprobs
        assert (np.sort(llm.trace(TOKENS[:1]).experts) == [0, 1, 2]).all()
    assert {"delta_decode", "gemv_normed", "gemv_mixed"} <= {call.args[1] for call in launch.call_args_list}
    assert ("shared down" in {call.kwargs.get("stage") for call in launch.call_args_list}) == separate
