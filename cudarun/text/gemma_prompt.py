"""Keeps the model's turn whole, and its tools' parameters, in Gemma 4's chat template.

The template writes a message's content after its calls' results, and then ends the turn. Whatever the model
says next would belong to no turn. So such content is left out, and then put where the model wrote it: before
the calls. Likewise it ends the turn after each of several messages in a row, so those are joined.
"""

import secrets
from collections.abc import Callable
from itertools import zip_longest

from cudarun.errors import RequestError
from cudarun.text.declarations import flat_functions
from cudarun.text.exchanges import Exchange, exchanges
from cudarun.text.messages import Message, Tools, as_tool, function_of, join_paragraphs
from cudarun.text.sandbox.seals import SEAL
from cudarun.text.template import ChatTemplate

TEMPLATE_SIGN = "<tool_response|>"  # what such a template mentions

_CALL_OPENER = f"{SEAL}<|tool_call>"
# The template takes a parameter of such a name for a keyword of the schema, and skips it. So it gets the
# name with a suffix, which is then cut from the text. "!" keeps the name's place in the alphabet.
_SKIPPED_NAMES = ("description", "type", "properties", "required", "nullable")
_NAME_SUFFIX = f"!{secrets.token_hex(8)}"


def render_turns(
    template: ChatTemplate,
    render: Callable[[list[Message], Tools], str],
    messages: list[Message],
    tools: Tools,
) -> str:
    tools = tools and [as_tool(function) for function in flat_functions(template, tools, _unskipped_name)]
    given: list[Message] = []
    preambles: list[str] = []  # the text before each call
    found = _with_joined_replies(exchanges(messages))
    for exchange, following in zip_longest(found, found[1:]):
        message, *results = _with_named_results(exchange)
        if exchange.calls:
            ends_turn = following is not None and following.message["role"] != "assistant"
            preambles += ["" if ends_turn else message["content"].strip(), *[""] * (len(exchange.calls) - 1)]
            message = message if ends_turn else message | {"content": ""}
        given += [message, *results]
    text = render(given, tools).replace(_NAME_SUFFIX, "")
    if not any(preambles):
        return text
    first, *calls = text.split(_CALL_OPENER)
    if len(calls) != len(preambles):
        raise RequestError(
            "this model's chat template has no place for the content of a message with 'tool_calls'; "
            "leave that content out"
        )
    return first + "".join(said + _CALL_OPENER + call for said, call in zip(preambles, calls, strict=True))


def _unskipped_name(name: str) -> str:
    return name + _NAME_SUFFIX if name in _SKIPPED_NAMES else name


def _with_joined_replies(found: list[Exchange]) -> list[Exchange]:
    joined: list[Exchange] = []
    for message, calls in found:
        if joined and not joined[-1].calls and joined[-1].message["role"] == message["role"] == "assistant":
            earlier = joined.pop().message
            content = join_paragraphs(earlier["content"], message["content"])
            message = earlier | message | {"content": content}
        joined.append(Exchange(message, calls))
    return joined


def _with_named_results(exchange: Exchange) -> list[Message]:
    """The template names a result after the last call that has its id, even if neither has one.

    It writes no ids, so these can be new ones.
    """
    calls, results = [], []
    for number, (call, own_results) in enumerate(exchange.calls):
        calls.append({"id": str(number), "type": "function", "function": function_of(call)})
        naming = {"tool_call_id": str(number), "name": function_of(call).get("name")}
        results += [result | naming for result in own_results]
    return [exchange.message | {"tool_calls": calls} if calls else exchange.message, *results]
