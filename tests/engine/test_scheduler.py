import random
from unittest import mock

import numpy as np
import pytest

from cudarun import DeviceError, Sampling
from cudarun.continuations import read_continuations
from cudarun.engine import windows
from cudarun.engine.engine import Engine
from cudarun.engine.pages import CACHE_FLOOR_BYTES
from cudarun.prompts import PromptReader
from cudarun.protocol import LAST_SAMPLE, Window, longest_context
from tests.engine.fake_runner import (
    NAN_TOKEN,
    VOCAB,
    FakeRunner,
    cells,
    expected_experts,
    expected_output,
    expected_scores,
    expected_tokens,
    fake_llm,
    frequent_snapshots,
    settled,
)

READER = PromptReader(None, VOCAB, 1024, frozenset(), routing_shape=(2, 3))
HISTORIES = {"full": 120, "recurrent": 120, "windowed": 60}  # by the kind of layers; the last are longer


def ids(length, seed=0):
    return list(random.Random(seed).randbytes(length))


def random_request(rng, stems, capacity):
    """Prompts share stems and favour page edges. Any one sequence fits in the cache."""
    length = rng.choice([1, 2, 63, 64, 65, 127, 128, 129, rng.randint(1, 180)])
    if len(stems[0]) > 180 and rng.random() < 0.5:  # several windows long
        length += 192
    length = min(length, capacity - 1)
    prompt = rng.choice(stems)[:length]
    if rng.random() < 0.5:
        prompt[rng.randrange(length)] = rng.randrange(256)
    sampling = Sampling(
        max_tokens=min(rng.choice([0, 1, 2, 5, 40, 70, 130]), capacity - length),
        temperature=rng.choice([0, 1]),
        seed=sum(prompt),  # so that a history is the same in every run
        stop_token_ids=rng.choice([(), (), [ord("e")]]),
        top_logprobs=rng.choice([0, 0, 2]),
    )
    B, stream, scored = rng.choice([1, 1, 2, 3, 9]), rng.random() < 0.3, rng.random() < 0.3
    reports = {"return_experts": sampling.max_tokens > 0 and rng.random() < 0.3}
    reports["logprob_token_ids"] = rng.choice([(), (), ids(2, rng.random())])
    (request,) = READER.requests([prompt], B, sampling, reports, stream=stream, scored=scored)
    return request


def random_call(rng, stems, capacity):
    """The requests that arrive together: one, or those for the continuations of a context."""
    request = random_request(rng, stems, capacity)
    if rng.random() < 0.8:
        return [request]
    (context,) = READER.requests([request.prompt_ids], 1, None, {"max_tokens": 0})
    lengths = [
        min(rng.choice([1, 2, 9, 70]), capacity - len(context.prompt)) for _ in range(rng.randint(1, 6))
    ]
    return read_continuations(READER, context, [ids(length, rng.random()) for length in lengths])


def predict_at_random(rng, request):
    """Gives it a right, a partly right or a wrong prediction of its first sequence, or none."""
    right, _, _ = expected_output(request.prompt_ids, request.sampling, request.unfinished[0].seed)
    wrong = rng.choice([None, 0, 0, 0.03, 0.2, 1])
    if wrong is not None:
        edits = [[], [NAN_TOKEN], [0, 1]]
        edited = (rng.choice(edits) if rng.random() < wrong else [token] for token in right)
        request.prediction = np.array([token for tokens in edited for token in tokens], np.int32)


def random_window(rng):
    return Window(rng.choice([2, 40, 64, 65, 66, 128]), rng.choice([1, 2, 3]), rng.random() < 0.3)


