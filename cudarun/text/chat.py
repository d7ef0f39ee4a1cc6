"""From a conversation to the token ids of its prompt."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from cudarun.checks import brief
from cudarun.errors import RequestError
from cudarun.text.tokenizer import Tokenizer, check_unicode

_ROLE = re.compile(r"\w[\w -]{0,63}")  # templates put roles inside markers


def encode_chat(
    tokenizer: Tokenizer | None,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
) -> list[int]:
    """The ids up to the start of the assistant's turn. Markers in any of the arguments stay text."""
    if tokenizer is None:
        raise RequestError("this model has no tokenizer, so it cannot chat; pass token ids to generate")
    messages, tools = _as_json("messages", messages), _as_json("tools", tools)
    extras = _as_json("template_kwargs", {} if template_kwargs is None else template_kwargs)
    if not isinstance(messages, list) or not messages:
        raise RequestError(f"messages must be a list of at least one message, not {brief(messages)}")
    if tools is not None and not (isinstance(tools, list) and all(isinstance(t, dict) for t in tools)):
        raise RequestError(f"tools must be a list of JSON schemas, not {brief(tools)}")
    if not isinstance(extras, dict):
        raise RequestError(f"template_kwargs must map names to values, not {brief(extras)}")
    if reserved := sorted(extras.keys() & {"messages", "tools"}):
        raise RequestError(f"template_kwargs cannot set {reserved[0]}; pass it as its own argument")
    variables = {
        "messages": [_plain_message(f"message {index}", message) for index, message in enumerate(messages)],
        "tools": tools or None,
        "documents": None,
        "add_generation_prompt": True,
    }
    return tokenizer._merge(tokenizer._markers.encode(tokenizer._template.render(variables | extras)))


def _as_json(name: str, value: object) -> Any:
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


def _plain_message(name: str, message: object) -> dict[str, Any]:
    """Reduces the forms that OpenAI's clients send to the one that templates expect."""
    if not isinstance(message, dict):
        raise RequestError(f"{name} must be a dict with a role and content, not {brief(message)}")
    role, content, calls = message.get("role"), message.get("content"), message.get("tool_calls")
    if not isinstance(role, str) or not _ROLE.fullmatch(role):
        raise RequestError(f"{name} needs a role such as system, user, assistant or tool, not {brief(role)}")
    if "content" not in message and not calls:
        raise RequestError(f"{name} has no content")
    if isinstance(content, list):
        content = "".join(_part_text(name, part) for part in content)
    if not isinstance(content, str | None):
        raise RequestError(f"{name}: content must be a string or a list of text parts, not {brief(content)}")
    if not isinstance(calls, list | None):
        raise RequestError(f"{name}: tool_calls must be a list, not {brief(calls)}")
    plain = message | {"content": content or ""} | ({} if calls else {"tool_calls": None})
    return {key: value for key, value in plain.items() if value is not None}


def _part_text(name: str, part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise RequestError(f'{name}: only parts like {{"type": "text", "text": ...}} work, not {brief(part)}')
