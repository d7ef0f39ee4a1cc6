"""The scheduler on a model with sliding windows. The fake runner checks every stripe that a row reads."""

from dataclasses import replace

import pytest

from cudarun import DeviceError
from cudarun.engine import windows
from cudarun.engine.departures import likely_departures
from cudarun.engine.engine import Engine
from cudarun.engine.pages import CACHE_FLOOR_BYTES, pages_for
from cudarun.llm import session_of
from cudarun.prompts import PromptReader
from cudarun.protocol import Window
from cudarun.step_costs import StepCosts
from tests.engine.fake_runner import VOCAB, FakeRunner, expected_scores, expected_tokens, fake_llm, settled
from tests.engine.test_scheduler import ids
from tests.engine.test_snapshots import THINK, reply
from tests.text import test_harmony

GEMMA = Window(1024, stripe_pages=10, in_every_layer=False)  # as in Gemma 4 26B-A4B, with this page
PAGE_BYTES = 1_310_720
GPT_OSS = Window(128, stripe_pages=1, in_every_layer=False)
MISTRAL = Window(512, stripe_pages=1, in_every_layer=True)
each_window = pytest.mark.parametrize("window", [GPT_OSS, MISTRAL], ids=["some layers", "all layers"])


def windowed(window, prefix_cache=True, **settings):
    defaults = {"window": window, "page_bytes": PAGE_BYTES, "max_pages": 50_000, "max_rows": 16_384}
    runner = FakeRunner(**defaults | settings)
    markers = ["<think>", "</think>"]
    return runner, fake_llm(runner, max_context=32_768, prefix_cache=prefix_cache, added_tokens=markers)


def crowded(window):
    """A cache that keeps no more than its sequences once needed, with chunks too small to inflate that."""
    runner, llm = windowed(window, max_rows=128)
    session_of(llm).engine.scheduler.pool._floor = 0
    return runner, llm


def test_a_long_sequence_of_gemma_never_takes_a_quarter_of_what_full_attention_would():
    runner, llm = windowed(GEMMA)
    reply(llm, ids(32_768 - 200), 200)
    assert len(runner.pages) * 9 / 8 <= pages_for(32_768) * (1 + GEMMA.stripe_pages) / 4  # slabs add 1/8


@each_window
def test_without_the_prefix_cache_a_decoding_sequence_holds_one_window(window):
    engine = Engine(FakeRunner(window=window), 1, prefix_cache=False)
    reader = PromptReader(None, VOCAB, 4096, frozenset())
    engine.add(reader.requests([ids(1000)], 1, None, {"max_tokens": 300})[0])
    while engine.counters().generated_tokens < 290:
        engine.step()
    assert engine.counters().held_pages == window.most_stripes + (0 if window.in_every_layer else 21)


@each_window
@pytest.mark.parametrize("rewritten", [0, 200])
def test_the_next_turn_goes_on_from_the_end_of_a_long_reply(window, rewritten):
    _, llm = crowded(window)
    history = ids(700)
    history += reply(llm, history, 1200)[0][: 1200 - rewritten]
    assert len(history) - reply(llm, history + ids(400))[1] <= 64


@each_window
def test_the_next_turn_goes_on_from_before_a_dropped_thought(window):
    _, llm = crowded(window)
    history = ids(2000)
    reply(llm, [*history, THINK, 10], 1200)
    assert len(history) - reply(llm, history + ids(100))[1] <= 64


@each_window
def test_thoughts_that_are_dropped_after_a_chain_of_tool_calls_cost_nothing_before_them(window):
    _, llm = crowded(window)
    history = ids(2000)
    chain = [*history, THINK]
    for call in range(6):
        chain += reply(llm, chain)[0] + ids(600, call) + [THINK]
    assert len(history) - reply(llm, history + ids(100))[1] <= 64