def run_at_random(seed, layers, speculate=False):
    """Checks one history of arrivals and aborts, and returns its counters."""
    rng = random.Random(seed)
    state_pages = 1 + seed % 2 if layers == "recurrent" else 0
    window = random_window(rng) if layers == "windowed" else None
    max_batch = rng.choice([1, 2, 4, 8])
    states = rng.choice([1, max_batch, max_batch, max_batch + 2]) if state_pages else 0  # that have room
    stripes = rng.choice([2, 3, 4, 8]) * window.stripe_pages if window else 0  # their pages
    runner = FakeRunner(
        max_batch,
        max_rows=rng.choice([max_batch + 7, 64, 300]),
        max_outputs=max_batch + rng.choice([9 * speculate, 3, 100]),
        max_pages=rng.choice([3, 4, 5, 8, 12]) + (states + 6 * speculate) * state_pages + stripes,
        page_bytes=rng.choice([1, CACHE_FLOOR_BYTES]),
        slab=rng.choice([1, 4]),
        state_pages=state_pages,
        window=window,
    )
    engine = Engine(runner, max_batch, prefix_cache=rng.random() < 0.8, speculate=speculate)
    stems = [ids(372 if window else 180, stem) for stem in range(2)]
    capacity = longest_context(runner.max_pages - state_pages, window, 1024)
    arrivals = [random_call(rng, stems, capacity) for _ in range(12)]
    requests = [request for call in arrivals for request in call]
    for request in requests * speculate:
        predict_at_random(rng, request)
    # Far more steps than running one row at a time would take, without reuse.
    patience = 3 * sum(request.count * (len(request.prompt) + request.max_tokens) for request in requests)
    live, ended, streamed = [], [], {request: {} for request in requests}
    while arrivals or engine.busy:
        while arrivals and rng.random() < 0.2:
            for request in arrivals.pop():
                live.append(request)
                engine.add(request)
        if live and rng.random() < 0.02:
            engine.abort(live.pop(rng.randrange(len(live))))
        # Drafts need spare pages, so with them it is a sudden lack of memory that preempts.
        if speculate and engine.scheduler.running and rng.random() < 0.02:
            engine.scheduler.pool.limit = engine.scheduler.pool.held
        busy = engine.busy
        if not busy and rng.random() < 0.02:
            engine.free_cache()
        assert engine.step() == busy
        patience -= busy
        assert patience > 0, "a request starves"
        for request, delta in engine.take_events():
            if delta:
                streamed[request].setdefault(delta.index, []).extend(delta.token_ids)
            elif request in live:
                live.remove(request)
                ended.append(request)

    assert not live
    for request in ended:
        assert request.error is None
        scores = expected_scores(request.prompt_ids)[request.first_target :]
        assert request.score.logprobs == (scores if request.scored else [])
        for index, out in enumerate(request.completions):
            alone = expected_output(request.prompt_ids, request.sampling, out.seed)
            assert (out.token_ids, out.logprobs, out.top_logprobs) == alone
            assert not request.stream or streamed[request][index] == out.token_ids
            if request.sampling.return_experts:
                assert out.experts.tolist() == expected_experts(request.prompt_ids + out.token_ids)
    counters = engine.counters()
    assert counters.held_pages == counters.running_sequences == counters.waiting_sequences == 0
    assert sorted(engine.scheduler.pool.take(runner.max_pages)) == list(range(runner.max_pages))
    return counters


@pytest.fixture(params=HISTORIES)
def layers(request):
    """Even short sequences save snapshots, let go of stripes, and pause for them."""
    with frequent_snapshots(), mock.patch.multiple(windows, PROMPT_TAIL=2, CHUNK_STRIPE_PAGES=4):
        yield request.param


def test_random_arrivals_and_aborts_in_a_tiny_cache_leak_nothing_and_equal_solo_runs(layers):
    histories = [run_at_random(seed, layers) for seed in range(HISTORIES[layers])]
    for name in "preemptions", "cached_tokens", "aborted_requests":
        assert sum(getattr(counters, name) > 0 for counters in histories) > len(histories) / 6, name


