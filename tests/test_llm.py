"""The public interface, over the fake runner."""

import math
import pickle
import re
import sys
import time

import numpy as np
import pytest

from cudarun import RequestError, Sampling, progress
from tests.engine.fake_runner import EOS, VOCAB, FakeRunner, expected_tokens, fake_llm


def replying(*parts, **settings):
    reply = [token for part in parts for token in (part.encode() if isinstance(part, str) else [part])]
    return fake_llm(FakeRunner(reply=reply), **settings)


def test_results_are_flat_and_in_the_order_of_the_prompts():
    prompts = ["a" * 300, [5, 6], np.array([7]), (8, np.int64(9))]
    samplings = [Sampling(max_tokens=count) for count in (9, 1, 0, 4)]
    outs = fake_llm().generate(prompts, 2, sampling=samplings)
    wanted = [([97] * 300, 9), ([5, 6], 1), ([7], 0), ([8, 9], 4)]
    assert [(out.prompt_token_ids, out.token_ids) for out in outs] == [
        (prompt, expected_tokens(prompt, count)) for prompt, count in wanted for _ in range(2)
    ]
    assert all(out.text == bytes(out.token_ids).decode() and out.finish_reason == "length" for out in outs)


def test_no_prompts_give_no_results():
    llm = fake_llm()
    assert llm.generate([]) == llm.chat([]) == llm.score([]) == list(llm.stream([])) == []


def test_a_matrix_is_a_prompt_per_row():
    assert [out.prompt_token_ids for out in fake_llm().generate(np.eye(2, dtype=int))] == [[1, 0], [0, 1]]


def test_keywords_override_sampling():
    (out,) = fake_llm().generate("a", sampling=Sampling(max_tokens=9, top_logprobs=2), max_tokens=3)
    assert [len(top) for top in out.top_logprobs] == [2, 2, 2]


@pytest.mark.parametrize("seed", [None, 0, 2**64 - 1])
def test_each_sequence_has_a_seed_that_reproduces_it(seed):
    llm = fake_llm()
    outs = llm.generate("a", B=10, temperature=1, seed=seed, max_tokens=12)
    assert len({out.text for out in outs}) == 10
    assert [llm.generate("a", temperature=1, seed=out.seed, max_tokens=12)[0] for out in outs] == outs
    assert (llm.generate("a", B=10, temperature=1, seed=seed, max_tokens=12) == outs) == (seed is not None)
    assert seed is None or outs[0].seed == seed


@pytest.mark.parametrize(
    ("closing", "keywords", "text", "tokens", "reason"),
    [
        (EOS, {}, "ab", 3, "stop"),
        (0, {}, "ab", 3, "stop"),
        (EOS, {"max_tokens": 3}, "ab", 3, "stop"),
        (EOS, {"ignore_eos": True}, "abcde", 6, "length"),
        (0, {"ignore_eos": True}, "ab\0cde", 6, "length"),
        ("x", {"ignore_eos": True, "stop_token_ids": [ord("x")]}, "ab", 3, "stop"),
        ("x", {"stop": "bxc"}, "a", 4, "stop"),
        ("x", {"stop": ["bxd", "def"]}, "abxcde", 6, "length"),
        (EOS, {"stop": "bx"}, "ab", 3, "stop"),
    ],
)
def test_what_ends_a_sequence_is_in_its_tokens_and_not_its_text(closing, keywords, text, tokens, reason):
    llm = replying("ab", closing, "cde", config_eos=[0])
    (out,) = llm.generate("?", **{"max_tokens": 6, **keywords})
    assert (out.text, len(out.token_ids), len(out.logprobs), out.finish_reason) == (
        text,
        tokens,
        tokens,
        reason,
    )


@pytest.mark.parametrize("max_tokens", [0, 1, 3, 5, 20])
def test_joined_deltas_are_the_completions(max_tokens):
    llm = replying("a😀b")
    keywords = {"max_tokens": max_tokens, "temperature": 1, "seed": 1, "stop": ["e", "xy"], "top_logprobs": 1}
    deltas = list(llm.stream(["p", "q"], 3, **keywords))
    for index, out in enumerate(llm.generate(["p", "q"], 3, **keywords)):
        own = [delta for delta in deltas if delta.index == index]
        assert "".join(delta.text for delta in own) == out.text
        for field in "token_ids", "logprobs", "top_logprobs":
            assert [item for delta in own for item in getattr(delta, field)] == getattr(out, field)
        assert [delta.finish_reason for delta in own] == [None] * (len(own) - 1) + [out.finish_reason]


