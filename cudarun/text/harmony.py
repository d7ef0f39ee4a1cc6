"""Harmony, the format in which gpt-oss's reply is a series of messages.

    <|start|>assistant<|channel|>analysis<|message|>A thought.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>
    <|start|>assistant<|channel|>final<|message|>The answer.<|return|>

A header runs up to <|message|>. The prompt holds the first one's <|start|>assistant.
"""

import re
from typing import NamedTuple

from cudarun.text.tokenizer import Tokenizer, added_token_id

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
MARKERS = START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN
ROLE = "assistant"
CHANNELS = THOUGHT_CHANNEL, CALL_CHANNEL, ANSWER_CHANNEL = "analysis", "commentary", "final"
TOOL_PREFIX = "functions."
EFFORTS = ("low", "medium", "high")

_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=([^\s<]*)")


class Header(NamedTuple):
    channel: str
    recipient: str | None  # a message that has one is a call

    @classmethod
    def read(cls, text: str) -> "Header":
        channel, recipient = _CHANNEL_NAME.search(text), _RECIPIENT.search(text)
        return cls(channel[1] if channel else "", recipient[1] if recipient else None)

    @property
    def is_thought(self) -> bool:
        return self.channel == THOUGHT_CHANNEL and self.recipient is None


def marker_ids(tokenizer: Tokenizer) -> dict[str, int] | None:
    """None unless the vocabulary is Harmony's."""
    ids = {marker: token for marker in MARKERS if (token := added_token_id(tokenizer, marker)) is not None}
    return ids if len(ids) == len(MARKERS) else None