def test_right_wrong_and_partly_right_drafts_leak_nothing_and_equal_solo_runs_too(layers):
    histories = [run_at_random(seed, layers, speculate=True) for seed in range(HISTORIES[layers])]
    with_rejections = [
        counters for counters in histories if 0 < counters.accepted_tokens < counters.drafted_tokens
    ]
    for name in "preemptions", "cached_tokens", "aborted_requests":
        assert sum(getattr(counters, name) > 0 for counters in with_rejections) > len(histories) / 12, name


@pytest.mark.parametrize("B", [1, 3])
def test_two_steps_stay_in_flight_and_none_runs_past_max_tokens(B):
    runner = FakeRunner()
    fake_llm(runner).generate(ids(10), B, max_tokens=5)
    assert runner.in_flight_at_submit == [0, 1, 1, 1, 1]
    for step in runner.steps[1:]:
        assert step.row_tokens.tolist() == [LAST_SAMPLE] * B
        assert step.output_rows.tolist() == list(range(B))


@pytest.mark.parametrize(("length", "copies"), [(200, 7), (192, 0)])
def test_the_sequences_of_a_prompt_prefill_it_once_and_share_its_pages(length, copies):
    runner = FakeRunner(page_bytes=CACHE_FLOOR_BYTES)
    outs = fake_llm(runner, prefix_cache=False).generate(ids(length), B=8, max_tokens=3)
    assert [out.token_ids for out in outs] == [expected_tokens(ids(length), 3)] * 8
    assert runner.steps[0].output_rows.tolist() == [length - 1] * 8
    assert [len(step.page_copies) for step in runner.steps] == [0, copies, 0]
    assert runner.rows == length + 8 * 2
    assert len(runner.pages) == 3 + 8


def test_sequences_beyond_the_batch_recompute_only_the_last_page_of_their_prompt():
    llm = fake_llm(FakeRunner(max_batch=4), prefix_cache=False)
    assert len(llm.generate(ids(200), B=12, max_tokens=3)) == 12
    assert settled(llm).prefilled_tokens == 200 + 2 * 8


def test_a_long_prompt_is_prefilled_in_steps_that_others_decode_in():
    runner = FakeRunner(max_rows=101)
    fake_llm(runner).generate([ids(101), ids(300, 1)], max_tokens=6)
    assert [len(step.row_slots) for step in runner.steps[:5]] == [101, 101, 101, 101, 2]
    assert all(step.row_tokens[0] == LAST_SAMPLE for step in runner.steps[1:])


@pytest.mark.parametrize(("length", "cached"), [(128, 64), (129, 128), (63, 0)])
def test_a_cached_prompt_gives_what_a_cold_one_does(length, cached):
    llm = fake_llm()
    for _ in range(2):
        assert llm.generate(ids(length), max_tokens=4)[0].token_ids == expected_tokens(ids(length), 4)
    assert llm.score(ids(length))[0].logprobs == expected_scores(ids(length))
    assert llm.logits(ids(length))[:, 0].tolist() == [cell % 4096 for cell in cells(ids(length))]
    assert settled(llm).cached_tokens == cached


def test_prompts_that_share_pages_not_yet_computed_are_both_right():
    prompts = [ids(100), [*ids(100), 7]]
    outs = fake_llm().generate(prompts, max_tokens=4)
    assert [out.token_ids for out in outs] == [expected_tokens(prompt, 4) for prompt in prompts]


@pytest.mark.parametrize(("prefix_cache", "cached"), [(True, 128), (False, 0)])
def test_the_next_turn_finds_the_last_reply_in_the_cache_unless_it_is_off(prefix_cache, cached):
    llm = fake_llm(prefix_cache=prefix_cache)
    turn = ids(70) + llm.generate(ids(70), max_tokens=70)[0].token_ids + ids(5)
    assert llm.generate(turn, max_tokens=4)[0].token_ids == expected_tokens(turn, 4)
    assert settled(llm).cached_tokens == cached


