"""Python, the server and batch files build the same prompt, and write the same reply."""

import json

import pytest

from cudarun import cli
from tests.batch.jsonl import read_rows, write_lines
from tests.engine.fake_runner import EOS, FakeRunner, fake_llm

TEMPLATE = (
    "{{ strftime_now('%Y') }} {% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %};{% endfor %}"
)
MESSAGES = [
    {"role": "developer", "content": [{"type": "text", "text": "Fix"}, {"type": "text", "text": "this"}]},
    {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a":1}'}}]},
    {"role": "assistant", "content": "Well,"},
]
DATE = {"strftime_now": "1999-01-01"}
PROMPT = '1999 system: Fix\nthis;assistant: {"name": "f", "arguments": {"a": 1}};assistant: Well,'
REPLY = [*b"a", EOS, *b"b", EOS, *b"cd"]
SETTINGS = {"continue_final_message": True, "ignore_eos": True, "stop": "<eos>c"}


@pytest.fixture
def through_python():
    def chat(runner, settings):
        return fake_llm(runner, template=TEMPLATE).chat(MESSAGES, template_kwargs=DATE, **settings)[0].text

    return chat


@pytest.fixture
def create(start):
    def create(runner, settings, **fields):
        body = settings | {"chat_template_kwargs": DATE, "add_generation_prompt": False}
        completions = start(runner, template=TEMPLATE).client.chat.completions
        return completions.create(model="fake", messages=MESSAGES, extra_body=body, **fields)

    return create


@pytest.fixture
def through_the_server(create):
    return lambda *given: create(*given).choices[0].message.content


@pytest.fixture
def through_a_stream(create):
    return lambda *given: "".join(chunk.choices[0].delta.content for chunk in create(*given, stream=True))


@pytest.fixture
def through_a_batch_file(tmp_path, monkeypatch):
    def chat(runner, settings):
        monkeypatch.setattr(cli.batch, "load", lambda **options: fake_llm(runner, template=TEMPLATE))
        source = write_lines(tmp_path / "in", [{"messages": MESSAGES, "template_kwargs": DATE, **settings}])
        assert cli.main(["batch", str(source), str(tmp_path / "out"), "-m", "a/fake"]) == 0
        return read_rows(tmp_path / "out")[0]["text"]

    return chat


@pytest.mark.parametrize("way", ["python", "the_server", "a_stream", "a_batch_file"])
@pytest.mark.parametrize(("settings", "text"), [({}, "ab"), ({"skip_special_tokens": False}, "a<eos>b")])
def test_a_conversation_gives_one_prompt_and_one_reply(request, way, settings, text):
    runner = FakeRunner(reply=REPLY)
    assert request.getfixturevalue(f"through_{way}")(runner, SETTINGS | settings) == text
    assert bytes(runner.steps[0].starts[0].prompt.tolist()).decode() == PROMPT


def test_the_command_line_keeps_special_tokens_on_request(monkeypatch, capsys):
    monkeypatch.setattr(cli.generate, "load", lambda **options: fake_llm(FakeRunner(reply=REPLY)))
    flags = ["--no-skip-special-tokens", "--ignore-eos", "--max-tokens=3", "--json"]
    assert cli.main(["generate", "a", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == "a<eos>b"


def test_logprobs_count_the_special_tokens_that_are_kept(start):
    client = start(FakeRunner(reply=REPLY)).client
    body = {"skip_special_tokens": False, "ignore_eos": True}
    fields = {"model": "fake", "max_tokens": 3, "extra_body": body}
    (choice,) = client.completions.create(prompt="a", logprobs=0, **fields).choices
    assert (choice.text, choice.logprobs.text_offset) == ("a<eos>b", [0, 1, 6])
    (choice,) = client.chat.completions.create(messages=MESSAGES[:1], logprobs=True, **fields).choices
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content) == b"a<eos>b"


def test_the_server_refuses_an_add_generation_prompt_that_it_would_not_honour(create):
    with pytest.raises(Exception, match=r"400.*must be the opposite of continue_final_message"):
        create(FakeRunner(), {})
