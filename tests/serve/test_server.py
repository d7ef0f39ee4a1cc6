"""The server, as the official client sees it."""

import http.client
import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cudarun import DeviceError, cli
from cudarun.llm import session_of
from tests.engine.fake_runner import EOS, NAN_TOKEN, FakeRunner, expected_scores, settled
from tests.serve.clients import fetch, send, serving, slow_runner
from tests.waiting import wait_until

openai = pytest.importorskip("openai")
pytest.importorskip("fastapi")

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of completions

HI = [{"role": "user", "content": "Hi"}]


def complete(server, prompt="Hi", **fields):
    return server.client.completions.create(model="fake", prompt=prompt, **fields)


def chat(server, messages=HI, **fields):
    return server.client.chat.completions.create(model="fake", messages=messages, **fields)


def test_the_model_is_listed_and_no_other_is_served(start):
    server = start()
    assert [model.id for model in server.client.models.list()] == ["fake"]
    assert server.client.models.retrieve("fake").max_model_len == 1024
    with pytest.raises(openai.NotFoundError, match="this server runs 'fake'"):
        server.client.completions.create(model="other", prompt="a")
    status, body = fetch(server.port, {}, "/v1/embeddings")
    assert (status, json.loads(body)["error"]["message"]) == (404, "POST /v1/embeddings: Not Found")


def test_completions_are_those_of_generate_for_every_form_of_prompt(start):
    server = start()
    for prompt in "Hi", ["Hi", "é"], [72, 105], [[72, 105], [7]], "long " * 150, ["a" * 900] * 10:
        reply = complete(server, prompt, n=2, seed=3)
        outs = server.llm.generate(prompt, 2, max_tokens=16, temperature=1, seed=3)
        assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
            (index, out.text, "length") for index, out in enumerate(outs)
        ]
        read, written = sum(len(out.prompt_token_ids) for out in outs) // 2, 16 * len(outs)
        usage = reply.usage
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (
            read,
            written,
            read + written,
        )


def test_every_sampling_field_reaches_the_runner(start):
    server = start()
    fields = {"temperature": 0.5, "top_p": 0.9, "presence_penalty": 1.0, "frequency_penalty": 2.0}
    extras = {"top_k": 5, "min_p": 0.1, "repetition_penalty": 1.5, "ignore_eos": True}
    complete(
        server, **fields, logit_bias={"7": -100}, seed=-1, stop="!", user="me", suffix=None, extra_body=extras
    )
    sampling = server.runner.steps[0].starts[0].sampling
    wanted = fields | extras | {"logit_bias": {7: -100}, "seed": 2**64 - 1, "stop": ("!",)}
    assert {name: getattr(sampling, name) for name in wanted} == wanted


def test_a_top_p_of_0_is_greedy_and_hints_are_ignored(start):
    server = start()
    hints = {"verbosity": "low", "prompt_cache_retention": "24h", "prediction": {"type": "content"}}
    (greedy,) = server.llm.chat(HI, max_tokens=9)
    assert chat(server, top_p=0, max_tokens=9, extra_body=hints).choices[0].message.content == greedy.text
    for fields in {"top_p": False}, {"top_p": 0, "temperature": -1}:
        with pytest.raises(openai.BadRequestError, match="must be a number"):
            chat(server, **fields)


def test_echo_with_no_tokens_scores_the_prompt(start):
    (choice,) = complete(start(), "a<eos>é!", echo=True, max_tokens=0, logprobs=2).choices
    logprobs = choice.logprobs
    assert choice.text == "a<eos>é!"
    assert logprobs.tokens == ["a", "<eos>", r"bytes:\xc3", r"bytes:\xa9", "!"]
    assert logprobs.text_offset == [0, 1, 6, 6, 7]
    assert logprobs.token_logprobs == [None, *expected_scores([97, EOS, 0xC3, 0xA9, 33])]
    assert logprobs.top_logprobs[0] is None
    for token, value, top in list(
        zip(logprobs.tokens, logprobs.token_logprobs, logprobs.top_logprobs, strict=True)
    )[1:]:
        assert top[token] == value
        assert len(top) in (2, 3)


