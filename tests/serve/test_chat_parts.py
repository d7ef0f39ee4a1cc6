"""Calls, reasoning and formats in chat completions, as the official client sees them."""

import json

import pytest

from cudarun import ToolCall
from tests.serve.scripted import CALL, THOUGHT, last_prompt, scripted
from tests.text.calling import TEMPLATES, TOOLS, tool

openai = pytest.importorskip("openai")

HI = [{"role": "user", "content": "Hi"}]


def chat(server, **fields):
    return server.client.chat.completions.create(model="fake", messages=HI, **fields)


def parts(server, **fields):
    """The reasoning, content, calls and finish_reason, which a stream must add up to as well."""
    (whole,) = chat(server, **fields).choices
    with server.client.chat.completions.stream(model="fake", messages=HI, **fields) as stream:
        (streamed,) = stream.until_done().current_completion_snapshot.choices
    found = [
        (
            getattr(choice.message, "reasoning_content", None),
            choice.message.content or "",
            [
                (c.id, c.function.name, json.loads(c.function.arguments))
                for c in choice.message.tool_calls or ()
            ],
            choice.finish_reason,
        )
        for choice in (whole, streamed)
    ]
    assert found[0] == found[1]
    return found[0]


def test_the_server_and_llm_chat_give_the_same_parts(start):
    reply = f"{THOUGHT}Wait.\n{CALL}\n{CALL}"
    server = scripted(start, reply)
    (out,) = server.llm.chat(HI, tools=TOOLS, max_tokens=500)
    assert (out.text, out.reasoning, out.content, out.finish_reason) == (reply, "Hmm.", "Wait.", "stop")
    assert out.tool_calls == [ToolCall(call.id, "time", {"city": "Tromsø"}) for call in out.tool_calls]
    calls = [(call.id, call.name, call.arguments) for call in out.tool_calls]
    assert len({call[0] for call in calls}) == 2
    assert parts(server, tools=TOOLS) == ("Hmm.", "Wait.", calls, "tool_calls")


def test_generate_and_a_tool_choice_of_none_read_no_calls(start):
    server = scripted(start, CALL)
    for (out,) in server.llm.generate("a"), server.llm.chat(HI, tools=TOOLS, tool_choice="none"):
        assert (out.content, out.reasoning, out.tool_calls) == (CALL, None, [])
    assert "weather" not in last_prompt(server)
    assert parts(server, tools=TOOLS, tool_choice="none") == (None, CALL, [], "stop")


def test_a_model_that_would_not_call_is_made_to(start):
    server = scripted(start, f"{THOUGHT}No.")
    tools = [*TOOLS, tool("stop", None)]
    choice = {"type": "function", "function": {"name": "stop"}}
    (out,) = server.llm.chat(HI, tools=tools, tool_choice="stop")
    calls = [(out.tool_calls[0].id, "stop", {})]
    assert parts(server, tools=tools, tool_choice=choice, temperature=0) == ("Hmm.", "", calls, "tool_calls")
    response = server.client.responses.create(
        model="fake", input="Hi", tools=[{"type": "function", "name": "stop"}], tool_choice="required"
    )
    assert (response.output[1].name, response.output[1].arguments) == ("stop", "{}")


def test_a_second_call_is_ruled_out_on_request(start):
    server = scripted(start, CALL + CALL)
    assert [len(parts(server, tools=TOOLS, parallel_tool_calls=allow)[2]) for allow in (True, False)] == [
        2,
        1,
    ]


def test_each_choice_with_only_a_call_has_no_content(start):
    choices = chat(scripted(start, CALL), tools=TOOLS, n=2).choices
    assert [(choice.message.content, len(choice.message.tool_calls)) for choice in choices] == [(None, 1)] * 2


def test_a_call_that_is_cut_off_is_content(start):
    assert parts(scripted(start, CALL), tools=TOOLS, max_tokens=30) == (None, CALL[:30], [], "length")


