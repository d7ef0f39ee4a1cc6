"""Sliding windows on the GPU runner, in families that are otherwise plain."""

from unittest import mock

import pytest

from cudarun.llm import session_of
from tests.cuda.test_models import assert_close_in_kl
from tests.cuda.test_same_bits import job, run
from tests.devices import H200, SHAPE_30B, RecordingDevice, load_on
from tests.engine import test_windows
from tests.engine.test_windowed_model import SOME_LAYERS
from tests.tiny import save_tiny


@pytest.mark.parametrize(
    ("family", "settings"), [("mistral", {}), ("qwen3", SOME_LAYERS)], ids=["all", "some"]
)
def test_a_sequence_goes_round_its_ring_of_stripes(device, tmp_path, family, settings):
    """With steps of 64 rows, the ring has four."""
    model = save_tiny(tmp_path, family, sliding_window=70, **settings)
    with load_on(device, tmp_path, weights="bf16", max_rows=64) as llm:
        runner, jobs = session_of(llm).runner, [job(1, 380, 8)]
        assert_close_in_kl(llm, model, jobs[0][0], ("bf16", "f16"))
        expected = run(llm, jobs)
        fewest = runner.window.most_stripes * runner.window.stripe_pages + 7 * (family != "mistral")
        llm.free_cache()
        with mock.patch.object(session_of(llm).engine.scheduler.pool, "limit", fewest):
            assert run(llm, jobs) == expected


def test_gemma_s_stripes_are_those_whose_memory_the_engine_s_test_counts():
    shape = SHAPE_30B.with_name("gemma-4-26b-a4b")
    with load_on(RecordingDevice(H200), shape, random_weights=True, weights="int8", max_context=2048) as llm:
        runner = session_of(llm).runner
        assert (runner.window, runner.page_bytes) == (test_windows.GEMMA, test_windows.PAGE_BYTES)
