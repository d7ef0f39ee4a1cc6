"""The large shapes as Q4_K_M, with the defaults of `load`, where 23 GB are free."""

from unittest import mock

import gguf
import numpy as np
import pytest
from write_random_gguf import matrix_type, write_random_gguf

import cudarun
from cudarun.checkpoint import open_checkpoint
from cudarun.cuda.driver.device import Architecture
from cudarun.cuda.weights import DeviceWeights
from cudarun.llm import session_of
from cudarun.model.formats.stored import STORED_FORMATS
from tests.cuda.test_full_size import FullSize
from tests.devices import SHAPE_30B, RecordingDevice, compile_ahead, load_on, record_steps

ADA = Architecture((8, 9), multiprocessors=128, shared_limit=99 * 1024)
FREE_BYTES = 23_000_000_000
CONTEXTS = {"f16": 16384, "int8": 32768}  # by the format of the cache


class SmallCard(RecordingDevice):
    def memory(self):
        return FREE_BYTES, 24 << 30


def tensor_bytes(kind, values):
    columns, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return values // columns * nbytes


def q4_k_m_formats(shape):
    """What "auto" would keep of such a file, and the bytes of its tensors."""
    config = open_checkpoint(shape, random_weights=True).config
    stored, file_bytes = {}, 0
    for (name, layer, _), tensor in config.every_tensor():
        kind = matrix_type("Q4_K_M", config, tensor, layer) if tensor.quantized else "F32"
        file_bytes += tensor_bytes(kind, int(np.prod(tensor.shape)))
        stored |= {(name, layer): STORED_FORMATS[kind]} if tensor.quantized else {}
    return stored, file_bytes


@pytest.mark.parametrize("kv_cache", CONTEXTS)
def test_the_budget_has_room_and_every_launch_fits_99_kb(kv_cache):
    card, (stored, file_bytes) = SmallCard(ADA), q4_k_m_formats(SHAPE_30B)
    options = {"stored": stored, "kv_cache": kv_cache, "max_batch": 256, "max_rows": None}
    with load_on(card, SHAPE_30B, random_weights=True, **options) as llm:
        assert session_of(llm).runner.weight_bytes <= 1.03 * file_bytes
        assert session_of(llm).context >= CONTEXTS[kv_cache]
    record_steps(card, SHAPE_30B, [1, 4, 32, 256, 4096], random_weights=True, **options)
    assert 0 < max(shared_bytes for _, _, shared_bytes in card.compiled) <= 99 * 1024


@pytest.mark.parametrize(("shape", "context"), [("qwen3.5-35b-a3b", 8192), ("qwen3.5-27b", 32768)])
def test_no_room_is_kept_for_more_sequences_than_there_can_be_states(shape, context):
    folder = SHAPE_30B.with_name(shape)
    stored, _ = q4_k_m_formats(folder)
    with (
        mock.patch.object(DeviceWeights, "load"),
        load_on(
            SmallCard(ADA), folder, random_weights=True, stored=stored, max_batch=256, max_rows=None
        ) as llm,
    ):
        assert session_of(llm).context >= context
        assert 4 <= session_of(llm).options.max_batch < 32


@pytest.fixture(scope="module")
def q4_k_m(tmp_path_factory):
    path = tmp_path_factory.mktemp("30b") / "model.gguf"
    write_random_gguf(SHAPE_30B, path, "Q4_K_M")
    yield path
    path.unlink()


@pytest.mark.gpu
@pytest.mark.parametrize("kv_cache", CONTEXTS)
def test_it_serves_a_long_context_and_then_32_sequences(device, q4_k_m, kv_cache):
    """This takes the whole GPU, so run it without xdist."""
    taken = device.allocate(max(device.memory()[0] - FREE_BYTES, 1))
    rng = np.random.default_rng(0)
    with cudarun.load(q4_k_m, device="cuda", kv_cache=kv_cache) as llm:
        for count, length in (1, CONTEXTS[kv_cache] - 64), (32, 256):
            prompts = rng.integers(0, 1000, (count, length)).tolist()
            completions = llm.generate(prompts, max_tokens=64, ignore_eos=True)
            assert [len(completion.token_ids) for completion in completions] == [64] * count
        assert session_of(llm).engine.counters().preemptions == 0
    del taken


class TestSameBits(FullSize):
    pytestmark = pytest.mark.gpu

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, device, q4_k_m):
        options = {"weights": "auto", "max_batch": 256, "max_context": 4608}
        compile_ahead(device, q4_k_m, **options)
        with load_on(device, q4_k_m, **options) as llm:
            yield llm
