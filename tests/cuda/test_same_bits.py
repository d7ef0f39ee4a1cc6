"""A sequence's tokens and logprobs depend on nothing but the model, its prompt and its settings."""

import contextlib
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from cudarun import Sampling
from cudarun.llm import session_of
from cudarun.protocol import PAGE_TOKENS
from cudarun.step_costs import StepCosts
from tests.devices import FORMAT_PAIRS, load_on
from tests.engine.fake_runner import frequent_snapshots
from tests.harness import HarnessDevice

COVERING_PAIRS = [("int8", "f16"), ("q8_0", "int8"), ("bf16", "f16")]  # every format is in one
SETTINGS = (
    {"top_logprobs": 3},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01},
    {"temperature": 0.7, "repetition_penalty": 1.3, "frequency_penalty": 0.4, "logit_bias": {7: 2.0}},
)


SMALL_HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 64,  # so that a state takes more than one page
    "linear_value_head_dim": 128,  # a whole block of int8 inputs, so that single rows take delta_decode
}


def job(seed, length, max_tokens):
    """A prompt and its sampling settings."""
    prompt = np.random.default_rng(seed).integers(0, 259, length).tolist()
    settings = SETTINGS[seed % len(SETTINGS)]
    return prompt, Sampling(max_tokens=max_tokens, seed=seed, ignore_eos=True, **settings)


def run(llm, jobs):
    return llm.generate([prompt for prompt, _ in jobs], sampling=[sampling for _, sampling in jobs])


@contextlib.contextmanager
def without_overlap(llm):
    runner = session_of(llm).runner
    with (
        mock.patch.object(runner.model.kernels, "overlap", False),
        mock.patch.object(runner.graphs, "captured", {}),
    ):
        yield
        runner.device.synchronize()


@contextlib.contextmanager
def prefix_cache(llm):
    with (
        mock.patch.object(session_of(llm).engine.scheduler.holdings, "prefix_cache", True),
        frequent_snapshots(),
    ):
        yield


@contextlib.contextmanager
def eager_speculation(llm):
    """Drafts as if rows cost next to nothing. Some tokens must be accepted, and some rejected."""
    session = session_of(llm)
    before = session.engine.counters()
    with (
        mock.patch.object(session.engine.scheduler, "speculate", True),
        mock.patch.object(session.runner, "costs", StepCosts(fixed=1.0, per_row=0.001)),
    ):
        yield
    after = session.engine.counters()
    assert 0 < after.accepted_tokens - before.accepted_tokens < after.drafted_tokens - before.drafted_tokens


