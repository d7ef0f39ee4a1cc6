"""A prefill takes only each sequence's last row through the last layer."""

from unittest import mock

import pytest

from cudarun.cuda.launchers.heads import CHUNK_TOKENS
from cudarun.llm import session_of
from tests.cuda.test_same_bits import job, run
from tests.devices import load_on


@pytest.fixture(scope="module", params=["qwen3_moe", "gemma4_moe"])
def llm(request, device, tmp_path_factory):
    from tests.tiny import save_tiny

    folder = tmp_path_factory.mktemp("tiny")
    save_tiny(folder, request.param)
    with load_on(device, folder, weights="int8") as llm:
        session_of(llm).runner.graphs.enabled = False  # a graph takes all its rows through
        yield llm


def narrowed_steps(llm, call):
    """The rows before and after, of each step that was narrowed. The result must be the same without."""
    model = session_of(llm).runner.model
    with mock.patch.object(model.last_layer, "narrow", wraps=model.last_layer.narrow) as narrow:
        actual = call()
    with mock.patch.object(model, "last_layer", None):
        assert actual == call()
    return {(tables.rows.capacity, last.rows.capacity) for (tables, last), _ in narrow.call_args_list}


def test_prompts_of_any_length_keep_their_bits(llm):
    jobs = [job(0, 1, 3), job(1, 70, 3), job(2, 2, 3), job(3, 9, 3)]
    assert narrowed_steps(llm, lambda: run(llm, jobs)) == {(82, 4)}


def test_chunks_without_an_output_and_decoding_rows_keep_their_bits(llm):
    jobs = [job(0, 39, 6), job(1, 100, 2)]
    with mock.patch.object(session_of(llm).runner, "max_rows", 40):
        assert (40, 2) in narrowed_steps(llm, lambda: run(llm, jobs))


def test_samples_of_one_prompt_of_two_chunks_keep_their_bits(llm):
    prompt, sampling = job(1, CHUNK_TOKENS + 3, 2)
    assert narrowed_steps(llm, lambda: llm.generate(prompt, 3, sampling=sampling)) == {(len(prompt), 1)}


def test_a_step_that_reports_on_other_rows_takes_them_all(llm):
    prompt, sampling = job(0, 30, 1)
    assert not narrowed_steps(llm, lambda: llm.score(prompt)[0].logprobs)
    assert not narrowed_steps(
        llm, lambda: llm.generate(prompt, sampling=sampling, return_experts=True)[0].token_ids
    )
