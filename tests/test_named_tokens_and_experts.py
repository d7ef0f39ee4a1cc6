"""logprob_token_ids and return_experts, on both runners and through every way in.

tests/engine/test_scheduler.py holds them through forks, cache hits, preemption and drafts.
"""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import cudarun
from cudarun import RequestError, Sampling, cli
from cudarun.batch.ray_worker import RayWorker
from cudarun.llm import session_of
from tests.batch.jsonl import read_rows, write_lines
from tests.cuda.test_same_bits import eager_speculation
from tests.devices import load_on
from tests.engine.fake_runner import VOCAB, expected_experts, fake_llm
from tests.serve.clients import fetch
from tests.tiny import save_tiny

IDS = np.random.default_rng(0).integers(0, 256, 70).tolist()
SETTINGS = {"max_tokens": 3, "temperature": 0, "logprob_token_ids": [9, 7], "return_experts": True}


@pytest.fixture(scope="module", params=["cpu", "kernels"])
def llm(request, tiny, device):
    if request.param == "cpu":
        model = cudarun.load(tiny[0], device="cpu", weights="bf16", speculate=False)
    else:
        model = load_on(device, tiny[0], weights="int8", prefix_cache=True, max_rows=64)
    with model:
        yield model


def test_named_tokens_join_the_best_with_their_raw_logprobs(llm):
    """The neighbours name fewer tokens, or none, and the last has a mask."""
    named = [list(range(3, 250, 6)), [5], [], [5, 6]]
    settings = [Sampling(logprob_token_ids=ids, logit_bias={3: -50}, temperature=0.5) for ids in named]
    settings[0] = replace(settings[0], top_logprobs=2)
    settings[3] = replace(settings[3], regex="a+b")
    outs = llm.generate([IDS[:4]] * 4, sampling=settings, max_tokens=2, seed=0)
    assert outs[2].top_logprobs is None
    for index in (0, 1, 3):
        logits = llm.logits(IDS[:4] + outs[index].token_ids[:1])[-2:]
        for top, row in zip(outs[index].top_logprobs, torch.from_numpy(logits).log_softmax(-1), strict=True):
            best = row.topk(settings[index].top_logprobs).indices.tolist()
            assert top == pytest.approx({token: row[token].item() for token in best + named[index]}, abs=1e-4)
            assert list(top.values()) == sorted(top.values(), reverse=True)


def test_a_named_token_has_the_bits_of_scoring_it(llm):
    (whole,) = llm.score(IDS[:6], logprob_token_ids=IDS[:6])
    (ending,) = llm.score(IDS[:3], continuations=[IDS[3:6]], logprob_token_ids=IDS[:6])
    assert [top[token] for top, token in zip(whole.top_logprobs, IDS[1:6], strict=True)] == whole.logprobs
    assert [top[token] for top, token in zip(ending.top_logprobs, IDS[3:6], strict=True)] == ending.logprobs


def test_experts_are_the_trace_s_even_if_the_prompt_is_cached(llm):
    llm.generate(IDS, max_tokens=1)
    outs = llm.generate(IDS, B=2, max_tokens=3, temperature=1.0, seed=0, return_experts=True)
    for out in outs:
        expected = llm.trace(IDS + out.token_ids[:-1]).experts.swapaxes(0, 1)
        np.testing.assert_array_equal(out.experts, expected)
    assert (outs[0].experts.shape, outs[0].experts.dtype) == ((72, 3, 2), np.int16)
    assert (outs[0].experts[:, 1] == -1).all()


def test_a_rejected_draft_leaves_nothing(llm):
    settings = SETTINGS | {"max_tokens": 9, "temperature": 1.0, "seed": 0}
    (plain,) = llm.generate(IDS[:3], **settings)
    prediction = [token ^ (index == 4) for index, token in enumerate(plain.token_ids)]
    with eager_speculation(llm):
        deltas = list(llm.stream(IDS[:3], prediction=prediction, **settings))
    np.testing.assert_array_equal(np.concatenate([delta.experts for delta in deltas]), plain.experts)
    for delta, top in zip(deltas, plain.top_logprobs, strict=True):
        assert delta.top_logprobs == [pytest.approx(top, abs=1e-4)]


def test_a_shared_expert_is_not_listed(device, tmp_path, monkeypatch):
    """On a large GPU, a step of one row routes in another kernel."""
    experts = {"num_experts": 3, "num_experts_per_tok": 3, "shared_expert_intermediate_size": 96}
    save_tiny(tmp_path, "qwen3_5_moe", linear_num_value_heads=2, linear_value_head_dim=128, **experts)
    monkeypatch.setattr(device, "architecture", replace(device.architecture, multiprocessors=132))
    with load_on(device, tmp_path, weights="int8") as llm:
        (out,) = llm.generate(IDS[:3], max_tokens=3, return_experts=True)
        expected = llm.trace(IDS[:3] + out.token_ids[:-1]).experts.swapaxes(0, 1)
    np.testing.assert_array_equal(out.experts, expected)


