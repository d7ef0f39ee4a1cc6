"""The scheduler on a model with recurrent layers. The fake runner checks every state that a row reads."""

import pytest

from cudarun import DeviceError
from cudarun.engine.engine import Engine
from cudarun.engine.pages import CACHE_FLOOR_BYTES, pages_for
from cudarun.llm import session_of
from cudarun.prompts import PromptReader
from tests.engine.fake_runner import EOS, VOCAB, FakeRunner, expected_tokens, fake_llm, settled
from tests.engine.test_scheduler import ids

STATE = 50  # pages, and their size, as in Qwen3.5-35B-A3B
PAGE_BYTES = 1_310_720
THINK = EOS + 1
MOST_RECOMPUTED = 1024


def recurrent(prefix_cache=True, **settings):
    defaults = {"state_pages": STATE, "page_bytes": PAGE_BYTES, "max_pages": 50_000, "max_rows": 16_384}
    runner = FakeRunner(**defaults | settings)
    markers = ["<think>", "</think>"]
    return runner, fake_llm(runner, max_context=65_536, prefix_cache=prefix_cache, added_tokens=markers)


def reply(llm, prompt, tokens=2):
    """The reply, and how many of the prompt's tokens came from the cache."""
    before = settled(llm).cached_tokens
    (out,) = llm.generate(prompt, max_tokens=tokens)
    assert out.token_ids[:2] == expected_tokens(prompt, 2)
    return out.token_ids, settled(llm).cached_tokens - before


@pytest.mark.parametrize("rewritten", [0, 300])
def test_the_next_turn_goes_on_from_near_the_end_of_a_long_reply(rewritten):
    _, llm = recurrent()
    history = ids(700)
    history += reply(llm, history, 2000)[0][: 2000 - rewritten]
    assert len(history) - reply(llm, history + ids(400))[1] <= MOST_RECOMPUTED


@pytest.mark.parametrize(("length", "thought"), [(16_000, 300), (2000, 3000)])
def test_the_next_turn_goes_on_from_before_a_dropped_thought_however_long(length, thought):
    runner, llm = recurrent(page_bytes=CACHE_FLOOR_BYTES, state_pages=1)  # no room for idle pages
    history = ids(length)
    reply(llm, [*history, THINK, 10], thought)
    assert len(runner.pages) <= pages_for(length + 2 + thought) + 4  # its state, and three snapshots
    assert len(history) - reply(llm, history + ids(100))[1] <= MOST_RECOMPUTED


def test_every_turn_of_a_conversation_of_short_turns_recomputes_little():
    runner, llm = recurrent()
    history = ids(100)
    for turn in range(100):
        cached = reply(llm, [*history, *ids(120, turn), THINK, 10])[1]
        assert len(history) - cached <= MOST_RECOMPUTED
        history += ids(120, turn) + ids(40, -turn)
    assert len(history) > 16_000
    assert len(runner.pages) * PAGE_BYTES < 1.6e9


def test_thoughts_that_are_dropped_after_a_chain_of_tool_calls_cost_nothing_before_them():
    _, llm = recurrent(page_bytes=CACHE_FLOOR_BYTES)  # the cache cannot keep a snapshot of every call
    history = ids(8000)
    chain = [*history, THINK]
    for call in range(25):
        chain += reply(llm, chain)[0] + ids(600, call) + [THINK]
    assert len(history) - reply(llm, history + ids(100))[1] <= MOST_RECOMPUTED


def test_a_message_that_mentions_the_opening_of_a_thought_is_not_taken_for_one():
    _, llm = recurrent()
    history = [EOS, *b"system\nUse ", THINK, *ids(8000), EOS, *b"assistant\n"]
    reply(llm, [*history, THINK, *ids(3000, 1)])
    assert len(history) - reply(llm, history + ids(100))[1] <= MOST_RECOMPUTED


def test_a_shared_beginning_gets_a_snapshot_once_two_prompts_have_parted_there():
    _, llm = recurrent()
    assert [reply(llm, ids(2000) + ids(1000, seed))[1] for seed in (1, 2, 3)] == [0, 0, 1984]


def test_prompts_that_pause_for_snapshots_still_fill_their_steps():
    runner, llm = recurrent(max_rows=4096)
    llm.generate([ids(1000, seed) for seed in range(8)], max_tokens=1)
    assert [len(step.row_slots) for step in runner.steps] == [4096, 8000 - 4096 - 3 * 296, 3 * 296]


def test_without_the_prefix_cache_a_sequence_takes_one_state_and_copies_none():
    runner, llm = recurrent(prefix_cache=False, max_batch=256)
    assert not runner.pages
    reply(llm, ids(2000), 1000)
    assert len(runner.pages) == 3000 // 64 + 1 + STATE
    assert len(runner.steps) == 1000
    assert not any(step.page_copies for step in runner.steps)


@pytest.mark.parametrize(("max_batch", "again"), [(8, 0), (4, 2000 - 1728)])
def test_the_sequences_of_a_prompt_share_its_prefill(max_batch, again):
    _, llm = recurrent(prefix_cache=False, max_batch=max_batch)
    outs = llm.generate(ids(2000), B=8, max_tokens=3)
    assert [out.token_ids for out in outs] == [expected_tokens(ids(2000), 3)] * 8
    assert settled(llm).prefilled_tokens == 2000 + again


def test_snapshots_give_way_to_sequences_that_start_and_to_those_that_grow():
    each = 2048 // 64 + STATE
    runner = FakeRunner(state_pages=STATE, max_pages=2 * each + 1, max_rows=4096)
    engine, reader = Engine(runner, 8), PromptReader(None, VOCAB, 4096, frozenset())
    requests = reader.requests([ids(1000, 1), ids(1000, 2)], 1, None, {"max_tokens": 1048})
    engine.add(requests[0])
    engine.step()
    assert engine.counters().held_pages == 16 + 2 * STATE
    engine.add(requests[1])
    engine.step()
    assert engine.counters().running_sequences == 2
    while engine.step():
        pass
    assert engine.counters().preemptions == 0
    assert [request.completions[0].token_ids for request in requests] == [
        expected_tokens(request.prompt_ids, 1048) for request in requests
    ]


def test_a_sequence_that_fills_the_cache_runs_without_the_snapshot_that_it_has_no_room_for():
    _, llm = recurrent(max_pages=2 * STATE + 20)
    assert session_of(llm).context == (STATE + 20) * 64
    reply(llm, ids(1000))
    assert reply(llm, ids(1100))[1] == 704
    assert reply(llm, ids(4000))[1] == 0


def test_a_state_that_does_not_fit_fails_its_request_only():
    runner, llm = recurrent()
    runner.obtainable_pages = STATE
    with pytest.raises(DeviceError, match="prompt 0: no memory is left"):
        llm.generate([1])
    runner.obtainable_pages = STATE + 1
    reply(llm, [1])
