"""Harmony, the format in which gpt-oss's reply is a series of messages.

    <|start|>assistant<|channel|>analysis<|message|>A thought.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>
    <|start|>assistant<|channel|>final<|message|>The answer.<|return|>

A header runs up to <|message|>. The prompt holds the first one's <|start|>assistant.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from cudarun.text.continuation import encode_continuation
from cudarun.text.tokenizer import Tokenizer, added_token_id, once_per_tokenizer

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
MARKERS = START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN
ROLE = "assistant"
CHANNELS = THOUGHT_CHANNEL, CALL_CHANNEL, ANSWER_CHANNEL = "analysis", "commentary", "final"
TOOL_PREFIX = "functions."
EFFORTS = ("low", "medium", "high")

# Sequences of markers and words.
REPLY_START = START, ROLE
THOUGHT_HEADER = CHANNEL, THOUGHT_CHANNEL, MESSAGE
PREAMBLE_HEADER = CHANNEL, CALL_CHANNEL, MESSAGE  # the model says what it is about to do
ANSWER_HEADER = CHANNEL, ANSWER_CHANNEL, MESSAGE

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


class Headers(NamedTuple):
    """The tokens that must come before a thought and before the answer."""

    thought: tuple[int, ...]
    answer: tuple[int, ...]
    answer_after_thought: tuple[int, ...]
    other_markers: tuple[int, ...]  # which would end a thought too, and so are barred within one


@once_per_tokenizer
def marker_ids(tokenizer: Tokenizer) -> Mapping[str, int] | None:
    """None unless the vocabulary is Harmony's."""
    ids = {marker: token for marker in MARKERS if (token := added_token_id(tokenizer, marker)) is not None}
    return ids if len(ids) == len(MARKERS) else None


@once_per_tokenizer
def headers_of(tokenizer: Tokenizer) -> Headers:
    """For a vocabulary that is Harmony's."""
    ids = marker_ids(tokenizer)
    assert ids is not None

    def tokens(*pieces: str) -> tuple[int, ...]:
        runs = ([ids[piece]] if piece in ids else encode_continuation(tokenizer, piece) for piece in pieces)
        return tuple(token for run in runs for token in run)

    answer = tokens(*ANSWER_HEADER)
    others = tuple(token for marker, token in ids.items() if marker != END)
    return Headers(tokens(*THOUGHT_HEADER), answer, tokens(*REPLY_START) + answer, others)
