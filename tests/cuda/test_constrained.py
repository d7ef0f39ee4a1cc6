"""Constrained sequences through the kernels: the same bits, for them and for their neighbours."""

import json
import re
from dataclasses import replace
from unittest import mock

import pytest

from cudarun import Sampling
from cudarun.llm import session_of
from cudarun.protocol import PAGE_TOKENS
from tests.cuda.test_same_bits import eager_speculation
from tests.devices import load_on
from tests.engine.fake_runner import EOS

DIGITS = "[0-9]{3}-[0-9]{4}"
SETTINGS = [
    Sampling(regex=DIGITS, stop_token_ids=[EOS], temperature=1.0, seed=1, top_logprobs=2),
    Sampling(temperature=1.0, seed=2, max_tokens=12, ignore_eos=True),
    Sampling(
        json_schema={"enum": [[1, 2, 3], {"a": True}]},
        stop_token_ids=[EOS],
        temperature=0.8,
        top_k=4,
        top_p=0.9,
        seed=3,
    ),
    Sampling(min_tokens=5, logit_bias={EOS: 100.0}, stop_token_ids=[EOS], seed=4),
]
PROMPTS = [[65 + index] * (PAGE_TOKENS - 2 - index) for index in range(len(SETTINGS))]


@pytest.fixture(scope="module")
def llm(device, model):
    with load_on(device, model, random_weights=True) as llm:
        yield llm


@pytest.fixture(scope="module")
def alone(llm):
    return [llm.generate(prompt, sampling=one)[0] for prompt, one in zip(PROMPTS, SETTINGS, strict=True)]


def test_answers_follow_their_rules(alone):
    assert re.fullmatch(DIGITS, alone[0].text)
    assert json.loads(alone[2].text) in SETTINGS[2].json_schema["enum"]
    assert alone[3].token_ids.index(EOS) == 5


def test_logprobs_are_those_of_the_raw_logits(llm, alone):
    (score,) = llm.score(PROMPTS[0] + alone[0].token_ids, top_logprobs=2)
    count = len(alone[0].token_ids)
    assert (score.logprobs[-count:], score.top_logprobs[-count:]) == (
        alone[0].logprobs,
        alone[0].top_logprobs,
    )


@pytest.mark.parametrize("graphs", [True, False])
def test_together_against_each_alone(llm, alone, graphs):
    with mock.patch.object(session_of(llm).runner.graphs, "enabled", graphs):
        assert llm.generate(PROMPTS, sampling=SETTINGS) == alone


def test_speculation_with_right_drafts_and_with_some_that_the_rules_bar(llm, alone):
    with eager_speculation(llm):
        for spoilt in (None, 4):
            settings = [
                replace(
                    one, prediction=[65 if i == spoilt else token for i, token in enumerate(plain.token_ids)]
                )
                for one, plain in zip(SETTINGS, alone, strict=True)
            ]
            assert llm.generate(PROMPTS, sampling=settings) == alone


def test_preemption(llm, alone):
    engine = session_of(llm).engine
    before = engine.counters().preemptions
    with mock.patch.object(engine.scheduler.pool, "limit", 5):
        assert llm.generate(PROMPTS, sampling=SETTINGS) == alone
    assert engine.counters().preemptions > before


def test_samples_of_one_prompt_against_each_alone(llm):
    samples = llm.generate("Call", 3, sampling=SETTINGS[0])
    assert len({sample.text for sample in samples}) == 3
    assert [llm.generate("Call", sampling=SETTINGS[0], seed=sample.seed)[0] for sample in samples] == samples
