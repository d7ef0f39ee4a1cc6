"""Chooses how a model's replies are split."""

from collections.abc import Sequence

from cudarun.text import harmony
from cudarun.text.calls.tools import ToolUse
from cudarun.text.harmony_parser import HarmonyFormat
from cudarun.text.reply_parser import MarkedFormat
from cudarun.text.reply_parts import ReplyFormat
from cudarun.text.tokenizer import Tokenizer


def find_reply_format(
    tokenizer: Tokenizer, prompt_ids: Sequence[int], skip_special_tokens: bool, use: ToolUse | None
) -> ReplyFormat:
    kind = HarmonyFormat if harmony.marker_ids(tokenizer) else MarkedFormat
    return kind(tokenizer, prompt_ids, skip_special_tokens, use)
