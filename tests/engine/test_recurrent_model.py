"""A tiny Qwen3.5 under the engine, on the CPU runner, against transformers."""

from unittest import mock

import numpy as np
import pytest
import torch

import cudarun
from cudarun.llm import session_of
from tests.engine.fake_runner import frequent_snapshots, settled
from tests.engine.test_scheduler import ids
from tests.tiny import save_tiny


def save_in_bf16(folder, family, **settings):
    reference = save_tiny(folder, family, **settings)
    for weight in reference.parameters():
        weight.copy_(weight.bfloat16())  # as the runner rounds its matrices
    reference.save_pretrained(folder)
    return reference


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    reference = save_in_bf16(folder, "qwen3_5")
    with frequent_snapshots(), cudarun.load(folder, device="cpu", weights="bf16") as llm:
        yield llm, reference


def check(reference, prompt, tokens, logprobs):
    logits = reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    np.testing.assert_allclose(logprobs, logits.log_softmax(-1)[range(len(tokens)), tokens], atol=1e-4)


def test_forks_snapshots_and_preemption_keep_each_sequence_its_own_state(loaded):
    llm, reference = loaded
    limit = 5 + 3 * session_of(llm).runner.state_pages
    with mock.patch.object(session_of(llm).engine.scheduler.pool, "limit", limit):
        outs = llm.generate(ids(60), B=3, max_tokens=8, temperature=1, seed=0)
    assert settled(llm).preemptions
    outs += llm.generate(ids(120, 1), max_tokens=12)
    outs += llm.generate([ids(120, 1) + outs[-1].token_ids, ids(100, 1)], max_tokens=3)
    assert settled(llm).cached_tokens == 128 + 64
    for out in outs:
        check(reference, out.prompt_token_ids, out.token_ids, out.logprobs)


def test_continuations_go_on_from_their_context(loaded):
    llm, reference = loaded
    for score in llm.score(ids(70, 2), continuations=[ids(5, 3), ids(1, 4), ids(60, 5)]):
        check(reference, ids(70, 2), score.token_ids, score.logprobs)


def test_a_trace_matches_transformers_and_the_display_gives_the_state(loaded):
    llm, reference = loaded
    expected = reference(torch.tensor([ids(70)]), output_hidden_states=True).hidden_states
    with mock.patch.object(session_of(llm).runner, "max_rows", 32):
        residual = llm.trace(ids(70)).residual
    np.testing.assert_allclose(residual[:2], torch.cat(expected[1:3]), atol=1e-4)
    assert "Recurrent state" in repr(llm)