def test_chat_generates_from_the_rendered_template():
    llm = fake_llm()
    hi = [{"role": "user", "content": "Hi"}]
    (out,) = llm.chat(hi, tools=[{"a": 1}], template_kwargs={"tail": "!"}, max_tokens=4, seed=0)
    assert [out] == llm.generate("user: Hi\n[{'a': 1}]!", max_tokens=4, seed=0)
    assert len(llm.chat([hi, hi + hi], B=2, max_tokens=1)) == 4
    with pytest.raises(RequestError, match="prompt 1: message 0"):
        llm.chat([hi, [{"content": "no role"}]])
    with pytest.raises(RequestError, match="10,000,004 characters"):
        llm.chat([{"role": "user", "content": "a" * 10**7}])


def test_chat_warns_of_tools_that_the_template_ignores():
    llm = fake_llm(template="{{ messages[0].content }}")
    with pytest.warns(UserWarning, match="ignores 'tools'"):
        (out,) = llm.chat([{"role": "user", "content": "Hi"}], tools=[{"a": 1}], max_tokens=0)
    assert out.prompt_token_ids == list(b"Hi")


def test_the_context_bounds_prompt_and_output_together():
    llm = fake_llm(max_context=64)
    (out,) = llm.generate([1] * 63)
    assert (len(out.token_ids), out.finish_reason) == (1, "length")
    for length in 64, 65:
        with pytest.raises(RequestError, match=f"{length} tokens.*max_context=64"):
            llm.generate([1] * length)
    assert len(llm.score([1] * 64)[0].logprobs) == 63
    assert llm.score([1])[0].logprobs == []


@pytest.mark.parametrize(
    "call",
    [
        lambda llm, text: llm.generate(text),
        lambda llm, text: llm.chat([{"role": "user", "content": text}]),
        lambda llm, text: llm.chat(
            [{"role": "tool", "content": [{"type": "text", "text": text[:500]}]}] * 2000
        ),
        lambda llm, text: llm.chat([{"role": "assistant", "content": text}]),
        lambda llm, text: llm.chat([{"role": "user", "content": "a"}], tools=[{"description": text}]),
        lambda llm, text: llm.chat([{"role": "user", "content": "a"}], template_kwargs={"tail": text}),
    ],
    ids=["a prompt", "a message", "many parts", "a reply", "tools", "a template's keyword"],
)
def test_a_text_that_is_far_too_long_is_refused_after_a_context_of_it(call, monkeypatch):
    llm, read = fake_llm(FakeRunner(max_pages=400), max_context=20_000), []
    encode = llm.tokenizer.encode
    monkeypatch.setattr(llm.tokenizer, "encode", lambda text: read.append(len(text)) or encode(text))
    with pytest.raises(RequestError, match=r"at least [\d,]+ tokens.*max_context=20000"):
        call(llm, "word " * 200_000)
    assert 20_000 < sum(read) < 40_000


def test_a_long_text_that_just_fits_is_not_refused_for_the_cuts_of_its_count():
    llm = fake_llm(FakeRunner(max_pages=400), max_context=20_000)
    assert llm.generate("<eos>" * 20_000, max_tokens=0)[0].prompt_token_ids == [EOS] * 20_000


def test_reasoning_that_the_template_drops_does_not_count_against_the_context():
    llm = fake_llm(template="{{ messages[0].content.split('</think>')[-1] }}")
    (out,) = llm.chat([{"role": "assistant", "content": "hm " * 20_000 + "</think>ok"}], max_tokens=0)
    assert out.prompt_token_ids == list(b"ok")


def test_a_cache_smaller_than_the_context_caps_it():
    llm = fake_llm(FakeRunner(max_pages=2))
    assert len(llm.generate([1] * 100)[0].token_ids) == 28


def test_an_empty_prompt_is_bos_alone_if_the_model_adds_one():
    assert fake_llm(bos_ids=[EOS]).generate("")[0].prompt_token_ids == [EOS]


