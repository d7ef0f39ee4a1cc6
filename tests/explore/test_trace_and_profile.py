import functools
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import cudarun
from cudarun.explore import profile
from cudarun.llm import session_of
from cudarun.model.formats.stored import STORED_FORMATS
from tests.cuda.test_same_bits import SMALL_HYBRID
from tests.devices import load_on
from tests.tiny import save_tiny

IDS = np.random.default_rng(0).integers(0, 256, 70).tolist()


@pytest.fixture(scope="module")
def on_cpu(tiny):
    with cudarun.load(tiny[0], device="cpu", weights="bf16") as llm:
        yield llm


@pytest.fixture(scope="module")
def on_device(device, tiny):
    with load_on(device, tiny[0], max_rows=8, prefix_cache=True, weights="bf16") as llm:
        yield llm


@pytest.fixture(params=["on_cpu", "on_device"])
def llm(request):
    return request.getfixturevalue(request.param)


def test_a_trace_matches_transformers(llm, tiny):
    trace = llm.trace(IDS)
    expected = tiny[1](torch.tensor([IDS]), output_hidden_states=True, output_router_logits=True)
    assert trace.token_ids == IDS
    assert trace.residual.shape == (3, 70, 64)
    for layer in (0, 1):  # transformers gives the last one after the final norm
        assert np.median(np.abs(trace.residual[layer] - expected.hidden_states[layer + 1][0].numpy())) < 0.02
    for layer, logits in zip((0, 2), expected.router_logits, strict=True):
        scores, experts = logits.topk(2)
        assert (trace.experts[layer] == experts.numpy()).mean() > 0.9
        assert np.median(np.abs(trace.gates[layer] - scores.softmax(-1).numpy())) < 0.01
        assert trace.counts[layer].tolist() == [(trace.experts[layer] == e).sum() for e in range(8)]
    assert (trace.experts[1] == -1).all()
    assert not trace.gates[1].any()


def test_a_trace_is_whole_with_a_cached_prefix_and_other_threads_at_work(llm):
    alone, other = llm.trace(IDS), llm.generate(IDS, max_tokens=3, seed=0)
    with ThreadPoolExecutor(3) as threads:
        calls = [functools.partial(llm.generate, IDS, max_tokens=3, seed=0), lambda: llm.trace(IDS)] * 2
        results = list(threads.map(lambda call: call(), calls))
    for trace in results[1::2]:
        assert_array_equal(trace.residual, alone.residual)
    assert [result[0].token_ids for result in results[::2]] == [other[0].token_ids] * 2
    assert session_of(llm).engine.counters().held_pages == 0


def test_the_heat_maps_show_shares_and_gates(on_cpu):
    trace = on_cpu.trace("$a^$\n<|im_end|>")
    shares = trace.plot(ax=Figure().subplots()).images[0].get_array()
    assert_allclose(shares.sum(1), [2, 0, 2])
    ax = trace.plot(-1, Figure().subplots())
    assert_allclose(np.take_along_axis(ax.images[0].get_array(), trace.experts[2], 1), trace.gates[2])
    assert "".join(label.get_text() for label in ax.get_yticklabels()) == r"$a^$\n<|im_end|>"
    with pytest.raises(cudarun.RequestError, match="layer 1 is dense"):
        trace.plot(1)


def test_the_display_names_the_types_that_are_kept_as_stored(on_cpu, monkeypatch):
    assert re.search(r"Weights +bf16, ", repr(on_cpu))
    stored = {("q", layer): STORED_FORMATS[name] for layer, name in enumerate(["Q6_K", "Q4_K", "Q4_K"])}
    session = session_of(on_cpu)
    monkeypatch.setattr(session, "options", replace(session.options, weights="q8_0", stored=stored))
    assert "Q4_K, Q6_K as stored, any others q8_0, " in repr(on_cpu)


