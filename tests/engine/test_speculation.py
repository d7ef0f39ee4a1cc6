"""Where drafts come from, and when they are made. test_scheduler.py holds that they change no result."""

import json
import random
from dataclasses import replace
from unittest import mock

import pytest

from cudarun.checkpoint import open_checkpoint
from cudarun.cuda.runner import SPEEDS
from cudarun.engine.drafters import FromHistory
from cudarun.engine.pages import CACHE_FLOOR_BYTES
from cudarun.llm import session_of
from cudarun.step_costs import StepCosts
from tests.devices import SHAPE_30B
from tests.engine.fake_runner import EOS, FakeRunner, fake_llm, settled


def noise(length, seed=0):
    return list(random.Random(seed).randbytes(length))


def speculate(reply, prompt=(1,), B=1, max_batch=32, costs=None, **keywords):
    """Has every sequence write `reply`, and returns the runner and the counters."""
    runner = FakeRunner(max_batch, max_outputs=256, max_pages=2000, reply=reply)
    runner.costs = costs or runner.costs
    llm = fake_llm(runner, speculate=True, max_context=2048)
    outs = llm.generate(list(prompt), B, max_tokens=len(reply), **keywords)
    assert [out.token_ids for out in outs] == [reply] * B
    return runner, settled(llm)


@pytest.fixture(scope="module")
def costs_30b():
    config = open_checkpoint(SHAPE_30B, random_weights=True).config
    return StepCosts.estimate(config, 31_050_000_000, 96 * 1024, SPEEDS)


def test_a_passage_of_the_prompt_is_copied_in_few_steps():
    passage = noise(300)
    runner, _ = speculate(passage[20:], prompt=[*passage, 1, 2])
    assert len(runner.steps) < 25


def test_a_reply_that_repeats_itself_is_drafted_beyond_its_own_end():
    runner, _ = speculate([7, 8] * 150)
    assert len(runner.steps) < 25


def test_the_longest_match_wins_over_a_later_one():
    phrase, right, wrong = noise(12), noise(60, 1), noise(60, 2)
    _, counters = speculate(right, prompt=[*phrase, *right, *phrase[-4:], *wrong, *phrase])
    assert counters.accepted_tokens == counters.drafted_tokens > 50


@pytest.mark.parametrize("edit", ["none", "replaced", "inserted", "deleted", "moved"])
def test_a_prediction_is_found_again_after_an_edit(edit):
    first, second, third = (noise(100, seed) for seed in range(3))
    reply = {
        "none": first + second + third,
        "replaced": [*first, 1, *second[1:], *third],
        "inserted": first + noise(5, 9) + second + third,
        "deleted": first + third + noise(1, 9),
        "moved": first + third + second,
    }[edit]
    runner, _ = speculate(reply, prediction=first + second + third)
    assert len(runner.steps) < (17 if edit == "none" else 36)


@pytest.mark.parametrize("prediction", [None, noise(200, 1)])
def test_with_nothing_to_draft_steps_overlap_as_ever(prediction):
    runner, counters = speculate(noise(200), B=3, prediction=prediction)
    assert counters.drafted_tokens == 0
    assert runner.in_flight_at_submit == [0] + [1] * 199


