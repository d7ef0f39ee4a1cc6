"""Tiny models of gpt-oss and Gemma 4 through the kernels, on prompts of several windows."""

from unittest import mock

import numpy as np
import pytest

from cudarun.checkpoint import open_checkpoint
from cudarun.cuda.driver.launch import Kernels
from tests.checkpoint.published import CONVERTED
from tests.checkpoint.published_windowed import save_release
from tests.cuda.test_models import TOKENS, assert_close_in_kl
from tests.devices import load_on
from tests.tiny import WINDOWED_FAMILIES, save_tiny

PROMPT = TOKENS[:40]


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        ("gpt_oss", "int8"),
        ("gemma4_moe", "int8"),
        pytest.param("gemma4", "int8", marks=pytest.mark.slow),
        *(pytest.param(family, "q8_0", marks=pytest.mark.slow) for family in WINDOWED_FAMILIES),
    ],
)
def test_family_matches_transformers_and_decodes_as_it_prefills(device, tmp_path, family, weights):
    model = save_tiny(tmp_path, family)
    with (
        load_on(device, tmp_path, weights=weights) as llm,
        mock.patch.object(Kernels, "launch", autospec=True, side_effect=Kernels.launch) as launch,
    ):
        assert_close_in_kl(llm, model, PROMPT, (weights, "f16"))
        (decoded,) = llm.generate(PROMPT[:-3], max_tokens=3)
        assert llm.score(PROMPT[:-3] + decoded.token_ids)[0].logprobs[-3:] == decoded.logprobs
    assert ("gemv_mixed" in {call.args[1] for call in launch.call_args_list}) == (family != "gemma4")


@pytest.mark.parametrize("family", ["gemma4", "gemma4_moe"])
def test_gemma_from_llama_cpp_s_converter_matches_transformers(device, tmp_path, family):
    model = save_release(tmp_path, family)
    with load_on(device, CONVERTED / f"{family}.gguf", weights="bf16") as llm:
        assert_close_in_kl(llm, model, PROMPT, ("bf16", "f16"))


def test_mxfp4_experts_are_kept_and_give_the_same_bits_from_either_file(device, tmp_path):
    model, results = save_release(tmp_path, "gpt_oss"), []
    for path in tmp_path, CONVERTED / "gpt_oss.gguf":
        stored = open_checkpoint(path).stored_formats
        with load_on(device, path, weights="q8_0", stored=stored) as llm:
            assert {format.name for format in stored.values()} == {"MXFP4"}
            assert_close_in_kl(llm, model, PROMPT, ("q8_0", "f16"))
            results.append(llm.logits(PROMPT))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_moe"])
def test_updated_weights_give_the_bits_of_a_fresh_load(device, tmp_path, family):
    model = save_tiny(tmp_path, family)
    with (
        load_on(device, tmp_path, weights="int8") as fresh,
        load_on(device, tmp_path, weights="int8", random_weights=True) as llm,
    ):
        llm.update_weights(model.state_dict())
        np.testing.assert_array_equal(llm.logits(PROMPT), fresh.logits(PROMPT))
