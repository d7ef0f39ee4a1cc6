"""From a conversation to the text of its prompt, for Python, the server and batch files alike."""

import contextlib
import secrets
import warnings
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any

from cudarun.checks import brief, check_flag
from cudarun.errors import RequestError
from cudarun.text import gemma_prompt, harmony_prompt
from cudarun.text.earlier_calls import render_with_calls, renders_the_same
from cudarun.text.messages import (
    Message,
    Tools,
    as_json,
    plain_messages,
    plain_tools,
    with_joined_instructions,
)
from cudarun.text.sandbox.seals import SEAL
from cudarun.text.template import ChatTemplate, RejectedMessages

DATE_KEY = "strftime_now"  # a template's clock, which template_kwargs may set to a date

_IGNORES_TOOLS = "this model's chat template ignores 'tools'; leave them out, or use another model"


def render_chat(
    template: ChatTemplate,
    messages: object,
    tools: object,
    template_kwargs: object,
    *,
    continue_final_message: object,
    refuse_ignored_tools: bool,
    check_length: Callable[[str], None] | None,
) -> str:
    """The text for `encode_chat`, with the template's own markers sealed."""
    conversation, schemas, extras = plain_messages(messages), plain_tools(tools), _extras(template_kwargs)
    if template.mentions(harmony_prompt.TEMPLATE_SIGN):
        conversation = harmony_prompt.adapt_messages(template, conversation)
        schemas = schemas and harmony_prompt.adapt_tools(template, schemas)
    now = check_date(DATE_KEY, extras.pop(DATE_KEY)) if DATE_KEY in extras else datetime.now()
    continues = _continues(continue_final_message, extras)
    variables = {"documents": None, "add_generation_prompt": not continues} | extras
    render = partial(_render, template, variables, now)

    final, end_tag = conversation[-1], f"X{secrets.token_hex(8)}"
    if continues:
        if "tool_calls" in final:
            raise RequestError("continue_final_message cannot continue a message that has tool_calls")
        conversation[-1] = final | {"content": f"{final['content']}{end_tag} "}
    try:
        text = render(conversation, schemas)
    except RejectedMessages:  # Qwen3.5's takes one system message, and clients send a developer's beside it
        if (joined := with_joined_instructions(conversation)) is conversation:
            raise
        conversation = joined
        text = render(conversation, schemas)
    prompt = _left_open(text, final["content"], end_tag) if continues else text
    if check_length:
        check_length(prompt.replace(SEAL, ""))
    if schemas and renders_the_same(text, lambda: render(conversation, None)):
        if refuse_ignored_tools:
            raise RequestError(_IGNORES_TOOLS)
        warnings.warn(_IGNORES_TOOLS, stacklevel=1)
    return prompt


def _render(
    template: ChatTemplate, variables: dict[str, Any], now: datetime, messages: list[Message], tools: Tools
) -> str:
    """One rendering of the conversation, which may run the template several times."""

    def with_calls(messages: list[Message], tools: Tools) -> str:
        def as_given(messages: list[Message]) -> str:
            return template.render(variables | {"messages": messages, "tools": tools}, now)

        return render_with_calls(template, as_given, messages)

    if template.mentions(gemma_prompt.TEMPLATE_SIGN):
        return gemma_prompt.render_turns(template, with_calls, messages, tools)
    return with_calls(messages, tools)


def with_date(template_kwargs: object, date: str) -> object:
    """Sets the template's clock, unless the keywords do. Bad ones stay as they are, to be refused later."""
    if not isinstance(template_kwargs, dict | None):
        return template_kwargs
    return {DATE_KEY: date} | (template_kwargs or {})


def check_date(name: str, value: object) -> datetime:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return datetime.fromisoformat(value)
    raise RequestError(
        f"{name} must be a date such as '2025-01-31' or '2025-01-31T09:30', not {brief(value)}"
    )


def _extras(template_kwargs: object) -> dict[str, Any]:
    copy = as_json("template_kwargs", {} if template_kwargs is None else template_kwargs)
    if not isinstance(copy, dict):
        raise RequestError(f"template_kwargs must map names to values, not {brief(copy)}")
    if reserved := sorted(copy.keys() & {"messages", "tools"}):
        raise RequestError(f"template_kwargs cannot set {reserved[0]}; pass it as its own argument")
    return copy


def _continues(argument: object, extras: dict[str, Any]) -> bool:
    """Programs written for transformers pass continue_final_message among the template's keywords."""
    name = "continue_final_message"
    continues = check_flag(name, argument) | check_flag(name, extras.get(name, False))
    if continues and extras.get("add_generation_prompt"):
        raise RequestError(f"{name} leaves the last turn open, and add_generation_prompt closes it; give one")
    return continues


def _left_open(text: str, content: str, end_tag: str) -> str:
    """Cuts the text at the tag that follows the final message's content, with a space after it."""
    before, found, after = text.rpartition(end_tag)
    if not found or content.strip() not in before.replace(SEAL, ""):
        raise RequestError(
            "continue_final_message needs the final message whole, and this model's chat template drops or "
            "changes it; format the prompt yourself and call generate"
        )
    return before if after.startswith(" ") else before.rstrip()  # a template that trims lost that space
