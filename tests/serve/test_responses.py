"""/v1/responses, as the official client sees it."""

import pytest

from tests.engine.fake_runner import NAN_TOKEN, FakeRunner
from tests.serve.scripted import CALL, THOUGHT, last_prompt, scripted
from tests.text.calling import TOOLS

openai = pytest.importorskip("openai")

FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
REPLY = f"{THOUGHT}Wait.\n{CALL}"


def respond(server, input="Hi", **fields):
    return server.client.responses.create(model="fake", input=input, **fields)


def without_ids(response):
    return [{key: value for key, value in item.to_dict().items() if key != "id"} for item in response.output]


def test_reasoning_text_and_calls_are_items(start):
    response = respond(scripted(start, REPLY), tools=FLAT_TOOLS)
    type(response).model_validate(response.to_dict())
    thought, message, call = response.output
    assert (thought.content[0].text, message.role, response.output_text) == ("Hmm.", "assistant", "Wait.")
    assert (call.name, call.arguments, response.status) == ("time", '{"city": "Tromsø"}', "completed")
    usage = response.usage
    assert usage.output_tokens_details.reasoning_tokens == 2 + len("\nHmm.\n")
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens


def test_a_stream_adds_up_to_the_whole_response(start):
    server = scripted(start, REPLY)
    events = list(respond(server, tools=FLAT_TOOLS, stream=True))
    for number, event in enumerate(events):
        assert type(event).model_validate(event.to_dict()).sequence_number == number
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert without_ids(events[-1].response) == without_ids(respond(server, tools=FLAT_TOOLS))
    deltas = [
        "".join(e.delta for e in events if hasattr(e, "delta") and e.output_index == i) for i in range(3)
    ]
    assert deltas == ["Hmm.", "Wait.", '{"city": "Tromsø"}']
    with server.client.responses.stream(model="fake", input="Hi", tools=FLAT_TOOLS) as stream:
        assert stream.get_final_response().output_text == "Wait."


def test_text_around_a_call_is_one_message_whole_or_streamed(start):
    server = scripted(start, f"Wait.\n{CALL}\nDone.")
    *_, last = respond(server, tools=FLAT_TOOLS, stream=True)
    assert without_ids(last.response) == without_ids(respond(server, tools=FLAT_TOOLS))
    assert [item.type for item in last.response.output] == ["message", "function_call"]
    assert last.response.output_text == "Wait.\nDone."


def test_items_that_are_sent_back_make_the_prompt_of_the_same_chat(start):
    server = scripted(start, REPLY)
    output = respond(server, tools=FLAT_TOOLS).output
    call_id, question = (
        output[-1].call_id,
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    )
    result = {"type": "function_call_output", "call_id": call_id, "output": "Noon"}
    respond(server, [question, *output, result], instructions="Be brief.", tools=FLAT_TOOLS)
    prompt = last_prompt(server)
    call = {"id": call_id, "function": {"name": "time", "arguments": {"city": "Tromsø"}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "content": "Noon"},
    ]
    server.llm.chat(messages, tools=TOOLS, max_tokens=1)
    assert prompt == last_prompt(server)


def test_a_response_that_runs_out_of_tokens_is_incomplete(start):
    server = start(FakeRunner(reply=b"abc"))
    *_, last = respond(server, max_output_tokens=2, stream=True)
    assert last.type == "response.incomplete"
    for response in last.response, respond(server, max_output_tokens=2):
        assert (response.output_text, response.incomplete_details.reason) == ("ab", "max_output_tokens")


def test_a_format_becomes_a_schema(start):
    server, schema = scripted(start, "7"), {"type": "integer"}
    response = respond(server, text={"format": {"type": "json_schema", "name": "n", "schema": schema}})
    assert (response.output_text, server.runner.steps[0].starts[0].sampling.json_schema) == ("7", schema)


def test_a_failure_is_the_last_event(start):
    with pytest.raises(openai.APIError, match="not finite"):
        list(respond(start(FakeRunner(reply=[NAN_TOKEN])), stream=True))


def test_what_needs_state_or_is_unsupported_is_refused_by_name(start):
    server = start()
    for fields, message in [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported.*stores nothing"),
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"max_output_tokens": -1}, "max_output_tokens must be an integer from 0 to"),
        ({"max_output_tokens": "2"}, "max_output_tokens must be an integer"),
        ({"n": 2}, "'n' is not supported"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tool_choice": {"type": "mcp"}}, "tool_choice"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format"),
        ({"reasoning": {"budget": 1}}, "'budget' in reasoning"),
        ({"input": []}, "input must be"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, r"input\[0\].*item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            respond(server, extra_body=fields)
    assert not server.runner.steps
