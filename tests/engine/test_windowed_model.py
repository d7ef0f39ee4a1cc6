"""Tiny models with sliding windows under the engine, on the CPU runner, against transformers."""

from unittest import mock

import numpy as np
import pytest
import torch

import cudarun
from cudarun.llm import session_of
from tests.engine.fake_runner import settled
from tests.engine.test_recurrent_model import check, save_in_bf16
from tests.engine.test_scheduler import ids

SOME_LAYERS = {"use_sliding_window": True, "num_hidden_layers": 3, "max_window_layers": 1}


@pytest.fixture(scope="module", params=["mistral", "qwen3"])
def loaded(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed")
    settings = SOME_LAYERS if request.param == "qwen3" else {}
    reference = save_in_bf16(folder, request.param, sliding_window=70, **settings)
    with cudarun.load(folder, device="cpu", weights="bf16") as llm:
        yield llm, reference


def test_forks_cache_hits_and_preemption_keep_each_sequence_its_own_window(loaded):
    llm, reference = loaded
    session = session_of(llm)
    limit = 7 if session.runner.window.in_every_layer else 19
    with mock.patch.object(session.engine.scheduler.pool, "limit", limit):
        outs = llm.generate(ids(250), B=3, max_tokens=72, temperature=1, seed=0)
    outs += llm.generate(ids(250, 1), max_tokens=12)
    before = settled(llm).cached_tokens
    outs += llm.generate([ids(250, 1) + outs[-1].token_ids, ids(200, 1)], max_tokens=3)
    assert settled(llm).cached_tokens - before == 256 + 192
    assert settled(llm).preemptions
    for out in outs:
        check(reference, out.prompt_token_ids, out.token_ids, out.logprobs)


def test_continuations_go_on_from_their_context(loaded):
    llm, reference = loaded
    for score in llm.score(ids(200, 2), continuations=[ids(5, 3), ids(1, 4), ids(150, 5)]):
        check(reference, ids(200, 2), score.token_ids, score.logprobs)


def test_a_trace_matches_transformers_and_the_display_gives_the_window(loaded):
    llm, reference = loaded
    expected = reference(torch.tensor([ids(400)]), output_hidden_states=True).hidden_states[1:-1]
    with mock.patch.object(session_of(llm).runner, "max_rows", 50):
        residual = llm.trace(ids(400)).residual
    np.testing.assert_allclose(residual[:-1], torch.cat(expected), atol=1e-4)
    assert "for each of the last 70" in repr(llm)
