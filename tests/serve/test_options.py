"""The server's flags, its routes for tokens, and its threads for grammars."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from cudarun import cli
from cudarun.llm import session_of
from cudarun.text.grammar import GrammarCompiler
from tests.engine.fake_runner import EOS
from tests.serve.clients import fetch, send, serving
from tests.waiting import wait_until

HI = [{"role": "user", "content": "Hi"}]
ORIGIN = "http://localhost:3000"


def post(server, path, **body):
    status, text = fetch(server.port, body, path)
    return json.loads(text) if status == 200 else (status, json.loads(text)["error"]["message"])


def allowed_origin(port, origin):
    with closing(send(port, {"prompt": "a", "stream": True}, Origin=origin)) as connection:
        return connection.getresponse().getheader("access-control-allow-origin")


def test_tokens_go_there_and_back(start):
    server = start()
    ids = [0xC3, 0xA9, EOS]
    assert post(server, "/tokenize", prompt="é<eos>") == {"count": 3, "max_model_len": 1024, "tokens": ids}
    assert post(server, "/detokenize", model="fake", tokens=ids) == {"prompt": "é<eos>"}
    assert post(server, "/tokenize", messages=HI)["tokens"] == server.llm.chat(HI)[0].prompt_token_ids


def test_the_routes_for_tokens_refuse_bad_input_and_need_the_key(start):
    server = start()
    for path, body, message in [
        ("/tokenize", {}, "either 'prompt' or 'messages'"),
        ("/tokenize", {"prompt": [1]}, "'prompt' is not valid"),
        ("/tokenize", {"prompt": "a", "tools": []}, "tools goes with 'messages'"),
        ("/tokenize", {"prompt": "a" * 60_000}, "max_context=1024"),
        ("/detokenize", {"tokens": [260]}, "from 0 to 259"),
        ("/detokenize", {"tokens": [1] * 1025}, "up to 1,024 ids"),
    ]:
        status, text = post(server, path, **body)
        assert (status, message in text) == (400, True), text
    server = start(api_key="secret")
    assert [post(server, path)[0] for path in ("/tokenize", "/detokenize", "/v1/responses")] == [401] * 3


def test_usage_counts_the_cached_tokens_of_a_prompt_once(start):
    server = start()
    usages = [post(server, "/v1/completions", prompt="a" * 150, n=20)["usage"] for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 128]


def test_no_origin_is_allowed_by_default(start):
    assert allowed_origin(start().port, ORIGIN) is None


def test_the_flags_name_the_model_and_allow_an_origin(model):
    with serving(model, model, "--served-model-name", "mine", "--allow-origin", ORIGIN) as (_, port):
        assert json.loads(fetch(port, {"model": "mine", "prompt": "a"})[1])["model"] == "mine"
        assert json.loads(fetch(port, None, "/v1/models")[1])["data"][0]["id"] == "mine"
        assert fetch(port, {"model": model, "prompt": "a"})[0] == 404
        assert [allowed_origin(port, origin) for origin in (ORIGIN, "http://localhost:1")] == [ORIGIN, None]


def test_bad_flags_are_refused(capsys):
    pytest.importorskip("fastapi")
    for flags, message in [
        (["--port", "0"], "absent"),
        (["--model", "./other"], "give only one"),
        (["--allow-origin", f"{ORIGIN}/"], "--allow-origin must be"),
        (["--served-model-name", ""], "--served-model-name must be"),
        (["--raw-replies", "--split-reasoning"], "not allowed with"),
    ]:
        assert cli.main(["serve", "./absent", *flags])
        assert message in capsys.readouterr().err


def test_the_version_is_printed(capsys, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", {"cudarun": "1.2.3"}.get)
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == "cudarun 1.2.3\n"


def test_too_many_waiting_grammars_get_429(start, monkeypatch):
    server, gate, started = start(), threading.Event(), threading.Event()
    monkeypatch.setattr("cudarun.serve.intake.MAX_WAITING_GRAMMARS", 1)
    monkeypatch.setattr(GrammarCompiler, "compile", lambda *_: started.set() or (gate.wait(30) and None))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(post, server, "/v1/completions", prompt="a", regex="a")
        assert started.wait(30)
        status, message = post(server, "/v1/completions", prompt="a", regex="a")
        gate.set()
    assert (status, "limit of 1 schemas" in message) == (429, True)
    assert first.result()["choices"]
    assert post(server, "/v1/completions", prompt="a", regex="a")["choices"]


def test_a_request_without_a_grammar_does_not_wait_for_those_that_compile(start, monkeypatch):
    from cudarun.openai_api import queries

    server, gate, arrived, compiling = start(), threading.Event(), [], queries.Compiling
    monkeypatch.setattr(queries, "Compiling", lambda finish: arrived.append(1) or compiling(finish))
    monkeypatch.setattr(
        GrammarCompiler, "compile", lambda _, sampling: (sampling.regex and gate.wait(30)) and None
    )
    with ThreadPoolExecutor(8) as pool:
        slow = [pool.submit(post, server, "/v1/completions", prompt="a", regex="a") for _ in range(8)]
        try:
            wait_until(lambda: len(arrived) == 8)
            assert post(server, "/v1/completions", prompt="a")["choices"]
            assert not any(future.done() for future in slow)
        finally:
            gate.set()


def test_a_completion_does_not_wait_for_slow_templates(start, monkeypatch):
    server, gate, arrived = start(), threading.Event(), []
    monkeypatch.setattr(
        "cudarun.prompts.encode_chat", lambda *_, **__: arrived.append(1) or (gate.wait(30) and [65])
    )
    with ThreadPoolExecutor(6) as pool:
        slow = [pool.submit(post, server, "/v1/chat/completions", messages=HI) for _ in range(6)]
        try:
            wait_until(lambda: len(arrived) >= 4)
            assert post(server, "/v1/completions", prompt="a")["choices"]
            assert not any(future.done() for future in slow)
        finally:
            gate.set()


def test_more_messages_than_the_context_has_tokens_are_refused_unread(start):
    server = start()
    count = session_of(server.llm).context + 1
    status, message = post(server, "/v1/chat/completions", messages=HI * count)
    assert (status, f"{count:,} messages" in message) == (400, True)
