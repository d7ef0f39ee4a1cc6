"""Finds the call that each tool result answers, for the chat templates that would guess it wrongly."""

from typing import Any, NamedTuple

from cudarun.checks import brief
from cudarun.errors import RequestError
from cudarun.text.messages import Message, function_of


class Call(NamedTuple):
    call: dict[str, Any]  # as in "tool_calls"
    results: list[Message]


class Exchange(NamedTuple):
    """A message that is not a result, with its calls."""

    message: Message
    calls: list[Call]


def exchanges(messages: list[Message]) -> list[Exchange]:
    found: list[Exchange] = []
    results: list[tuple[int, Message, list[Call]]] = []
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            found.append(Exchange(message, [Call(call, []) for call in message.get("tool_calls", ())]))
        elif found and found[-1].calls:
            results.append((index, message, found[-1].calls))
        else:
            raise RequestError(
                f"message {index} is a tool's result, but follows no call; put it right after the message "
                "that has its call in 'tool_calls'"
            )
    # The results that say most about their call choose first.
    results.sort(key=lambda entry: ("tool_call_id" not in entry[1], "name" not in entry[1]))
    for index, result, calls in results:
        _answered_call(index, result, calls).results.append(result)
    return found


def _answered_call(index: int, result: Message, calls: list[Call]) -> Call:
    """Of the calls that fit the result's id, or else its name, the first that has no result yet."""
    if "tool_call_id" in result and any("id" in each.call for each in calls):
        fitting = [each for each in calls if each.call.get("id") == result["tool_call_id"]]
        if not fitting:
            raise RequestError(
                f"message {index} has the tool_call_id {brief(result['tool_call_id'])}, which is not that of "
                "a call just before it; put each result right after the message that has its call"
            )
    else:
        fitting = [
            each for each in calls if function_of(each.call).get("name") == result.get("name")
        ] or calls
    return next((each for each in fitting if not each.results), fitting[-1])
