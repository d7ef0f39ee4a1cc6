"""The body of /v1/responses, and the conversation, tools and format that it stands for."""

from typing import Any, ClassVar

from pydantic import model_validator

from cudarun.checks import brief, check_integer
from cudarun.json_input import Json, without_nulls
from cudarun.openai_api.bodies import Flag, Generating, format_schema, unsupported
from cudarun.openai_api.errors import Refusal
from cudarun.sampling import MAX_NEW_TOKENS
from cudarun.text.messages import as_tool

_STORED_STATE = ("previous_response_id", "conversation", "prompt")


class ResponsesBody(Generating):
    sampling_names = Generating.sampling_names - {
        "max_tokens",
        "top_logprobs",
        "logprob_token_ids",
        "return_experts",
    }
    ignored_names = Generating.ignored_names | {"stream_options"}
    only_values: ClassVar[dict[str, list[object]]] = {
        "background": [False],
        "truncation": ["disabled"],
        "top_logprobs": [0],
        "include": [[], ["reasoning.encrypted_content"]],  # reasoning comes as plain text in any case
    }

    input: Any
    instructions: str | None = None
    tools: list[Json] = []  # noqa: RUF012 (pydantic copies it)
    tool_choice: Any = "auto"
    parallel_tool_calls: Flag = True
    text: Json = {}  # noqa: RUF012
    reasoning: Json = {}  # noqa: RUF012
    chat_template_kwargs: Any = None
    max_output_tokens: Any = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_stored_state(cls, fields: Json) -> Json:
        for name in _STORED_STATE:
            if name in fields:
                raise Refusal(
                    f"{name} is not supported, because this server stores nothing; "
                    "send the whole conversation as 'input'",
                    param=name,
                )
        return fields

    def sampling_keywords(self, context: int) -> Json:
        _allow_only("text", self.text, {"format", "verbosity"})
        keywords = super().sampling_keywords(context)
        limit = context if self.max_output_tokens is None else self.max_output_tokens
        keywords["max_tokens"] = check_integer("max_output_tokens", limit, 0, MAX_NEW_TOKENS)
        given = self.text.get("format") or {"type": "text"}
        return self.with_schema(keywords, "text.format", format_schema("text.format", given, given))

    def effort(self) -> object:
        _allow_only("reasoning", self.reasoning, {"effort", "summary", "generate_summary"})
        return self.reasoning.get("effort")

    def chat_tools(self) -> list[Json]:
        """Templates know tools in the shape that chat completions give them."""
        for tool in self.tools:
            if tool.get("type") != "function" or not isinstance(tool.get("name"), str):
                raise Refusal(
                    f"only tools of the type 'function', with a name, are supported, not {brief(tool)}",
                    param="tools",
                )
        keys = "name", "description", "parameters", "strict"
        functions = (without_nulls({key: tool.get(key) for key in keys}) for tool in self.tools)
        return [as_tool(function) for function in functions]

    def chat_tool_choice(self) -> object:
        match self.tool_choice:
            case "auto" | "none" | "required":
                return self.tool_choice
            case {"type": "function", "name": str(name)}:
                return {"type": "function", "function": {"name": name}}
        raise unsupported("tool_choice", self.tool_choice)

    def messages(self) -> list[Json]:
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        if not isinstance(items, list) or not items:
            raise Refusal(f"input must be a string or a list of items, not {brief(items)}", param="input")
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(items):
            _add_item(messages, f"input[{index}]", item)
        return messages


def _add_item(messages: list[Json], name: str, item: object) -> None:
    """A reply's reasoning, text and calls are separate items here, and one message to a template."""
    match item:
        case {"type": "function_call", "call_id": str(call_id), "name": str(tool), "arguments": arguments}:
            call = {"id": call_id, "type": "function", "function": {"name": tool, "arguments": arguments}}
            _assistant_turn(messages).setdefault("tool_calls", []).append(call)
        case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
            messages.append({"role": "tool", "tool_call_id": call_id, "content": _text(name, output)})
        case {"type": "reasoning", **fields}:
            if thought := _text(name, fields.get("content") or ""):
                messages.append({"role": "assistant", "content": "", "reasoning_content": thought})
        case {"role": role, "content": content, **fields} if fields.get("type") in (None, "message"):
            if role == "assistant" and not _assistant_turn(messages)["content"]:
                messages[-1]["content"] = _text(name, content)
            else:
                messages.append({"role": role, "content": _text(name, content)})
        case _:
            raise Refusal(
                f"{name} must be a whole message, function_call, function_call_output or reasoning item, "
                f"not {brief(item)}",
                param="input",
            )


def _assistant_turn(messages: list[Json]) -> Json:
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _text(name: str, content: object) -> str:
    texts = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"type": "input_text" | "output_text" | "reasoning_text", "text": str(text)}:
                texts.append(text)
            case _:
                raise Refusal(f"{name}: only text is supported, not {brief(part)}", param="input")
    return "\n".join(texts)


def _allow_only(name: str, fields: Json, keys: set[str]) -> None:
    if others := without_nulls(fields).keys() - keys:
        raise Refusal(f"{brief(min(others))} in {name} is not supported; leave it out", param=name)
