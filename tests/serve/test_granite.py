"""A real checkpoint runs a tool loop and fills in a schema, through the official client."""

import json
from typing import Literal

import pytest

from tests.serve.clients import serving

openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")

pytestmark = pytest.mark.hub

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SETTINGS = {
    "model": GRANITE,
    "temperature": 0,
    "max_tokens": 48,
    "extra_body": {"chat_template_kwargs": {"strftime_now": "2025-01-31"}},
}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}


@pytest.fixture(scope="module")
def completions():
    """The CPU loads bf16 weights much sooner than it quantises them."""
    with (
        serving(GRANITE, "--max-context", "512", "--weights", "bf16", random_weights=False) as (_, port),
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as client,
    ):
        yield client.chat.completions


def test_a_tool_is_called_and_its_result_is_used(completions):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    settings = SETTINGS | {"tools": [{"type": "function", "function": WEATHER}]}
    (choice,) = completions.create(messages=messages, **settings).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}]
    reply = completions.create(messages=messages, **settings)
    assert "17" in reply.choices[0].message.content
    assert reply.usage.prompt_tokens_details.cached_tokens > 0


def test_a_pydantic_class_is_filled_in(completions):
    class Person(pydantic.BaseModel):
        name: str
        age: int
        job: Literal["pilot", "baker"]

    messages = [{"role": "user", "content": "Extract the person as JSON: Ingrid is a baker, aged 41."}]
    reply = completions.parse(messages=messages, response_format=Person, **SETTINGS)
    assert reply.choices[0].message.parsed == Person(name="Ingrid", age=41, job="baker")