@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_adds_up_to_the_whole_reply(start, echo):
    server = start(FakeRunner(reply='"é\n😀\u2028 ENDx'.encode()))
    fields = {"prompt": ["ab", "c"], "n": 2, "echo": echo, "logprobs": 1, "stop": "END", "max_tokens": 30}
    pieces = [chunk.choices[0] for chunk in complete(server, **fields, stream=True)]
    for whole in complete(server, **fields).choices:
        own = [piece for piece in pieces if piece.index == whole.index]
        assert "".join(piece.text for piece in own) == whole.text
        assert whole.text == echo * fields["prompt"][whole.index // 2] + '"é\n😀\u2028 '
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + ["stop"]
        for name, values in whole.logprobs.model_dump().items():
            assert [value for piece in own for value in getattr(piece.logprobs, name)] == values


def test_chat_gives_the_message_and_the_logprobs_of_llm_chat(start):
    server = start()
    (choice,) = chat(server, max_completion_tokens=5, temperature=0, logprobs=True, top_logprobs=3).choices
    (out,) = server.llm.chat(HI, max_tokens=5, top_logprobs=3)
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        out.text,
        "length",
    )
    assert [(e.token, e.bytes, e.logprob) for e in choice.logprobs.content] == [
        (chr(token), [token], value) for token, value in zip(out.token_ids, out.logprobs, strict=True)
    ]
    assert [rival.logprob for rival in choice.logprobs.content[0].top_logprobs] == [0, -1, -2]
    assert chat(server, max_tokens=5, temperature=0).choices[0].message.content == out.text


def test_chat_runs_to_the_end_of_the_context_by_default(start):
    assert chat(start(max_context=200)).usage.total_tokens == 200


def test_a_streamed_chat_has_the_role_first_and_usage_last(start):
    server = start(FakeRunner(reply=[*b"ok", EOS]))
    fields = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = chat(server, **fields)
    assert [
        (c.choices[0].delta.role, c.choices[0].delta.content, c.choices[0].finish_reason) for c in chunks
    ] == [
        ("assistant", "o", None),
        (None, "k", None),
        (None, "", "stop"),
    ]
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 9, 3)
    assert {(c.id, c.object) for c in chunks} == {(last.id, "chat.completion.chunk")}
    assert fetch(server.port, {"messages": HI, **fields}, "/v1/chat/completions")[1].endswith(
        "\n\ndata: [DONE]\n\n"
    )
    assert all(chunk.choices for chunk in chat(server, stream=True))


def test_the_template_gets_tools_and_parsed_arguments(start):
    runner = FakeRunner()
    source = (
        "{{ messages[0].role }} {{ messages[1].tool_calls[0].function.arguments.city }} {{ tools }} {{ x }}"
    )
    server = start(runner, template=source)

    def prompt(arguments='{"city": "Oslo"}', **fields):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
        messages = [{"role": "developer", "content": "s"}, {"role": "assistant", "tool_calls": [call]}]
        chat(server, messages, tools=[{"a": 1}], max_tokens=1, **fields)
        return bytes(runner.steps[-1].starts[0].prompt.tolist()).decode()

    assert prompt(extra_body={"chat_template_kwargs": {"x": 7}}) == "system Oslo [{'a': 1}] 7"
    assert prompt("", tool_choice="none") == "system  None "
    with pytest.raises(openai.BadRequestError, match=r"message 1: .* not valid JSON"):
        prompt("{")


def test_tools_that_the_template_ignores_get_a_400(start):
    server = start(template="{{ messages[0].content }}")
    tools = [{"type": "function", "function": {"name": "f"}}]
    with pytest.raises(openai.BadRequestError, match="ignores 'tools'"):
        chat(server, tools=tools)
    assert chat(server, tools=tools, tool_choice="none", max_tokens=1).usage.prompt_tokens


def test_no_route_redirects_and_health_answers_head(start):
    server = start()
    assert fetch(server.port, None, "/health/?text")[0] == 404
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
    connection.request("HEAD", "/health")
    assert connection.getresponse().status == 200
    connection.close()


