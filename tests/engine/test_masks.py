"""When the engine asks for masks, and what they allow."""

import re
import threading

import numpy as np
import pytest

from cudarun import RequestError, Sampling
from cudarun.engine.masks import Constraint, build_masks
from cudarun.llm import session_of
from cudarun.prompts import PromptReader
from cudarun.text import Tokenizer, grammar
from tests.engine.fake_runner import EOS, FakeRunner, expected_tokens, fake_llm, settled
from tests.text.vocabularies import byte_level

TOKENIZER = Tokenizer(byte_level())
READER = PromptReader(TOKENIZER, TOKENIZER.vocab_size + 3, 64, frozenset(TOKENIZER.encode("</s>")))
NAMES = [TOKENIZER._backend.id_to_token(token) for token in range(TOKENIZER.vocab_size)]
ALL_BUT_THE_END = set(NAMES) - {"</s>"}
NEWLINE = "Ċ"


def allowed_after(prompt, reply, **keywords):
    """The names of the tokens that may follow the reply."""
    (request,) = READER.requests([prompt], 1, None, keywords)
    sequence = request.unfinished[0]
    assert isinstance(sequence.constraint, Constraint)
    sequence.token_ids += TOKENIZER.encode(reply)
    (mask,) = build_masks([sequence.constraint], TOKENIZER.vocab_size)
    bits = np.unpackbits(mask.view(np.uint8), count=len(NAMES), bitorder="little")
    return {NAMES[token] for token in np.flatnonzero(bits)}


@pytest.mark.parametrize(
    ("prompt", "reply", "allowed"),
    [
        ("Hi", "", {"<think>", "1"}),
        ("Hi", "1", {"2", "</s>"}),
        ("Hi", "12", {"</s>"}),
        ("Hi", "<think>", ALL_BUT_THE_END),
        ("Hi", "<think>12", ALL_BUT_THE_END),
        ("Hi", "<think>so</think>", {NEWLINE, "1"}),
        ("Hi", "<think>so</think>\n\n", {"1"}),
        ("Hi", "<think>so</think>\n1", {"2", "</s>"}),
        ("Hi<think>", "", ALL_BUT_THE_END),
        ("Hi<think>", "so</think>1", {"2", "</s>"}),
        ("Hi<think></think>", "", {"1"}),
    ],
)
def test_a_thought_is_free_and_the_answer_is_constrained(prompt, reply, allowed):
    assert allowed_after(prompt, reply, regex="12?") == allowed


def test_a_grammar_may_name_special_tokens_and_describe_the_thought_itself():
    source = 'start: <think> "1" </think> <|user|> answer\nanswer: %json {"const": 7}'
    replies = ["<think>", "<think>1", "<think>1</think>", "<think>1</think><|user|>"]
    assert [allowed_after("Hi", reply, grammar=source) for reply in replies] == [
        {"1"},
        {"</think>"},
        {"<|user|>"},
        {"7"},
    ]


def test_no_text_of_a_grammar_matches_a_special_token():
    markers = {"</s>", "<s>", "<|im_start|>", "<|im_end|>", "<|user|>", "<think>", "</think>"}
    assert markers.isdisjoint(allowed_after("Hi", "a", regex="a.+"))


def test_min_tokens_puts_off_the_end_unless_the_grammar_leaves_nothing_else():
    assert allowed_after("Hi", "1", regex="12?", min_tokens=2) == {"2"}
    assert allowed_after("Hi", "12", regex="12?", min_tokens=3) == {"</s>"}


@pytest.mark.parametrize("least", [1, 2, 5])
def test_min_tokens_bars_every_stop_token_for_exactly_that_long(least):
    for stop, keywords in (EOS, {}), (ord("!"), {"stop_token_ids": [ord("!")]}):
        with fake_llm(FakeRunner(reply=[stop] * 9)) as llm:
            (out,) = llm.generate("a", min_tokens=least, **keywords)
        assert (out.token_ids.index(stop), out.finish_reason) == (least, "stop")


def test_only_the_sampler_waits_for_the_token_before():
    runner = FakeRunner()
    with fake_llm(runner) as llm:
        llm.generate("a", regex="[a-z]{9}", max_tokens=3)
    assert runner.calls == ["submit", "sample", *["submit", "collect", "sample"] * 2, "collect"]


def test_steps_have_no_masks_once_no_sequence_needs_one():
    runner = FakeRunner()
    with fake_llm(runner) as llm:
        settings = [Sampling(choices=["x"]), Sampling(min_tokens=2), Sampling()]
        outs = llm.generate(["a"] * 3, sampling=settings, max_tokens=20)
    assert [out.token_ids for out in outs] == [[ord("x"), EOS], *[expected_tokens(b"a", 20)] * 2]
    assert [list(step.masked_outputs) for step in runner.steps[2:]] == [[0, 1]] + [[]] * 17