class SameBits:
    """The checks. A subclass gives the fixture `llm`, and the sizes that its device can afford."""

    batch_sizes = (2, 3, 5, 9, 17, 35)
    chunk_sizes = (1, 7, 64, 100)
    long_prompt = 250  # decoding goes on into the next page and the next chunk of attention
    repeats = 1

    @pytest.fixture(scope="class")
    @classmethod
    def short_jobs(cls):
        return [job(seed, 1 + seed * 5 % 7, 3 + seed % 2) for seed in range(max(cls.batch_sizes))]

    @pytest.fixture(scope="class")
    @classmethod
    def mixed_jobs(cls):
        return [job(0, cls.long_prompt, 10), job(1, 1, 9), job(2, 61, 8), job(3, 30, 4), job(4, 64, 6)]

    @pytest.fixture(scope="class")
    @classmethod
    def alone(cls, llm, mixed_jobs):
        return [run(llm, [one])[0] for one in mixed_jobs]

    def test_any_batch_size_and_any_place_in_it(self, llm, short_jobs):
        expected = run(llm, short_jobs)
        assert len({tuple(completion.logprobs) for completion in expected}) > 0.9 * len(expected)
        rng = np.random.default_rng(0)
        for size in (1,) * 8 + self.batch_sizes:
            chosen = rng.permutation(len(short_jobs))[:size]
            assert run(llm, [short_jobs[i] for i in chosen]) == [expected[i] for i in chosen], f"B={size}"

    def test_neighbours_of_other_lengths(self, llm, mixed_jobs, alone):
        assert run(llm, mixed_jobs[::-1]) == alone[::-1]

    def test_samples_of_one_prompt_against_each_alone(self, llm):
        prompt, sampling = job(1, PAGE_TOKENS + 2, 4)
        samples = llm.generate(prompt, 3, sampling=sampling)
        assert len({tuple(sample.token_ids) for sample in samples}) == 3
        assert [llm.generate(prompt, sampling=sampling, seed=sample.seed)[0] for sample in samples] == samples

    def test_any_prefill_chunk_size_against_token_by_token(self, llm):
        decoded = run(llm, [job(1, 1, 2 * PAGE_TOKENS + 5)])[0]
        for size in self.chunk_sizes:
            with mock.patch.object(session_of(llm).runner, "max_rows", size):
                score = llm.score(decoded.prompt_token_ids + decoded.token_ids)[0]
            assert score.logprobs == decoded.logprobs, f"chunks of {size}"

    def test_prefill_chunks_that_share_steps_with_decoding(self, llm, mixed_jobs, alone):
        with mock.patch.object(session_of(llm).runner, "max_rows", self.long_prompt // 6):
            assert run(llm, mixed_jobs[::-1]) == alone[::-1]

    def test_score_against_decode(self, llm, alone):
        scores = llm.score([one.prompt_token_ids + one.token_ids for one in alone[1:]])
        scores = llm.score(alone[0].prompt_token_ids + alone[0].token_ids, top_logprobs=3) + scores
        for score, completion in zip(scores, alone, strict=True):
            assert score.logprobs[-len(completion.logprobs) :] == completion.logprobs
        assert scores[0].top_logprobs[-len(alone[0].logprobs) :] == alone[0].top_logprobs

    def test_continuations_against_each_alone(self, llm, alone):
        context, ending = alone[3].prompt_token_ids, alone[3].token_ids
        other, same = llm.score(context, continuations=[[5, 6], ending])
        assert same.logprobs == alone[3].logprobs
        assert other.logprobs == llm.score([*context, 5, 6])[0].logprobs[-2:]

    def test_graph_against_eager(self, llm, mixed_jobs, alone):
        assert session_of(llm).runner.graphs.captured
        with mock.patch.object(session_of(llm).runner.graphs, "enabled", False):
            assert run(llm, mixed_jobs) == alone

    def test_run_against_run_with_overlap_on_and_off(self, llm, short_jobs):
        for size in (1, 3, *self.batch_sizes[3::4]):
            jobs = [
                (prompt, Sampling(max_tokens=8, temperature=1.0, seed=1)) for prompt, _ in short_jobs[:size]
            ]
            with without_overlap(llm):
                expected = run(llm, jobs)
                for _ in range(self.repeats // 4):
                    assert run(llm, jobs) == expected, f"B={size}, without overlap"
            for _ in range(self.repeats):
                assert run(llm, jobs) == expected, f"B={size}"

    def test_cache_hits(self, llm, mixed_jobs, alone):
        prompt, sampling = mixed_jobs[0]
        two_pages = prompt[: 2 * PAGE_TOKENS], sampling
        cold = run(llm, [two_pages])
        before = session_of(llm).engine.counters().cached_tokens
        with prefix_cache(llm):
            assert run(llm, [two_pages, mixed_jobs[0]]) == cold + alone[:1]
            assert run(llm, [mixed_jobs[0], two_pages]) == alone[:1] + cold
        assert session_of(llm).engine.counters().cached_tokens - before >= 4 * PAGE_TOKENS

    def test_speculation_against_plain_decoding(self, llm):
        """Each setting has a prediction that goes wrong at its own place, and one runs over a page's end."""
        jobs = [job(seed, length, 14) for seed, length in enumerate([PAGE_TOKENS - 8, 3, 2, 4])]
        expected, predicted = run(llm, jobs), []
        for wrong, (prompt, sampling), plain in zip([13, 3, 6, 8], jobs, expected, strict=True):
            prediction = [token ^ (index == wrong) for index, token in enumerate(plain.token_ids)]
            predicted.append((prompt, replace(sampling, prediction=prediction)))
        with eager_speculation(llm):
            assert run(llm, predicted) == expected
            assert run(llm, predicted[3:]) == expected[3:]

    def test_preemption(self, llm):
        jobs = [job(seed, PAGE_TOKENS - 2 - seed, 12) for seed in (1, 2, 3)]
        expected = run(llm, jobs)
        before = session_of(llm).engine.counters().preemptions
        runner = session_of(llm).runner
        limit = 5 * (runner.window.pages_to_grow if runner.window else 1) + len(jobs) * runner.state_pages
        with mock.patch.object(session_of(llm).engine.scheduler.pool, "limit", limit):
            assert run(llm, jobs) == expected
        assert session_of(llm).engine.counters().preemptions > before


class TestTinyModel(SameBits):
    """One dense layer and one sparse one."""

    @pytest.fixture(
        scope="class",
        params=[
            pytest.param(pair, marks=[pytest.mark.slow] * (pair not in COVERING_PAIRS))
            for pair in FORMAT_PAIRS
        ],
        ids="-".join,
    )
    @classmethod
    def llm(cls, request, device, tmp_path_factory):
        from tests.tiny import save_tiny  # here, so that the full-size tests need no PyTorch

        folder = tmp_path_factory.mktemp("tiny")
        save_tiny(folder, "qwen3_moe", mlp_only_layers=[0])
        with load_on(device, folder, weights=request.param[0], kv_cache=request.param[1]) as llm:
            yield llm

    def test_graphs_outlive_a_freed_cache(self, device, llm, mixed_jobs, alone):
        runner = session_of(llm).runner
        used, free = len(runner.model.pages.pages) * runner.page_bytes, device.memory()[0]
        llm.free_cache()
        assert not isinstance(device, HarnessDevice) or device.memory()[0] - free >= used > 0
        assert runner.graphs.captured
        assert run(llm, mixed_jobs[3:4]) == alone[3:4]

    def test_blocks_warps_and_lanes_in_reverse_order(self, device, llm, mixed_jobs, alone):
        if not isinstance(device, HarnessDevice):
            pytest.skip("only the harness has an order to reverse")
        with mock.patch.object(device, "reverse", True):
            assert run(llm, mixed_jobs) == alone


class TestWideHeadsInInt8(SameBits):
    """Heads of 128, whose prefill takes wgmma and whose rows need no merge. Also before Hopper."""

    @pytest.fixture(scope="class", params=["this device", pytest.param("no wgmma", marks=pytest.mark.slow)])
    @classmethod
    def llm(cls, request, device, tmp_path_factory):
        from tests.tiny import save_tiny

        folder = tmp_path_factory.mktemp("wide")
        save_tiny(
            folder,
            "qwen3_moe",
            mlp_only_layers=[0],
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=128,
        )
        with load_on(
            device if request.param == "this device" else HarnessDevice(capability=(8, 0)),
            folder,
            weights="int8",
        ) as llm:
            yield llm


class SameBitsWithState(SameBits):
    """What a model with recurrent layers must pass besides."""

    def test_a_next_turn_from_a_snapshot_that_decoding_took(self, llm):
        prompt, sampling = job(1, PAGE_TOKENS - 3, 7)
        with prefix_cache(llm):
            (reply,) = run(llm, [(prompt, sampling)])
            turn = [([*prompt, *reply.token_ids, 5], sampling)]
            before = session_of(llm).engine.counters().cached_tokens
            warm = run(llm, turn)
            assert session_of(llm).engine.counters().cached_tokens == before + PAGE_TOKENS
        assert run(llm, turn) == warm

    def test_pages_that_other_states_have_left_full_of_nans(self, llm):
        runner, jobs = session_of(llm).runner, [job(2, PAGE_TOKENS + 2, 2), job(3, 2, 2)]
        expected = run(llm, jobs)
        nans = np.full(runner.page_bytes, 0xFF, np.uint8)
        llm.free_cache()
        with mock.patch.object(runner, "submit", wraps=runner.submit) as submit:
            run(llm, [job(1, 1, 1)] * 4)
            spoiled = {page for _, state in submit.call_args.args[0].states for page in state}
            for page in spoiled:
                runner.device.upload(runner.model.pages.pages[page], nans)
            submit.reset_mock()
            assert run(llm, jobs) == expected
        steps = [call.args[0] for call in submit.call_args_list]
        assert spoiled & {page for step in steps for _, _, page in step.page_table}
        assert spoiled & {page for step in steps for _, state in step.states for page in state}


class TestTinyHybrid(SameBitsWithState):
    """Qwen3.5: Gated DeltaNet, gated attention with heads of 256, and a shared expert."""

    batch_sizes = (2, 3, 9)
    chunk_sizes = (7,)
    long_prompt = 200

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, device, tmp_path_factory):
        from tests.tiny import save_tiny

        folder = tmp_path_factory.mktemp("hybrid")
        save_tiny(folder, "qwen3_5_moe", **SMALL_HYBRID)
        with load_on(device, folder, weights="int8") as llm:
            yield llm


class SameBitsWithWindow(SameBits):
    """What a model with windowed layers must pass besides."""

    def test_forks_and_a_next_turn_after_the_first_pages_were_given_back(self, llm):
        session = session_of(llm)
        length = (session.runner.window.most_stripes + 1) * PAGE_TOKENS - 3
        prompt, sampling = job(1, length, 7)
        with prefix_cache(llm):
            _, fork = llm.generate(prompt, 2, sampling=sampling)
            before = session.engine.counters().cached_tokens
            (warm,) = run(llm, [([*prompt, *fork.token_ids, 5], sampling)])
            assert session.engine.counters().cached_tokens == before + length + 3
        (cold,) = llm.score(warm.prompt_token_ids + warm.token_ids)
        assert cold.logprobs[length - 1 :][:7] + cold.logprobs[-7:] == fork.logprobs + warm.logprobs


class TestTinyWindowed(SameBitsWithWindow):
    """gpt-oss has sinks. Gemma has heads of 256 and 512."""

    batch_sizes = (2, 3, 9)
    chunk_sizes = (7,)
    long_prompt = 200

    @pytest.fixture(scope="class", params=["gpt_oss", "gemma4_moe"])
    @classmethod
    def llm(cls, request, device, tmp_path_factory):
        from tests.tiny import save_tiny

        folder = tmp_path_factory.mktemp("windowed")
        save_tiny(folder, request.param)
        with load_on(device, folder, weights="int8") as llm:
            yield llm