def test_a_model_without_a_tokenizer_gives_token_ids(start):
    server = start(text=False)
    (choice,) = complete(
        server, [1], temperature=0, logprobs=0, extra_body={"return_token_ids": True}
    ).choices
    (out,) = server.llm.generate([1], max_tokens=16)
    assert (choice.text, choice.token_ids) == ("", out.token_ids)
    assert choice.logprobs.tokens == [f"token_id:{token}" for token in out.token_ids]


def test_a_long_prompt_and_a_refusing_template_get_400_before_a_stream(start):
    server = start(template="{{ raise_exception('no users') }}")
    with pytest.raises(openai.BadRequestError, match=r"2,000 tokens.*max_context=1024") as caught:
        complete(server, "a" * 2000, stream=True)
    assert caught.value.body.keys() == {"message", "type", "param", "code"}
    assert caught.value.type == "invalid_request_error"
    with pytest.raises(openai.BadRequestError, match="no users"):
        chat(server, stream=True)


def test_a_bad_or_unsupported_field_gets_a_400_that_names_it(start):
    server = start()
    shared = [
        {"best_of": 2},
        {"suffix": "x"},
        {"response_format": {"type": "yaml"}},
        {"tool_choice": "required"},
        {"guided_regex": "a+"},
        {"n": 129},
        {"stream": "yes"},
        {"stream_options": []},
        {"temperature": -1},
        {"logprobs": 65},
        {"top_logprobs": 2},
        {"seed": "a"},
    ]
    for field in [*shared, {"prompt": []}, {"prompt": {}}, {"prompt": ["a"] * 4097}, {"messages": HI}]:
        with pytest.raises(openai.BadRequestError, match=next(iter(field))):
            complete(server, extra_body=field)
    for field in [*shared, {"echo": True}, {"messages": "a"}, {"max_tokens": 1, "max_completion_tokens": 2}]:
        with pytest.raises(openai.BadRequestError, match=next(iter(field))):
            chat(server, extra_body=field)
    with pytest.raises(openai.BadRequestError, match="the reply could hold"):
        complete(server, ["a"] * 32, n=128, max_tokens=1000, logprobs=64)
    for body in (
        "",
        "{",
        "[]",
        "{}",
        "[" * 10**5,
        b"\xff",
        '{"prompt": NaN}',
        r'{"prompt": "\ud800"}',
        r'{"\ud800": 1}',
    ):
        status, reply = fetch(server.port, body)
        assert (status, json.loads(reply)["error"]["type"]) == (400, "invalid_request_error")
    assert not server.runner.steps


def test_a_large_body_gets_413_with_or_without_a_length(start):
    server = start()
    with pytest.raises(openai.APIStatusError, match="8,388,608 bytes") as caught:
        complete(server, "a" * (9 << 20))
    assert caught.value.status_code == fetch(server.port, iter([b" " * (1 << 20)] * 9))[0] == 413


def test_a_full_queue_gets_429_until_there_is_room(start):
    server = start(slow_runner())
    stream = complete(server, ["a"] * 63, n=65, max_tokens=1000, stream=True)
    with pytest.raises(openai.RateLimitError, match="4,095 sequences, and its limit is 4,096"):
        complete(server, n=2)
    stream.close()
    assert settled(server.llm).aborted_requests == 63
    assert len(complete(server, n=2, max_tokens=1).choices) == 2


def test_the_key_guards_v1_only(start):
    server = start(api_key="secret")
    assert complete(server).choices
    for header in "", "Bearer ", "Bearer secre", "Bearer secrets", "Basic secret", "secret", "Bearer é":
        for body, path in ({}, "/v1/completions"), ({}, "/v1/chat/completions"), (None, "/v1/models"):
            assert fetch(server.port, body, path, Authorization=header)[0] == 401
    assert [fetch(server.port, None, path)[0] for path in ("/health", "/metrics")] == [200, 200]


