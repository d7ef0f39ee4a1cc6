"""The same bits at full size. Each model takes much of a GPU, so run this file without xdist."""

import json

import numpy as np
import pytest
from write_random_gguf import write_random_gguf

import cudarun
from tests.cuda.test_same_bits import SameBits, SameBitsWithState, SameBitsWithWindow, job, run
from tests.devices import SHAPE_30B, compile_ahead, load_on

pytestmark = pytest.mark.gpu


class FullSize(SameBits):
    batch_sizes = (2, 3, 5, 8, 9, 17, 31, 32, 33, 64, 65, 127, 129, 255, 256)
    chunk_sizes = (7, 33, 64, 100)
    long_prompt = 4348
    repeats = 8
    random_weights = False

    @pytest.fixture(scope="class", params=[("int8", "f16"), ("q8_0", "f16"), ("bf16", "int8")], ids="-".join)
    @classmethod
    def llm(cls, request, device):
        weights, kv_cache = request.param
        options = {"weights": weights, "kv_cache": kv_cache, "max_batch": 256, "max_context": 4608}
        options |= {"random_weights": cls.random_weights, "gpu_memory_fraction": 0.95}
        compile_ahead(device, cls.model, **options)
        with load_on(device, cls.model, **options) as llm:
            yield llm


class Test30BShape(FullSize):
    model = SHAPE_30B
    random_weights = True


class Test35BHybridShape(FullSize, SameBitsWithState):
    model = SHAPE_30B.with_name("qwen3.5-35b-a3b")
    random_weights = True


class Test27BHybridShape(FullSize, SameBitsWithState):
    model = SHAPE_30B.with_name("qwen3.5-27b")
    random_weights = True


class TestGptOssShape(FullSize, SameBitsWithWindow):
    model = SHAPE_30B.with_name("gpt-oss-20b")
    random_weights = True


class TestGemmaShape(FullSize, SameBitsWithWindow):
    model = SHAPE_30B.with_name("gemma-4-26b-a4b")
    random_weights = True


@pytest.mark.parametrize(
    ("name", "file_type", "experts"),
    [
        ("gpt-oss-20b", "MXFP4_MOE", {"num_local_experts": 5}),
        ("gemma-4-26b-a4b", "Q4_K_M", {"num_experts": 9}),
    ],
)
def test_two_layers_of_a_gguf_agree_with_the_cpu_and_with_themselves(
    device, tmp_path, name, file_type, experts
):
    """What the last layer adds is compared, as the embedding would hide an error in the logits."""
    settings = json.loads((SHAPE_30B.with_name(name) / "config.json").read_text()) | experts
    (tmp_path / "config.json").write_text(json.dumps(settings | {"num_hidden_layers": 2, "vocab_size": 512}))
    write_random_gguf(tmp_path, path := tmp_path / "random.gguf", file_type)
    jobs = [job(seed, 1 + 5 * seed, 3) for seed in range(30)]
    prompt = jobs[-1][0]
    with cudarun.load(path, device="cpu") as reference:
        expected = np.diff(reference.trace(prompt).residual, axis=0)[-1]
    with load_on(device, path, weights="auto", max_context=256) as llm:
        errors = np.diff(llm.trace(prompt).residual, axis=0)[-1] - expected
        assert np.median(np.linalg.norm(errors, axis=1) / np.linalg.norm(expected, axis=1)) < 0.04
        together = run(llm, jobs)
        for size in 1, 4:
            assert run(llm, jobs[-size:]) == together[-size:], f"B={size}"


@pytest.mark.hub
class TestSmolLM2(FullSize):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    repeats = 4


@pytest.mark.hub
class TestGraniteMoE(FullSize):
    model = "ibm-granite/granite-3.1-1b-a400m-instruct"
    repeats = 4