def test_in_harmony_the_dropped_thought_is_not_at_an_earlier_answer_s_channel():
    before = test_harmony.TOKENIZER.encode(f"{test_harmony.ANSWER}{'x' * 300}{test_harmony.NEXT}")
    prompt = before + test_harmony.TOKENIZER.encode(test_harmony.THOUGHT + "x" * 1000)
    (request,) = test_harmony.READER.requests([prompt], 1, None, {})
    pages = [0, len(before) // 64, (len(prompt) - 256) // 64]
    assert likely_departures(request, cached_pages=0) == [page * 64 for page in pages]


@each_window
def test_a_shared_beginning_is_found_while_there_is_room_for_what_was_left_behind(window):
    _, llm = windowed(window)
    assert [reply(llm, ids(2000) + ids(1500, seed))[1] for seed in (1, 2)] == [0, 1984]


@each_window
def test_without_that_room_it_is_kept_once_two_prompts_have_parted_there(window):
    _, llm = crowded(window)
    assert [reply(llm, ids(2000) + ids(1500, seed))[1] for seed in range(1, 5)] == [0, 0, 1984, 1984]


def test_what_a_long_prompt_leaves_behind_does_not_evict_another_conversation():
    _, llm = windowed(MISTRAL, max_rows=128, page_bytes=CACHE_FLOOR_BYTES)
    reply(llm, ids(1000))
    reply(llm, ids(10_000, 1))
    assert reply(llm, ids(1100))[1] == 960


def test_prompts_that_pause_for_their_windows_still_fill_their_steps():
    runner, llm = windowed(GEMMA, max_rows=6000)
    llm.generate([ids(4000, seed) for seed in range(2)], max_tokens=1)
    assert [len(step.row_slots) for step in runner.steps] == [6000, 2000]


@pytest.mark.parametrize(("window", "pages"), [(GPT_OSS, 55), (replace(GPT_OSS, in_every_layer=True), 7)])
def test_a_long_prompt_is_not_preempted_for_the_later_ones_that_overtake_it(window, pages, monkeypatch):
    monkeypatch.setattr(windows, "CHUNK_STRIPE_PAGES", 1)
    runner, llm = windowed(window, max_pages=pages)
    prompts = [ids(3000), *(ids(50, seed) for seed in range(1, 5))]
    outs = llm.generate(prompts, max_tokens=100)
    assert [out.token_ids for out in outs] == [expected_tokens(prompt, 100) for prompt in prompts]
    assert settled(llm).preemptions > 0
    assert sum(len(start.prompt) == 3000 for step in runner.steps for start in step.starts) == 1


@each_window
def test_the_sequences_of_a_prompt_share_its_window(window):
    runner, llm = windowed(window, prefix_cache=False)
    outs = llm.generate(ids(2000), B=8, max_tokens=3)
    assert [out.token_ids for out in outs] == [expected_tokens(ids(2000), 3)] * 8
    assert settled(llm).prefilled_tokens == 2000
    assert len(runner.steps[1].page_copies) == 7 * (1 if window.in_every_layer else 2)


@pytest.mark.parametrize(
    ("window", "pages", "context"),
    [(GPT_OSS, 5, 128), (GPT_OSS, 23, 1280), (GEMMA, 200, 1920), (MISTRAL, 8, 512), (MISTRAL, 9, 32_768)],
)
def test_the_longest_sequence_that_the_cache_promises_runs(window, pages, context):
    _, llm = windowed(window, max_pages=pages)
    assert session_of(llm).context == context
    prompt = ids(min(context, 2000))
    assert llm.score(prompt)[0].logprobs == expected_scores(prompt)
    reply(llm, prompt[:-70], 70)


def test_a_window_that_does_not_fit_fails_its_request_only():
    runner, llm = windowed(MISTRAL)
    runner.obtainable_pages = MISTRAL.most_stripes - 1
    with pytest.raises(DeviceError, match="prompt 0: no memory is left"):
        llm.generate(ids(1000))
    runner.obtainable_pages += 1
    reply(llm, ids(1000))


@pytest.mark.parametrize(("window", "short", "long"), [(GEMMA, 1100, 8192 + 10_240), (MISTRAL, 100, 512)])
def test_drafts_are_priced_by_the_positions_that_their_rows_see(window, short, long):
    costs = window.apply_to(StepCosts(fixed=0, per_row=0, per_position=1))
    assert [costs.seconds(3, 3 * position) for position in (100, 8192)] == [3 * short, 3 * long]