def test_only_steps_with_such_a_sequence_keep_experts():
    llm = fake_llm()
    llm.generate([[1], [2]], sampling=[Sampling(max_tokens=2, return_experts=True), Sampling(max_tokens=4)])
    assert [step.keep_experts for step in session_of(llm).runner.steps] == [True, True, False, False]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"logprob_token_ids": [VOCAB]}, "a token id in logprob_token_ids must be .* 0 to 259"),
        ({"logprob_token_ids": [-1]}, "each of logprob_token_ids"),
        ({"logprob_token_ids": "yes"}, "logprob_token_ids must be a list of token ids"),
        ({"logprob_token_ids": range(257)}, "logprob_token_ids has 257 entries; the limit is 256"),
        ({"return_experts": 1}, "return_experts must be True or False"),
        ({"return_experts": True, "max_tokens": 0}, "return_experts needs max_tokens"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, message):
    with pytest.raises(RequestError, match=message):
        fake_llm().generate("a", **settings)


def test_what_cannot_report_experts_refuses(model):
    with pytest.raises(RequestError, match="this model is dense"):
        cudarun.load(model, device="cpu", random_weights=True).generate("a", return_experts=True)
    with pytest.raises(RequestError, match="no column for return_experts"):
        RayWorker(model, return_experts=True)


def test_the_command_line_and_batch_files_report_both(tmp_path, monkeypatch, capsys):
    for command in (cli.generate, cli.batch):
        monkeypatch.setattr(command, "load", lambda **options: fake_llm())
    flags = ["--max-tokens=3", "--return-experts", "--logprob-token-ids", "9", "7"]
    assert cli.main(["generate", "ab", *flags]) == 0
    printed = json.loads(capsys.readouterr().out)
    source = write_lines(tmp_path / "in", [{"prompt": "ab", **SETTINGS}, {"prompt": "ab"}])
    assert cli.main(["batch", str(source), str(tmp_path / "out"), "-m", "a/fake"]) == 0
    row, plain = read_rows(tmp_path / "out")
    for result in (printed, row):
        assert result["experts"] == expected_experts([*b"ab", *result["token_ids"]])
        assert [top.keys() for top in result["top_logprobs"]] == [{"7", "9"}] * 3
    assert not plain.keys() & {"experts", "top_logprobs"}


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of completions
@pytest.mark.parametrize("stream", [False, True])
def test_the_server_reports_both(start, stream):
    server = start()
    body = SETTINGS | {"logprob_token_ids": list(range(200))}
    (out,) = server.llm.generate("ab", **body)
    reply = server.client.completions.create(
        model="fake", prompt="ab", logprobs=0, stream=stream, extra_body=body
    )
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert [row for choice in choices for row in choice.experts] == out.experts.tolist()
    tops = [top for choice in choices for top in choice.logprobs.top_logprobs]
    assert [(len(top), top["Z"]) for top in tops] == [(200, top[ord("Z")]) for top in out.top_logprobs]

    messages = [{"role": "user", "content": "a"}]
    (out,) = server.llm.chat(messages, **SETTINGS)
    create = server.client.chat.completions.create
    reply = create(model="fake", messages=messages, logprobs=True, stream=stream, extra_body=SETTINGS)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert [row for choice in choices for row in choice.experts] == out.experts.tolist()
    assert [rival.token for rival in choices[0].logprobs.content[0].top_logprobs] == ["\x07", "\t"]


def test_the_server_refuses_what_it_would_not_report(start, monkeypatch):
    server = start()
    monkeypatch.setattr("cudarun.openai_api.queries.MAX_REPORTED", 100)
    for path, body, message in [
        ("/v1/completions", {"prompt": "a", "logprob_token_ids": [1]}, "logprob_token_ids needs logprobs"),
        ("/v1/completions", {"prompt": "ab", "return_experts": True}, "102 experts and logprobs"),
        ("/v1/completions", {"prompt": "a", "logprobs": 0, "logprob_token_ids": [*range(6)]}, "hold 112"),
        ("/v1/responses", {"input": "a", "return_experts": True}, "'return_experts' is not supported"),
    ]:
        status, text = fetch(server.port, body, path)
        assert status == 400
        assert message in json.loads(text)["error"]["message"]
