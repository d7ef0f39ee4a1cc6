"""Gives a chat template the tool calls of earlier turns, in a form that it writes out.

Templates disagree on that form and do not declare it. Given the wrong one, some raise an error, but others
print a Python dict, encode JSON twice, or drop the call. So each form is tried first on stand-in calls,
which are easy to find in the result.
"""

import itertools
import json
import re
import secrets
from collections.abc import Callable
from typing import NamedTuple

from cudarun.errors import RequestError
from cudarun.text.messages import Function, Message, function_of, with_functions
from cudarun.text.sandbox.seals import SEAL
from cudarun.text.template import ChatTemplate, RejectedMessages

Render = Callable[[list[Message]], str]

# Granite 3's template tells the model to follow this marker with a JSON list of calls, but writes none.
_CALL_LIST_MARKER = "<|tool_call|>"


class _Form(NamedTuple):
    arguments_as_text: bool
    no_content: str | None  # the content of a message that has only calls

    def of(self, messages: list[Message]) -> list[Message]:
        return [self._of_message(message) if "tool_calls" in message else message for message in messages]

    def _of_message(self, message: Message) -> Message:
        message = message | {"content": message["content"] or self.no_content}
        return with_functions(message, _with_arguments_as_text) if self.arguments_as_text else message


_FORMS = [_Form(as_text, no_content) for no_content in ("", None) for as_text in (False, True)]


def render_with_calls(template: ChatTemplate, render: Render, messages: list[Message]) -> str:
    """The rendered messages, with every tool call in them. If that cannot be had, it raises an error."""
    count = sum(len(message.get("tool_calls", ())) for message in messages)
    if not count:
        return render(messages)
    tag = f"x{secrets.token_hex(8)}"
    stand_ins, most_written = _with_stand_ins(messages, tag), 0
    for form in _FORMS:
        try:
            text = render(form.of(stand_ins))
        except RejectedMessages:
            continue
        written = len(set(re.findall(rf"{tag}_\d+_", text)))
        garbled = f"{{'{tag}':" in text or f'{{\\"{tag}\\":' in text  # as a Python dict, or encoded twice
        if written == count and not garbled:
            return render(form.of(messages))
        most_written = max(most_written, written)

    if not most_written and template.mentions(_CALL_LIST_MARKER):
        text = render([_with_call_list(message, tag) for message in messages])
        return text.replace(tag, SEAL + _CALL_LIST_MARKER)
    text = render(messages)  # raises the template's own error, if it has one
    if not most_written and not renders_the_same(text, lambda: render(list(map(_without_calls, messages)))):
        return text  # it writes the calls without their names, or takes no stand-ins
    raise RejectedMessages(
        f"this model's chat template {'drops or garbles some' if most_written else 'ignores the'} "
        "'tool_calls' of earlier messages; write them in the messages' content, or use another model"
    )


def renders_the_same(text: str, render_other: Callable[[], str]) -> bool:
    try:
        return render_other() == text
    except RequestError:
        return False


def _with_stand_ins(messages: list[Message], tag: str) -> list[Message]:
    numbers = itertools.count()

    def stand_in(function: Function) -> Function:
        return function | {"name": f"{tag}_{next(numbers)}_", "arguments": {tag: "a"}}

    return [with_functions(message, stand_in) for message in messages]


def _with_arguments_as_text(function: Function) -> Function:
    return function | {"arguments": json.dumps(function.get("arguments", {}), ensure_ascii=False)}


def _without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _with_call_list(message: Message, tag: str) -> Message:
    """Moves the calls into the content. A message cannot hold a marker, so `tag` keeps its place."""
    if "tool_calls" not in message:
        return message
    functions = map(function_of, message["tool_calls"])
    calls = [{"name": each.get("name"), "arguments": each.get("arguments", {})} for each in functions]
    content = message["content"] + tag + json.dumps(calls, ensure_ascii=False)
    return _without_calls(message) | {"content": content}