def test_concurrent_streams_share_steps_and_get_what_they_get_alone(start):
    runner, gate = FakeRunner(max_batch=16), threading.Event()
    runner.before_submit = lambda step: gate.wait(30)
    server = start(runner)
    streams = [complete(server, f"p{i}", seed=i, logprobs=0, stream=True) for i in range(16)]
    gate.set()
    results = [[chunk.choices[0] for chunk in stream] for stream in streams]
    assert len(runner.steps) < 20
    for i, pieces in enumerate(results):
        (alone,) = server.llm.generate(f"p{i}", max_tokens=16, temperature=1, seed=i)
        assert "".join(piece.text for piece in pieces) == alone.text
        assert [piece.logprobs.token_logprobs[0] for piece in pieces] == alone.logprobs


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("queued", [True, False])
def test_a_client_that_leaves_ends_its_sequences(start, stream, queued):
    server = start(slow_runner(max_batch=2))
    counters, body = (
        session_of(server.llm).engine.counters,
        {"prompt": "a", "max_tokens": 1000, "n": 2, "stream": stream},
    )
    clients = []
    for _ in range(1 + queued):
        clients.append(send(server.port, body))
        wait_until(lambda: counters().requests == len(clients) and counters().generated_tokens)
    clients.pop().close()
    steps = counters().steps
    wait_until(lambda: counters().aborted_requests)
    assert counters().steps - steps < 10
    wait_until(lambda: (counters().running_sequences, counters().waiting_sequences) == (2 * queued, 0))
    for client in clients:
        client.close()
    assert settled(server.llm).held_pages == 0


def test_a_device_fault_fails_every_request_and_the_health_check(start):
    server = start(slow_runner())
    assert fetch(server.port, None, "/health") == (200, '{"status":"ok"}')

    def fail(step):
        raise DeviceError("illegal address")

    stream = complete(server, max_tokens=1000, stream=True)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(complete, server, max_tokens=1000)
        wait_until(lambda: session_of(server.llm).engine.counters().requests == 2)
        server.runner.before_submit = fail
        assert waiting.exception().status_code == 503
    with pytest.raises(openai.APIError, match="illegal address"):
        list(stream)
    with pytest.raises(openai.InternalServerError, match="load it again"):
        complete(server, stream=True)
    assert fetch(server.port, None, "/health")[0] == 503


def test_logits_that_are_not_finite_fail_only_their_request(start):
    server = start()
    with pytest.raises(openai.InternalServerError, match="not finite"):
        complete(server, [[1], [NAN_TOKEN]])
    assert complete(server).choices
    assert fetch(server.port, None, "/health")[0] == 200


def test_metrics_count_the_work(start):
    from prometheus_client.parser import text_string_to_metric_families

    server = start()
    complete(server, "abc", n=2, max_tokens=5)
    families = text_string_to_metric_families(fetch(server.port, None, "/metrics")[1])
    found = {family.samples[0].name: (family.type, family.samples[0].value) for family in families}
    assert found["cudarun_prompt_tokens_total"] == ("counter", 3)
    assert found["cudarun_generated_tokens_total"] == ("counter", 10)
    assert found["cudarun_running_sequences"] == ("gauge", 0)


def test_sigterm_finishes_what_is_running(model):
    with serving(model) as (process, port):
        connection = send(port, {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "stream": True})
        response = connection.getresponse()
        process.send_signal(signal.SIGTERM)
        events = response.read().decode().split("\n\n")
        assert (len(events), events[-2]) == (202, "data: [DONE]")
        assert (process.wait(30), process.stderr.read()) == (0, b"")


def test_bad_flags_are_found_before_a_model_loads(start, capsys):
    for flags, message in [
        (["--port", str(start().port)], "choose another --host or --port"),
        (["--port", "70000"], "port must be"),
        (["--api-key", ""], "--api-key must be"),
    ]:
        assert cli.main(["serve", "--model", "./absent", *flags])
        assert message in capsys.readouterr().err


def test_the_benchmark_runs_and_finds_the_streams_equal(model):
    script = Path(__file__).parents[2] / "bench" / "serve_bench.py"
    flags = "--random-weights --device cpu --streams 4 --tokens 4 --prompt-tokens 4 --clients 1"
    printed = subprocess.check_output([sys.executable, script, "-m", model, *flags.split()], text=True)
    assert printed.count("4 of 4 equal generate's") == 2