def test_a_whole_thought_stays_in_the_content_of_a_plain_request(start):
    server, split = scripted(start, f"{THOUGHT}7"), ("Hmm.", "7", [], "stop")
    assert parts(server) == (None, f"{THOUGHT}7", [], "stop")
    assert parts(server, reasoning_effort="low") == parts(server, tools=TOOLS) == split
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}
    assert parts(server, response_format=schema) == split
    assert parts(scripted(start, f"{THOUGHT}7", {"split_reasoning": True})) == split


def test_a_thought_that_the_prompt_opened_is_always_split(start):
    opened = {"chat_template_kwargs": {"tail": "<think>"}}
    assert parts(scripted(start, "Hmm.</think>7"), extra_body=opened) == ("Hmm.", "7", [], "stop")


def test_raw_replies_are_not_parsed(start):
    server = scripted(start, THOUGHT + CALL, {"raw_replies": True})
    assert parts(server, tools=TOOLS) == (None, THOUGHT + CALL, [], "stop")


def test_the_effort_reaches_the_template_or_is_refused(start):
    server = scripted(start, "a")
    chat(server, reasoning_effort="none")
    assert last_prompt(server).endswith("<think></think>")
    with pytest.raises(openai.BadRequestError, match="contradicts the template's enable_thinking"):
        chat(server, reasoning_effort="low", extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    with pytest.raises(openai.BadRequestError, match="reasoning_effort must be"):
        chat(server, reasoning_effort="some")
    server = scripted(start, "a", template="{{ reasoning_effort }}")
    chat(server, reasoning_effort="high")
    assert last_prompt(server) == "high"
    for template, taken, refused in (TEMPLATES["Hermes"], "none", "low"), ("a{# </think> #}", "low", "none"):
        server = scripted(start, "a", template=template)
        assert chat(server, reasoning_effort=taken).choices
        with pytest.raises(openai.BadRequestError, match=f"reasoning_effort='{refused}' cannot be honoured"):
            chat(server, reasoning_effort=refused)


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of completions
def test_a_format_becomes_a_schema_or_is_refused(start):
    server = scripted(start, "{}")
    server.client.completions.create(
        model="fake", prompt="a", extra_body={"response_format": {"type": "json_object"}}
    )
    assert server.runner.steps[0].starts[0].sampling.json_schema == {"type": "object"}
    for fields, message in [
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "has no 'schema'"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "response_format=.* is not supported"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "response_format and regex cannot be"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}}, "'not'"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "a"}}},
            "tool_choice is 'a'",
        ),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            chat(server, stream=True, extra_body=fields)


def test_a_schema_beside_tools_of_an_unknown_syntax_is_refused(start):
    with pytest.raises(openai.BadRequestError, match="json_schema would rule out every tool call"):
        chat(start(), tools=TOOLS, response_format={"type": "json_object"})


def test_a_strict_tool_in_an_unknown_syntax_runs_with_a_warning_and_its_call_stays_text(start):
    server, strict = scripted(start, CALL, template="{{ tools }}{{ messages }}"), [tool("time", strict=True)]
    with pytest.warns(UserWarning, match="'strict' is not enforced"):
        (out,) = server.llm.chat(HI, tools=strict)
    assert (out.content, out.tool_calls) == (CALL, [])
    with pytest.warns(UserWarning, match="'strict' is not enforced"):
        message = chat(server, tools=strict).choices[0].message
    assert (message.content, message.tool_calls) == (CALL, None)


def test_a_call_that_the_final_message_opens_is_read_but_cannot_be_enforced(start):
    server = scripted(start, CALL[30:])
    messages = [*HI, {"role": "assistant", "content": f"Wait. {CALL[:30]}"}]
    (out,) = server.llm.chat(messages, tools=TOOLS, continue_final_message=True)
    assert (out.content, out.tool_calls[0].arguments) == ("", {"city": "Tromsø"})
    fields = {"model": "fake", "messages": messages, "extra_body": {"continue_final_message": True}}
    (choice,) = server.client.chat.completions.create(tools=TOOLS, **fields).choices
    assert choice.message.tool_calls[0].id == out.tool_calls[0].id
    with pytest.raises(openai.BadRequestError, match="leaves a tool call open"):
        server.client.chat.completions.create(tools=[tool("time", strict=True)], **fields)
