"""Reduces the forms of a conversation that clients send to one, and refuses what is not a conversation."""

import itertools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from cudarun.checks import brief
from cudarun.errors import RequestError
from cudarun.json_input import read_object, without_nulls

Message = dict[str, Any]
Function = dict[str, Any]  # a name, with a call's arguments or a tool's parameters
Tools = list[dict[str, Any]] | None

_ROLE = re.compile(r"\w[\w -]{0,63}")  # templates put roles inside markers


def plain_messages(messages: object) -> list[Message]:
    """A copy in which every content is a string, and every tool call's arguments are parsed."""
    copy = as_json("messages", messages)
    if not isinstance(copy, list) or not copy:
        raise RequestError(f"messages must be a list of at least one message, not {brief(copy)}")
    return [_plain_message(f"message {index}", message) for index, message in enumerate(copy)]


def plain_tools(tools: object) -> Tools:
    copy = as_json("tools", tools)
    if copy is not None and not (isinstance(copy, list) and all(isinstance(tool, dict) for tool in copy)):
        raise RequestError(f"tools must be a list of JSON schemas, not {brief(copy)}")
    return copy or None


def as_json(name: str, value: object) -> Any:
    """A copy in plain types, so that a template can reach no object of the caller's."""

    def as_dict(item: object) -> dict[Any, Any]:
        if not isinstance(item, Mapping):
            raise TypeError(f"found a {type(item).__name__}")
        return dict(item)

    try:
        text = json.dumps(value, ensure_ascii=False, default=as_dict)
        copy = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{name} may hold only dicts, lists, strings and numbers: {error}") from None
    check_unicode(name, text)
    return copy


def check_unicode(name: str, text: str) -> None:
    """Refuses half of a surrogate pair, which Python and JSON allow in a string and UTF-8 does not."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{name} holds a lone surrogate, U+{ord(text[error.start]):04X}, which is not a character; "
            "remove it, or decode the source with its real encoding"
        ) from None


def function_of(call: dict[str, Any]) -> Function:
    """OpenAI's clients put a call's name and arguments under "function". Templates also take them bare."""
    function = call.get("function")
    return function if isinstance(function, dict) else call


def as_tool(function: Function) -> dict[str, Any]:
    """OpenAI's form, from which `function_of` takes the function again."""
    return {"type": "function", "function": function}


def with_functions(message: Message, change: Callable[[Function], Function]) -> Message:
    """The message, with each of its tool calls' functions replaced."""
    if "tool_calls" not in message:
        return message
    calls = [
        change(call) if function_of(call) is call else call | {"function": change(call["function"])}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def leading_instructions(messages: list[Message]) -> list[Message]:
    return list(itertools.takewhile(lambda message: message["role"] == "system", messages))


def with_joined_instructions(messages: list[Message]) -> list[Message]:
    """The system messages at the start become one."""
    leading = leading_instructions(messages)
    if len(leading) < 2:
        return messages
    content = join_paragraphs(*(message["content"] for message in leading))
    return [leading[0] | {"content": content}, *messages[len(leading) :]]


def join_paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _plain_message(name: str, message: object) -> Message:
    if not isinstance(message, dict):
        raise RequestError(f"{name} must be a dict with a role and content, not {brief(message)}")
    role, content, calls = message.get("role"), message.get("content"), message.get("tool_calls")
    if not isinstance(role, str) or not _ROLE.fullmatch(role):
        raise RequestError(f"{name} needs a role such as system, user, assistant or tool, not {brief(role)}")
    if "content" not in message and not calls:
        raise RequestError(f"{name} has no content")
    if message.get("images"):  # as Ollama's clients send them
        raise RequestError(f"{name} has 'images', and only text is supported; leave them out")
    if isinstance(content, list):
        content = "\n".join(_part_text(name, part) for part in content)
    if not isinstance(content, str | None):
        raise RequestError(f"{name}: content must be a string or a list of text parts, not {brief(content)}")
    if calls is not None and not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise RequestError(f"{name}: tool_calls must be a list of dicts, not {brief(calls)}")
    role = "system" if role == "developer" else role
    plain = without_nulls(message | {"role": role, "content": content or "", "tool_calls": calls or None})
    return with_functions(plain, lambda function: _with_parsed_arguments(name, function))


def _part_text(name: str, part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise RequestError(f'{name}: only parts like {{"type": "text", "text": ...}} work, not {brief(part)}')


def _with_parsed_arguments(message_name: str, function: Function) -> Function:
    text = function.get("arguments")
    if not isinstance(text, str):
        return function
    name = f"{message_name}: a tool call's 'arguments'"
    return function | {"arguments": as_json(name, read_object(name, text.strip() or "{}"))}
