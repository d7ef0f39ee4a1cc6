"""Keeps the model's turn whole through tool calls, in Gemma 4's chat template.

The template writes a message's content after its calls' results, and then ends the turn. Whatever the model
says next would belong to no turn. So such content is left out, and then put where the model wrote it: before
the calls.
"""

from collections.abc import Callable
from itertools import zip_longest

from cudarun.errors import RequestError
from cudarun.text.messages import Message, function_of
from cudarun.text.results import Exchange, exchanges
from cudarun.text.sandbox.seals import SEAL

TEMPLATE_SIGN = "<tool_response|>"  # what such a template mentions

_CALL_OPENER = f"{SEAL}<|tool_call>"


def render_turns(render: Callable[[list[Message]], str], messages: list[Message]) -> str:
    given: list[Message] = []
    preambles: list[str] = []  # the text before each call
    found = exchanges(messages)
    for exchange, following in zip_longest(found, found[1:]):
        message, *results = _with_named_results(exchange)
        if exchange.calls:
            ends_turn = following is not None and following.message["role"] != "assistant"
            preambles += ["" if ends_turn else message["content"].strip(), *[""] * (len(exchange.calls) - 1)]
            message = message if ends_turn else message | {"content": ""}
        given += [message, *results]
    text = render(given)
    if not any(preambles):
        return text
    first, *calls = text.split(_CALL_OPENER)
    if len(calls) != len(preambles):
        raise RequestError(
            "this model's chat template has no place for the content of a message with 'tool_calls'; "
            "leave that content out"
        )
    return first + "".join(said + _CALL_OPENER + call for said, call in zip(preambles, calls, strict=True))


def _with_named_results(exchange: Exchange) -> list[Message]:
    """The template names a result after the last call that has its id, even if neither has one.

    It writes no ids, so these can be new ones.
    """
    calls, results = [], []
    for number, (call, own_results) in enumerate(exchange.calls):
        calls.append(call | {"id": str(number)})
        naming = {"tool_call_id": str(number), "name": function_of(call).get("name")}
        results += [result | naming for result in own_results]
    return [exchange.message | {"tool_calls": calls} if calls else exchange.message, *results]