def test_guesses_that_keep_failing_are_given_up(costs_30b):
    rng = random.Random(0)
    reply = [token for _ in range(100) for token in (1, 2, 3, 4, 5, 6, *rng.randbytes(2))]
    runner, _ = speculate(reply, costs=costs_30b)
    assert sum(step.decode_rows > 0 for step in runner.steps[len(runner.steps) // 2 :]) <= 2


def test_a_model_whose_rows_cost_more_gets_shorter_drafts(costs_30b):
    reply = noise(600)
    prediction = [token ^ (index % 12 == 11) for index, token in enumerate(reply)]
    lengths = []
    for costs in costs_30b, replace(costs_30b, all_experts=0.0):
        runner, counters = speculate(reply, costs=costs, prediction=prediction)
        lengths.append(counters.drafted_tokens / sum(step.decode_rows > 0 for step in runner.steps))
    assert 3 < lengths[0] < 0.7 * lengths[1]


@pytest.mark.parametrize(
    ("rows", "measured_ms"), [(1, 1.31), (8, 3.90), (32, 7.34), (128, 9.86), (256, 11.36)]
)
def test_the_costs_are_near_the_documented_decode_steps(costs_30b, rows, measured_ms):
    assert costs_30b.seconds(rows, rows * 192) * 1e3 == pytest.approx(measured_ms, rel=0.12)


def test_a_full_batch_has_no_drafts():
    _, counters = speculate([7, 8] * 20, B=32)
    assert counters.drafted_tokens == 0


@pytest.mark.parametrize("reply", [noise(60), [7, 8] * 30], ids=["nothing to draft", "no row to spare"])
def test_a_large_batch_is_searched_only_a_few_sequences_at_a_time(costs_30b, reply):
    with mock.patch.object(FromHistory, "guess", autospec=True, side_effect=FromHistory.guess) as guess:
        runner, _ = speculate(reply, B=250, max_batch=256, costs=costs_30b)
    assert 0 < guess.call_count < 12 * len(runner.steps)


def test_every_sequence_gets_its_turn_beside_one_that_drafts(costs_30b):
    runner, _ = speculate(noise(400), B=8, max_batch=256, costs=costs_30b, prediction=noise(400))
    assert len(runner.steps) < 45


def test_copies_of_states_evict_no_cached_prefix():
    runner = FakeRunner(12, max_outputs=256, max_pages=2000, page_bytes=CACHE_FLOOR_BYTES, state_pages=20)
    runner.reply, llm, turn = [7, 8] * 20, fake_llm(runner, speculate=True), noise(900)
    llm.generate(turn, max_tokens=1)
    llm.generate([1], 12, max_tokens=40)
    llm.generate([*turn, 1], max_tokens=1)
    assert settled(llm).accepted_tokens > 0
    assert settled(llm).cached_tokens == 640


def test_a_waiting_prompt_comes_before_drafts():
    runner = FakeRunner(max_rows=20, reply=[7, 8] * 40)
    fake_llm(runner, speculate=True).generate([[7, 8] * 5, noise(200)], max_tokens=60)
    with_drafts = [step for step in runner.steps if step.decode_rows]
    assert with_drafts
    assert all(step.decode_rows == len(step.row_slots) for step in with_drafts)


def test_a_prompt_of_one_token_does_not_join_replays_that_take_every_decode_row():
    reply = noise(20)
    runner = FakeRunner(32, max_outputs=256, max_pages=2000, state_pages=1, reply=reply)
    session = session_of(fake_llm(runner, speculate=True))
    wrong_at_the_drafts_end = {"max_tokens": 20, "prediction": [*reply[:5], *[0] * 15]}
    (first,) = session.reader.requests([[1]], 16, None, wrong_at_the_drafts_end)
    (late,) = session.reader.requests([[2]], 1, None, {"max_tokens": 20})

    def drive(engine):
        engine.add(first)
        while not engine.counters().drafted_tokens:
            assert engine.step()
        engine.add(late)
        while engine.step():
            pass

    session.worker.call(drive)
    assert [out.token_ids for out in first.completions + late.completions] == [reply] * 17
    assert any((step.decode_rows, len(step.output_rows)) == (32, 16) for step in runner.steps)


@pytest.mark.parametrize("state_pages", [0, 2])
def test_a_stop_inside_a_draft_ends_the_stream_there_and_spoils_no_cached_page(state_pages):
    text = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen STOP and more"
    runner = FakeRunner(reply=list(text.encode()), state_pages=state_pages)
    llm, plain = fake_llm(runner, speculate=True), fake_llm(FakeRunner(reply=runner.reply))
    keywords = {"max_tokens": 200, "stop": "STOP"}
    assert list(llm.stream("a", prediction=text, **keywords)) == list(plain.stream("a", **keywords))
    assert settled(llm).accepted_tokens > 70
    cached, cold = (model.generate("a" + text + "?", max_tokens=3, seed=0) for model in (llm, plain))
    assert cached == cold


def test_what_a_grammar_forces_is_drafted():
    answer = json.dumps({"a key that the schema spells out": True, "and then another long one": False})
    properties = {key: {"type": "boolean"} for key in json.loads(answer)}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    runner, counters = speculate([*answer.encode(), EOS], json_schema=schema)
    assert counters.accepted_tokens > 40
    assert len(runner.steps) < 35