def test_a_grammar_that_fails_midway_fails_only_its_own_request():
    with fake_llm() as llm:
        session = session_of(llm)
        settings = [Sampling(grammar='start: "a" /[a&&b]/'), Sampling(regex="[0-9]{6}")]
        failing, other = session.reader.requests(["a", "b"], 2, settings, {})
        session.worker.submit([failing], lambda events: None)
        assert all(re.fullmatch("[0-9]{6}", out.text) for out in session.complete([other]))
        assert isinstance(failing.error, RequestError)
        assert "prompt 0: grammar failed after 1 tokens: no text can satisfy it" in str(failing.error)
        assert (settled(llm).failed_requests, settled(llm).held_pages) == (1, 0)


def test_a_grammar_is_compiled_once_and_on_the_thread_of_the_caller(monkeypatch):
    threads = []
    monkeypatch.setattr(grammar, "exceeded_limit", lambda *_: threads.append(threading.current_thread()))
    with fake_llm() as llm:
        for _ in range(2):
            llm.generate(["a", "b"], 2, regex="yes")
    assert threads == [threading.current_thread()]


def constraint_after(prompt, ids, keywords):
    (request,) = READER.requests([prompt], 1, None, keywords)
    request.unfinished[0].token_ids += ids
    return request.unfinished[0].constraint


PAIR = {"type": "object", "properties": {"first": {"type": "string", "maxLength": 3}}, "required": ["first"]}


@pytest.mark.parametrize(
    ("keywords", "reply", "barred"),
    [
        ({"json_schema": PAIR}, '<think>so</think>\n{"first": "abc", "x": [1]}', "1"),
        ({"json_schema": PAIR}, '{"first":"abc', "d"),
        ({"regex": "12?3?", "min_tokens": 2}, "123", "</s>"),
        ({"grammar": 'start: "(" start ")" | <|user|>'}, "((<|user|>)", "("),
        ({"min_tokens": 3}, "1 2 3", "</s>"),
    ],
)
def test_drafts_get_the_masks_that_the_sequence_would_and_leave_it_as_it_was(keywords, reply, barred):
    ids, size = TOKENIZER.encode(reply), TOKENIZER.vocab_size
    expected = build_masks([constraint_after("Hi", ids[:n], keywords) for n in range(len(ids) + 1)], size)
    real = constraint_after("Hi", [], keywords)
    for known in range(len(ids) + 1):
        *stand_ins, first_bad, later = real.ahead([*ids[known:], *TOKENIZER.encode(barred), ids[0]])
        assert (first_bad, later, real.ahead([size, ids[0]])) == (None, None, [None, None])
        np.testing.assert_array_equal(build_masks([real, *stand_ins], size), expected[known:])
        real._token_ids += ids[known : known + 1]


def test_a_draft_into_a_dead_end_fails_only_its_stand_in():
    real = constraint_after("Hi", [], {"grammar": 'start: "1" /[a&&b]/ | "2"'})
    dead, later = real.ahead(TOKENIZER.encode("11"))
    build_masks([real, dead], TOKENIZER.vocab_size)
    assert ("failed after 1 tokens" in str(dead.error), later, real.error) == (True, None, None)


@pytest.mark.parametrize(
    ("keywords", "prompt", "reply", "forced"),
    [
        ({"json_schema": PAIR}, "</think>", "", '{"first":'),
        ({"json_schema": PAIR}, "</think>", '{"first":"', ""),
        ({"json_schema": PAIR}, "Hi", "", ""),
        ({"json_schema": PAIR}, "<think>", "", ""),
        ({"choices": ["Hello world", "1"]}, "</think>", "H", "ello world"),
        ({"regex": "12?"}, "</think>", "1", ""),
        ({"regex": "1"}, "</think>", "1", ""),
        ({"grammar": 'start: "é" <|user|> "Hello" /[12]/'}, "</think>", "", "é<|user|>Hello"),
        ({"min_tokens": 3}, "Hi", "", ""),
    ],
)
def test_forced_text_comes_in_the_tokenizers_usual_tokens(keywords, prompt, reply, forced):
    real, fresh = (constraint_after(prompt, TOKENIZER.encode(reply), keywords) for _ in range(2))
    assert real.forced_tokens() == TOKENIZER.encode(forced)
    np.testing.assert_array_equal(*build_masks([real, fresh], TOKENIZER.vocab_size))