def test_idle_pages_are_evicted_before_the_cache_grows_past_its_floor():
    runner = FakeRunner(page_bytes=CACHE_FLOOR_BYTES // 10)
    llm = fake_llm(runner)
    for seed in range(20):
        llm.generate(ids(130, seed), max_tokens=2)
    assert len(runner.pages) == 10
    llm.generate(ids(130, 19), max_tokens=2)
    assert settled(llm).cached_tokens == 128
    llm.generate(ids(1000), max_tokens=2)
    assert len(runner.pages) == 16


def test_memory_taken_by_others_preempts_and_fails_only_what_cannot_run_alone():
    runner = FakeRunner()
    llm = fake_llm(runner)
    runner.obtainable_pages = 4
    prompts = [ids(60, seed) for seed in range(3)]
    outs = llm.generate(prompts, max_tokens=150)
    assert [out.token_ids for out in outs] == [expected_tokens(prompt, 150) for prompt in prompts]
    assert settled(llm).preemptions > 0
    with pytest.raises(DeviceError, match="prompt 0: no memory is left for the KV cache of 257 tokens"):
        llm.generate(ids(250), max_tokens=20)
    runner.obtainable_pages = 5
    assert llm.generate(ids(250), max_tokens=20)[0].token_ids == expected_tokens(ids(250), 20)


def test_a_preempted_sequence_resumes_only_once_its_last_sample_is_back():
    # The twin could resume in the very step that preempts it, on the first prompt's pages.
    llm = fake_llm(FakeRunner(max_rows=400, max_pages=7))
    outs = llm.generate([ids(190)] * 2, max_tokens=10)
    assert [out.token_ids for out in outs] == [expected_tokens(ids(190), 10)] * 2
    assert settled(llm).preemptions == 1


def test_scoring_a_long_prompt_stays_within_the_outputs_of_a_step():
    runner = FakeRunner(max_outputs=32)
    (score,) = fake_llm(runner).score(ids(1024), top_logprobs=3)
    assert score.logprobs == expected_scores(ids(1024))
    assert [len(top) for top in score.top_logprobs] == [3] * 1023
    assert not any(step.keep_logits for step in runner.steps)


def test_prefill_and_decode_can_run_apart():
    runner = FakeRunner(max_rows=100)
    engine = Engine(runner, 8)
    requests = READER.requests([ids(70, seed) for seed in range(4)], 2, None, {"max_tokens": 5})
    for request in requests:
        engine.add(request)
    while engine.step(decode=False):
        pass
    assert (runner.rows, engine.counters().generated_tokens) == (4 * 70, 8)
    runner.steps.clear()
    while engine.step():
        pass
    assert np.array_equal([step.row_tokens for step in runner.steps], np.full((4, 8), LAST_SAMPLE))
    for request in requests:
        assert [out.token_ids for out in request.completions] == [expected_tokens(request.prompt_ids, 5)] * 2


@pytest.mark.parametrize(("decoding", "stream"), [(False, False), (True, False), (True, True)])
def test_prefill_takes_whole_steps_and_ever_fewer_rows_only_beside_a_stream(decoding, stream):
    runner = FakeRunner(max_rows=16384, max_pages=400)
    engine, reader = Engine(runner, runner.max_batch), PromptReader(None, VOCAB, 32768, frozenset())
    if decoding:
        engine.add(reader.requests([[1]], 1, None, {"max_tokens": 50}, stream=stream)[0])
        engine.step()
    engine.add(reader.requests([ids(20_000)], 1, None, {"max_tokens": 1}, stream=True)[0])
    while engine.step():
        pass
    chunks = [len(step.row_slots) - decoding for step in runner.steps if len(step.row_slots) > 1]
    assert sum(chunks) == 20_000
    if stream:
        assert chunks == sorted(chunks, reverse=True)
        assert 4096 < chunks[0] < 6144
        assert 1800 < chunks[-2] < 2100
    else:
        assert chunks == [16384 - decoding, 20_000 - 16384 + decoding]
