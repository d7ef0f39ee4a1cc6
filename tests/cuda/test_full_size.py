"""The same bits at full size. Each model takes much of a GPU, so run this file without xdist."""

import pytest

from tests.cuda.test_same_bits import SameBits, SameBitsWithState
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


@pytest.mark.hub
class TestSmolLM2(FullSize):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    repeats = 4


@pytest.mark.hub
class TestGraniteMoE(FullSize):
    model = "ibm-granite/granite-3.1-1b-a400m-instruct"
    repeats = 4
