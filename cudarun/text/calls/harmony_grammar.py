"""The Lark rules of a whole reply in Harmony. Its thought is here too, since every message begins alike."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from cudarun.checks import brief
from cudarun.errors import RequestError
from cudarun.text import harmony
from cudarun.text.calls.lark import ANY_TEXT, json_rule, literal

# Writes a marker as its token, and any other text as a literal.
Spell = Callable[[str], str]


def harmony_reply(spell: Spell, needs_call: bool, answer: Any) -> list[str]:
    """All the rules but `call`. `answer` is the schema of the final message, if it has one."""
    next_message = _sequence(spell, (harmony.END, *harmony.REPLY_START))
    endings = ["call"]
    if not needs_call:
        endings.append(f"{_sequence(spell, harmony.ANSWER_HEADER)} answer")
    if not needs_call and answer is None:
        endings.append(f"{_sequence(spell, harmony.PREAMBLE_HEADER)} TEXT? ({next_message} call)?")
    return [
        f"start: thought? ({' | '.join(endings)})",
        f"thought: {_sequence(spell, harmony.THOUGHT_HEADER)} TEXT? {next_message}",
        f"answer: {'TEXT?' if answer is None else json_rule(answer)}",
        f"TEXT: {ANY_TEXT}",
    ]


def harmony_call_header(spell: Spell, name: str) -> str:
    """The model puts the recipient after the channel, and its template before."""
    if not re.fullmatch(r"[^\s<]+", name):
        raise RequestError(f"Harmony cannot address the tool {brief(name)}; name it without spaces or '<'")
    recipient = literal(f" to={harmony.TOOL_PREFIX}{name}")
    channel = _sequence(spell, (harmony.CHANNEL, harmony.CALL_CHANNEL))
    kind = f'(" " {spell(harmony.CONSTRAIN)}? "json")?'
    return f"({channel} {recipient} | {recipient} {channel}) {kind} {spell(harmony.MESSAGE)}"


def _sequence(spell: Spell, pieces: Iterable[str]) -> str:
    return " ".join(map(spell, pieces))
