"""Lines of OpenAI's Batch API get the server's answers, in the shape of OpenAI's output."""

import json
import re
import sys
from pathlib import Path

import pytest

from cudarun import cli
from tests.batch.jsonl import read_rows, write_lines
from tests.engine.fake_runner import EOS, NAN_TOKEN, FakeRunner, fake_llm
from tests.serve.scripted import CALL
from tests.text.calling import TEMPLATES, TOOLS

openai = pytest.importorskip("openai")

FROZEN = Path(__file__).parent / "frozen/openai"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}


def line(body=CHAT, url="/v1/chat/completions", **members):
    return {"custom_id": "a", "method": "POST", "url": url, "body": body} | members


def repeatable(value):
    """Without the random ids and the time, which differ from run to run."""
    text = re.sub(r'"(chatcmpl-|cmpl-|resp_|msg_)\w+"', '"id"', json.dumps(value))
    return json.loads(re.sub(r'("created(_at)?": )\d+', r"\g<1>0", text))


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(tmp_path, target, monkeypatch):
    def run(lines, *flags, reply=(), **model):
        monkeypatch.setattr(cli.batch, "load", lambda **options: fake_llm(FakeRunner(reply=reply), **model))
        source = lines if isinstance(lines, Path) else write_lines(tmp_path / "in", lines)
        status = cli.main(["batch", str(source), str(target), "-m", "a/fake", *flags])
        return status, read_rows(target)

    return run


def test_each_route_answers_as_the_server_does(run, start):
    client = start().client
    requests = [
        ("/v1/chat/completions", client.chat.completions, CHAT | {"n": 2, "logprobs": True}),
        ("/v1/completions", client.completions, {"prompt": ["a", "bc"], "echo": True, "logprobs": 1}),
        ("/v1/responses", client.responses, {"input": "Hi", "max_output_tokens": 4}),
    ]
    status, rows = run(
        [line(body | {"model": "fake", "seed": 5}, url, custom_id=url) for url, _, body in requests]
    )
    assert status == 0
    for row, (url, route, body) in zip(rows, requests, strict=True):
        served = route.with_raw_response.create(model="fake", **body, extra_body={"seed": 5})
        assert (row["custom_id"], row["error"], row["response"]["status_code"]) == (url, None, 200)
        assert repeatable(row["response"]["body"]) == repeatable(json.loads(served.text))
    assert len({row["id"] for row in rows}) == 3


def test_calls_are_parsed_and_a_format_is_enforced(run):
    integer = {"type": "json_schema", "json_schema": {"schema": {"const": 42}}}
    lines = [line(CHAT | {"tools": TOOLS, "max_tokens": 99}), line(CHAT | {"response_format": integer})]
    _, rows = run(lines, reply=[*CALL.encode(), EOS], template=TEMPLATES["Hermes"], max_context=4096)
    called, formatted = (
        openai.types.chat.ChatCompletion(**row["response"]["body"]).choices[0] for row in rows
    )
    assert (called.finish_reason, called.message.tool_calls[0].function.name) == ("tool_calls", "time")
    assert formatted.message.content == "42"


def test_a_bad_line_gets_a_status_and_an_error_and_the_rest_run(run, capsys):
    bad = [
        (line(url="/v1/embeddings"), 400, "url must be '/v1/chat/completions' or"),
        (line(method="GET"), 400, "method must be 'POST'"),
        (line(custom_id=7), 400, "custom_id must be a string"),
        (line(body="{}"), 400, "body must be a JSON object"),
        ({"custom_id": "a", "body": CHAT}, 400, "url must be"),
        (line(max_tokens=1), 400, "unknown keyword 'max_tokens'"),
        (line(CHAT | {"stream": True}), 400, "a batch cannot stream"),
        (line(CHAT | {"best_of": 2}), 400, "best_of=2 is not supported"),
        (line(CHAT | {"model": "gpt"}), 404, "--served-model-name"),
        (line(CHAT | {"grammar": 'start: "a" /[a&&b]/'}), 400, "grammar failed after 1 tokens"),
        (line({"prompt": [[1], [NAN_TOKEN]]}, "/v1/completions"), 500, "prompt 1: the logits are not finite"),
    ]
    status, (*failed, good, own) = run([*(case[0] for case in bad), line(), {"prompt": "a"}])
    for row, (given, code, message) in zip(failed, bad, strict=True):
        assert (row["custom_id"], row["response"]["status_code"]) == (given["custom_id"], code)
        assert message in row["error"]["message"] == row["response"]["body"]["error"]["message"]
    assert (status, good["error"], own["finish_reason"]) == (2, None, "length")
    assert "11 of 13 lines failed" in (said := capsys.readouterr().err)
    assert "line 1: url must be" in said


def test_sampling_flags_are_not_passed_over_in_silence(run):
    status, (row,) = run([line()], "--temperature", "0")
    assert (status, "--temperature does not apply" in row["error"]["message"]) == (2, True)


def test_a_jobs_prediction_changes_no_row(run, target):
    plain = run([line()])
    target.unlink()
    assert repeatable(run([line()], "--prediction", "Hello")) == repeatable(plain)


def test_a_stray_url_or_body_leaves_a_row_its_id_and_needs_no_pydantic(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "cudarun.batch.openai_lines", None)
    strays = [{"url": "a", "body": "b", "prompt": "c"}, {"url": "a", "messages": []}, {"body": "b"}]
    status, rows = run([{"id": index} | stray for index, stray in enumerate(strays)])
    assert (status, [row["id"] for row in rows]) == (2, [0, 1, 2])
    assert [row["error"].split("'")[1] for row in rows] == ["url", "url", "body"]


def test_equal_lines_get_their_own_seeds_and_the_jobs_date(run):
    template = "{{ strftime_now('%Y-%m-%d') }}"
    lines = [line(), line(), line(CHAT | {"temperature": 0})]
    _, rows = run(lines, "--date", "2025-01-31", template=template)
    first, second, greedy = (row["response"]["body"]["choices"][0]["message"]["content"] for row in rows)
    assert first != second
    assert greedy == fake_llm().generate("2025-01-31", max_tokens=4)[0].text
    assert rows[0]["job"]["date"] == "2025-01-31"


@pytest.mark.parametrize("whole_rows", range(5))
def test_a_stored_output_resumes_to_the_same_rows(run, target, whole_rows):
    """These files are never regenerated."""
    stored = (FROZEN / "output.jsonl").read_bytes().splitlines(True)
    kept = b"".join(stored[:whole_rows])
    target.write_bytes(kept + b"".join(stored[whole_rows:])[:40])
    status, rows = run(FROZEN / "input.jsonl", "--served-model-name", "gpt")
    assert (status, target.read_bytes().startswith(kept)) == (2, True)
    assert repeatable(rows) == repeatable(read_rows(FROZEN / "output.jsonl"))


def test_an_output_is_refused_under_another_name_for_the_model(run, capsys):
    run([line()], "--served-model-name", "gpt")
    assert run([line()])[0] == 2
    assert "belongs to another run" in capsys.readouterr().err


def test_without_pydantic_the_job_stops_and_can_be_resumed(run, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cudarun.batch.openai_lines", None)
        assert run([line()]) == (1, [])
    assert "serve extra" in capsys.readouterr().err
    assert run([line()])[0] == 0