def test_a_model_without_a_tokenizer_runs_on_ids():
    llm = fake_llm(text=False)
    (out,) = llm.generate([1], max_tokens=3)
    assert (out.text, out.token_ids) == ("", expected_tokens([1], 3))
    for call in lambda: llm.generate("a"), lambda: llm.generate([1], stop="a"), lambda: llm.chat([{}]):
        with pytest.raises(RequestError, match="no tokenizer"):
            call()


@pytest.mark.parametrize(
    ("prompt", "keywords", "message"),
    [
        (["a", ""], {}, "prompt 1: it has no tokens"),
        (["a", []], {}, "prompt 1: it has no tokens"),
        (["a", [1, VOCAB]], {}, "prompt 1: a token id must be an integer from 0 to 259, not 260"),
        ([1, -1], {}, "not -1"),
        ([1, True], {}, "not True"),
        ([1, 2.0], {}, "not 2.0"),
        ([1, "a"], {}, "not 'a'"),
        ([1, 10**5000], {}, "a number of 16,610 bits"),
        (["a", None], {}, "prompt 1: a prompt must be a string or a list of token ids"),
        (b"a", {}, "a prompt must be"),
        (7, {}, "a prompt must be"),
        ("a" * 70_000, {}, "70,000 characters; the limit is 65,536"),
        (range(10**12), {}, "1,000,000,000,000 tokens"),
        ("a", {"B": 0}, "B must be an integer from 1 to 65,536"),
        ("a", {"B": 10**9}, "B must be"),
        (["a"] * 17, {"B": 65_536}, "limit of 1,048,576 sequences"),
        ("a", {"temprature": 1}, "did you mean 'temperature'?"),
        ("a", {"sampling": {"seed": 1}}, "sampling must be"),
        (["a", "b"], {"sampling": [Sampling()]}, "1 entries for 2 prompts"),
        (["a", "b"], {"sampling": [Sampling(), Sampling(logit_bias={VOCAB: 1})]}, "prompt 1: a token id in"),
        ("a", {"stop_token_ids": [VOCAB]}, "in stop_token_ids"),
    ],
    ids=lambda value: "",
)
def test_a_bad_call_is_refused_before_any_of_it_runs(prompt, keywords, message):
    runner = FakeRunner()
    llm = fake_llm(runner)
    for method in llm.generate, llm.stream:
        with pytest.raises(RequestError, match=re.escape(message)):
            method(prompt, **keywords)
    assert not runner.steps


def test_logits_take_one_prompt():
    with pytest.raises(RequestError, match="one prompt, not 2"):
        fake_llm().logits(["a", "b"])


BAD_SETTINGS = {
    "max_tokens": [-1, 1.5, None, True, 2**31],
    "temperature": [-0.1, math.nan, math.inf, "1", 10**400],
    "top_k": [-2, 0.5],
    "top_p": [0, 1.1, math.nan],
    "min_p": [-0.1, 1.1],
    "repetition_penalty": [0, math.nan],
    "presence_penalty": [math.inf],
    "frequency_penalty": [np.float32("nan")],
    "logit_bias": [[1], {-1: 1}, {"a": 1}, {1: math.nan}],
    "seed": [-1, 2**64, 0.5],
    "stop": ["", [1], 3, b"a", ["a"] * 257, "a" * 1025],
    "stop_token_ids": [3, "3", [-1], range(10**12)],
    "ignore_eos": ["no"],
    "top_logprobs": [-1, 65],
}


@pytest.mark.parametrize("name", BAD_SETTINGS)
def test_a_bad_setting_is_refused_by_name(name):
    for value in BAD_SETTINGS[name]:
        with pytest.raises(RequestError, match=name):
            Sampling(**{name: value})


def test_settings_are_normalised_and_can_be_hashed_and_pickled():
    given = Sampling(stop="a", stop_token_ids=[1], logit_bias={"2": 3}, top_k=-1, seed=np.int64(4))
    plain = Sampling(stop=("a",), stop_token_ids={1}, logit_bias={2: 3.0}, seed=4)
    assert {given} == {pickle.loads(pickle.dumps(plain))}


@pytest.mark.parametrize("terminal", [True, False])
def test_long_work_shows_progress_in_a_terminal_only(terminal, monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0.02)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    runner = FakeRunner(max_batch=1)
    runner.before_submit = lambda step: time.sleep(0.01)
    fake_llm(runner).generate(["a"] * 50, max_tokens=1)
    assert bool(re.search(r"[1-9][\d.]*/100", capsys.readouterr().err)) == terminal
