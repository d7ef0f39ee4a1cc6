"""Puts a conversation and its tools in the forms that gpt-oss's chat template writes out in full.

Other templates derive from it, and some of them mend its limits. Those get what they can take unchanged.
"""

import json
from datetime import datetime
from typing import Any

from cudarun.errors import RequestError
from cudarun.text.declarations import flat_functions
from cudarun.text.exchanges import Exchange, exchanges
from cudarun.text.messages import (
    Message,
    as_tool,
    join_paragraphs,
    leading_instructions,
    with_joined_instructions,
)
from cudarun.text.template import ChatTemplate, RejectedMessages

TEMPLATE_SIGN = "<|channel|>analysis"  # what such a template mentions

_FIRST_CALL_ONLY = "tool_calls[0]"
_LATER_ROLES = ("user", "assistant", "tool")  # it skips any other, except for one system message at the start


def adapt_messages(template: ChatTemplate, messages: list[Message]) -> list[Message]:
    leading = leading_instructions(messages)
    for index, message in enumerate(messages[len(leading) :], len(leading)):
        if message["role"] not in _LATER_ROLES:
            raise RequestError(
                f"this model's chat template would drop message {index}, whose role is {message['role']!r}; "
                f"put system and developer messages first, and then use only {', '.join(_LATER_ROLES)}"
            )
    instructions = with_joined_instructions(leading)
    if not template.mentions(_FIRST_CALL_ONLY):
        return instructions + list(map(_with_thinking, messages[len(leading) :]))
    later = exchanges(messages)[len(leading) :]
    return instructions + [message for exchange in later for message in _call_by_call(exchange)]


def adapt_tools(template: ChatTemplate, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The template needs a description, and may take the default of a choice only as text."""
    functions = [
        function | {"description": function.get("description") or ""}
        for function in flat_functions(template, tools)
    ]
    described = [as_tool(function) for function in functions]
    as_text = [as_tool(_with_defaults_as_text(function)) for function in functions]
    if as_text != described:
        try:
            template.render(
                {"messages": [{"role": "user", "content": ""}], "tools": described}, datetime.now()
            )
        except RejectedMessages:
            return as_text
    return described


def _with_defaults_as_text(function: dict[str, Any]) -> dict[str, Any]:
    match function:
        case {"parameters": {"properties": dict(properties)} as parameters}:
            properties = {name: _with_default_as_text(schema) for name, schema in properties.items()}
            return function | {"parameters": parameters | {"properties": properties}}
    return function


def _with_default_as_text(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if not is_choice or isinstance(schema.get("default", ""), str):
        return schema
    return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}


def _call_by_call(exchange: Exchange) -> list[Message]:
    """The template writes one call of a message, and names a result after the last call."""
    if not exchange.calls:
        return [exchange.message]
    messages, caller = [], _with_thinking(exchange.message)
    for call, results in exchange.calls:
        messages += [caller | {"tool_calls": [call]}, *results]
        caller = {"role": caller["role"], "content": ""}
    return messages


def _with_thinking(message: Message) -> Message:
    """gpt-oss needs the thought before a call back. Its template takes that as `thinking`, or as content."""
    thought = message.get("reasoning_content", message.get("reasoning"))
    if "tool_calls" not in message or "thinking" in message or not thought or not isinstance(thought, str):
        return message
    return message | {"thinking": join_paragraphs(thought, message["content"]), "content": ""}