def test_a_dense_model_has_a_trace_but_no_heat_map(tmp_path):
    save_tiny(tmp_path, "llama")
    with cudarun.load(tmp_path, device="cpu") as llm:
        trace = llm.trace([5])
        with pytest.raises(cudarun.RequestError, match="trace takes one prompt, not 2"):
            llm.trace([[1], [2]])
    assert (trace.tokens, trace.residual.shape, trace.experts.shape) == (["[5]"], (2, 1, 64), (2, 1, 0))
    with pytest.raises(cudarun.RequestError, match="no experts"):
        trace.plot()
    with pytest.raises(cudarun.RequestError, match="closed"):
        llm.trace([5])


def test_a_profile_accounts_for_the_step_and_leaves_the_cache_intact(on_device, monkeypatch):
    monkeypatch.setattr(profile, "read_ceiling", functools.partial(profile.read_ceiling, nbytes=1 << 20))
    generate = functools.partial(on_device.generate, IDS, max_tokens=3, temperature=1, seed=0)
    before, cached = generate(), session_of(on_device).engine.counters().cached_tokens
    result = on_device.profile(4, context=7)
    assert generate() == before
    assert session_of(on_device).engine.counters().cached_tokens == cached + 64
    assert session_of(on_device).engine.counters().held_pages == 0

    stages = result.stages
    assert [stages[name].launches for name in ("qkv", "experts down", "down", "head")] == [3, 2, 1, 1]
    assert all(stage.seconds > 0 for stage in [result.step, *stages.values()])
    assert len(result.experts_touched) == 2
    assert all(2 < count <= 8 for count in result.experts_touched)  # identical sequences would touch 2
    assert stages["attention_decode"].bytes == 4 * 8 * 3 * (2 * 2 * 32 * 2)
    assert stages["experts down"].bytes == 2 * result.experts_touched[-1] * 128 * 256 * 2
    for table in (repr(result), result._repr_html_()):
        assert all(text in table for text in [*stages, "GB/s", "of ceiling", "Experts touched"])
    bars = result.plot(Figure().subplots()).containers[0]
    assert_allclose(bars.datavalues, [stage.seconds * 1e6 for stage in stages.values()])


def test_a_trace_and_a_profile_cover_recurrent_layers(device, tmp_path, monkeypatch):
    monkeypatch.setattr(profile, "read_ceiling", functools.partial(profile.read_ceiling, nbytes=1 << 20))
    reference = save_tiny(tmp_path, "qwen3_5_moe", **SMALL_HYBRID)
    expected = reference(torch.tensor([IDS[:12]]), output_hidden_states=True).hidden_states
    with load_on(device, tmp_path, max_rows=8, weights="int8") as llm:
        stages = llm.profile(2, context=3).stages
        trace = llm.trace(IDS[:12])
        assert session_of(llm).engine.counters().held_pages == 0
    assert trace.experts.shape == (2, 12, 2)
    # The last rows come in a second step, which goes on from the state.
    assert np.median(np.abs(trace.residual[0] - expected[1][0].numpy())[8:]) < 0.02
    assert [stages[name].launches for name in ("delta in", "delta_decode", "delta out")] == [1, 1, 1]
    memories, tail = 2 * 64 * 128, 4 * (2 * 64 + 2 * 128)  # floats, for each sequence
    logs = 2 * (4 + 3 * (64 + 128 + 4))  # of three corrections, so a memory is stored in one step of four
    assert stages["delta_decode"].bytes == 2 * (1.25 * memories + logs + tail) * 4


def test_a_profile_needs_a_gpu_and_a_step_that_fits(on_cpu, on_device, monkeypatch):
    with pytest.raises(cudarun.DeviceError, match="this model is on the CPU"):
        on_cpu.profile()
    with pytest.raises(cudarun.RequestError, match="B must be an integer from 1 to 8"):
        on_device.profile(9)
    with pytest.raises(cudarun.RequestError, match="context must be an integer from 1 to 1,023"):
        on_device.profile(1, 1024)
    monkeypatch.setattr(session_of(on_device).engine.scheduler.pool, "limit", 100)
    with pytest.raises(cudarun.RequestError, match="no room for 8 x 1,001 tokens"):
        on_device.profile(8, 1000)
