"""What the server and batch files share: JSON objects, and conversations as OpenAI's clients write them."""

import contextlib
import json
import math
from typing import Any

from cudarun.checks import brief
from cudarun.errors import RequestError
from cudarun.prompts import PromptReader


def read_object(name: str, text: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(text, parse_float=_finite, parse_constant=_finite)
    except json.JSONDecodeError as error:
        raise RequestError(f"{name} is not valid JSON: {error.msg} (character {error.pos + 1:,})") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise RequestError(f"{name} must be a JSON object, not {brief(value)}")
    return value


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def chat_prompt(reader: PromptReader, messages: object, tools: object, template_kwargs: object) -> list[int]:
    """A conversation's token ids. If they are the same without the tools, the tools are refused."""
    if isinstance(messages, list):
        messages = [_for_template(index, message) for index, message in enumerate(messages)]
    ids, without_tools = reader.chat_ids(messages, tools, template_kwargs), None
    if tools:
        with contextlib.suppress(RequestError):  # some templates raise an error without tools
            without_tools = reader.chat_ids(messages, None, template_kwargs)
    if ids == without_tools:
        raise RequestError("this model's chat template ignores 'tools'; leave them out, or use another model")
    return ids


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{brief(text)} is not a finite number")
    return number


def _for_template(index: int, message: object) -> object:
    """Templates expect the role "system" for "developer", and a tool call's arguments as an object."""
    match message:
        case {"role": "developer", **rest}:
            return {"role": "system", **rest}
        case {"tool_calls": list(calls), **rest}:
            return {**rest, "tool_calls": [_with_parsed_arguments(index, call) for call in calls]}
    return message


def _with_parsed_arguments(index: int, call: object) -> object:
    match call:
        case {"function": {"arguments": str(text), **function}, **rest}:
            arguments = read_object(f"message {index}: a tool call's 'arguments'", text.strip() or "{}")
            return {**rest, "function": {**function, "arguments": arguments}}
    return call
